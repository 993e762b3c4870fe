"""Keeps one comment for each site up to date, and sets the tested commit's status."""

from __future__ import annotations

import contextlib
import json
import re
import textwrap
from dataclasses import dataclass

from fp8build.pulls.connection import Refused, Uncertain
from fp8build.pulls.github import COMMENT_LIMIT, Comment, GitHubClient, PullRequestId
from fp8build.report import summary
from fp8build.report.comment import to_comment
from fp8build.results import Results
from fp8build.util import progress
from fp8build.util.errors import Unavailable

_STATES = {"passed": "success", "failed": "failure", "incomplete": "error"}
_MARK = re.compile(r"<!-- fp8build site=(\S+) commit=(\S*) request=(\d+) -->\r?\n")
_NOTICE = re.compile(r"\A> \*\*Not run.*\n\n")
_ROOM = 1000  # for the mark, and for a notice


@dataclass(frozen=True)
class SiteComment:
    """The comment in which a site reports, parsed."""

    comment: Comment
    commit: str
    request: int  # the last /fp8-ci comment that it answers
    text: str


@dataclass(frozen=True)
class Reporter:
    client: GitHubClient
    target: PullRequestId
    site: str

    def own_among(self, comments: list[Comment]) -> list[SiteComment]:
        """Return this site's comments. Only this user's count, since anybody can copy the mark."""
        return [
            SiteComment(comment, mark[2], int(mark[3]), comment.body[mark.end() :])
            for comment in comments
            if (mark := _MARK.match(comment.body)) and mark[1] == self.site
            if self.client.may_have_written(comment)
        ]

    def _own_comments(self) -> list[SiteComment]:
        return self.own_among(self.client.comments(self.target))

    def post(self, results: Results, request: int = 0) -> None:
        head, commit = self.client.pull(self.target).head.sha, results.commit or ""
        own = self._own_comments()
        if own and own[0].commit == head and commit not in (head, "") and not request:
            progress.say("The comment is about the head commit, and this run is not, so it stays.")
            comment = own[0].comment
        else:
            text = to_comment(results, self.site, head, COMMENT_LIMIT - _ROOM)
            comment = self._write(own, text, commit, request)
            progress.say(f"Reported: {comment.html_url}")
        if why := why_no_status(results):
            progress.say(f"warning: no status is set, since {why}.", "yellow")
            return
        try:
            status = {**status_of(results, self.site), "target_url": comment.html_url}
            self.client.set_status(self.target.repo, commit, status)
        except Refused as refusal:
            progress.say(f"warning: no status is set. {str(refusal).splitlines()[0]}", "yellow")

    def decline(self, request: int, why: str) -> None:
        """Say above the last report, which stays, why a request was not run."""
        own = self._own_comments()
        report = _NOTICE.sub("", own[0].text) if own else ""
        text = f"> **Not run at `{self.site}`:** {why}\n\n{report}"
        self._write(own, text, own[0].commit if own else "", request)

    def _write(self, own: list[SiteComment], text: str, commit: str, request: int) -> Comment:
        request = max([request, *(earlier.request for earlier in own)])
        body = body_of(self.site, commit, request, text)
        retries = self.client.connection.retrying(Uncertain, "Looking whether it arrived.")
        for attempt in () if own else retries:
            with attempt:
                if attempt.retry_state.attempt_number > 1 and (own := self._own_comments()):
                    continue
                added = self.client.add_comment(self.target, body)
                # Another fp8build of this site may have added one meanwhile.
                if len(own := self._own_comments()) < 2:
                    return added
        comment = self.client.edit_comment(self.target.repo, own[0].comment.id, body)
        for duplicate in own[1:]:
            with contextlib.suppress(Unavailable):
                self.client.delete_comment(self.target.repo, duplicate.comment.id)
        return comment


def body_of(site: str, commit: str, request: int, text: str) -> str:
    return f"<!-- fp8build site={site} commit={commit} request={request} -->\n{text}"


def why_no_status(results: Results) -> str | None:
    if results.commit is None:
        return "the run was not of a git commit"
    return "the run was of uncommitted changes" if results.dirty else None


def status_of(results: Results, site: str) -> dict[str, str]:
    unselected = f", {len(results.left_out)} more not selected" if results.left_out else ""
    names = dict.fromkeys(cell.gpu.name for cell in results.cells if cell.gpu and cell.gpu_ran)
    gpus = f" on {textwrap.shorten(', '.join(names), 60, placeholder=' ...')}" if names else ""
    description = (summary.headline(results) + gpus + unselected)[-140:]
    state, context = _STATES[results.verdict], f"fp8build/{site}"
    return {"state": state, "context": context, "description": description}


def dry_run(results: Results, target: PullRequestId, site: str) -> str:
    """Return the comment and the status that would be sent, without any request."""
    text = to_comment(results, site, None, COMMENT_LIMIT - _ROOM)
    why = why_no_status(results)
    status = f"Status of {results.commit}: {json.dumps(status_of(results, site))}"
    body = body_of(site, results.commit or "", 0, text)
    return f"Comment on {target}:\n\n{body}\n{f'No status, since {why}.' if why else status}\n"
