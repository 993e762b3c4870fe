"""One pass over a repository's pull requests, for cron."""

from __future__ import annotations

import datetime
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from pydantic import BaseModel

from fp8build.pulls.connection import RateLimited
from fp8build.pulls.github import Comment, PullRequest, PullRequestId
from fp8build.pulls.post import Reporter
from fp8build.pulls.pull_run import PullRequestRun
from fp8build.results import EXIT_CODES, load_results
from fp8build.run.rundir import RunDir, RunState
from fp8build.util import progress
from fp8build.util.errors import Error
from fp8build.util.lock import DirectoryLock
from fp8build.util.records import read_record, write_record

_COMMAND = re.compile(r"/fp8-ci(?:[ \t]+([0-9a-f]{12,64}))?[ \t]*(?:\r?\n|\Z)")
_ANSWERED, _HEAD = "answered", "head"
_OVERLAP = datetime.timedelta(minutes=5)  # a server may list a comment later than a newer one


class Inbox(BaseModel):
    """How far the bot has read the repository's comments, and what it has yet to answer."""

    allowed: list[str]
    newest: Optional[datetime.datetime] = None  # by the server's clock
    seen: list[int] = []  # the requests that the next reading will list again
    waiting: list[int] = []  # pull requests


@dataclass(frozen=True)
class Bot:
    runner: PullRequestRun
    repo: str
    allowed: Collection[str]
    folder: Path  # has a run's folder for each request
    site: str

    def one_pass(self) -> int:
        """Serve each open pull request that has a new request, and return the worst exit code."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = DirectoryLock(self.folder / "lock")
        if not lock.acquire_unless_alive():
            progress.say(f"The last pass still runs, as {lock.holder()}.")
            return 0
        codes = []
        try:
            inbox = self._read_comments()
            for target in [PullRequestId(self.repo, number) for number in inbox.waiting]:
                try:
                    codes.append(self._serve(target))
                    inbox.waiting.remove(target.number)
                    write_record(self._inbox_file, inbox)
                except (Error, OSError) as error:
                    progress.say(f"{target}: {error}", "red")
                    codes.append(getattr(error, "exit_code", Error.exit_code))
                    if isinstance(error, RateLimited):
                        break
        finally:
            lock.release()
        return min(filter(None, codes), default=0)

    @property
    def _inbox_file(self) -> Path:
        return self.folder / "inbox.json"

    def _read_comments(self) -> Inbox:
        """Bring the inbox up to date, with one list for the whole repository."""
        client, allowed = self.runner.client, sorted(map(str.lower, self.allowed))
        inbox = read_record(self._inbox_file, Inbox) or Inbox(allowed=allowed)
        if inbox.allowed != allowed:
            inbox = Inbox(allowed=allowed, waiting=inbox.waiting)
        comments = client.comments_since(self.repo, inbox.newest and inbox.newest - _OVERLAP)
        requests, waiting = list(filter(self._is_request, comments)), set(inbox.waiting)
        for number in {request.number for request in requests if request.id not in inbox.seen}:
            reporter = Reporter(client, PullRequestId(self.repo, number), self.site)
            if self._unanswered(reporter, [other for other in comments if other.number == number]):
                waiting.add(number)
        if waiting:
            waiting &= {pull.number for pull in client.open_pulls(self.repo)}
        inbox.newest = max((comment.updated_at for comment in comments), default=inbox.newest)
        inbox.seen, inbox.waiting = [request.id for request in requests], sorted(waiting)
        write_record(self._inbox_file, inbox)
        return inbox

    def _is_request(self, comment: Comment) -> bool:
        # Whoever may write to the repository may edit other people's comments.
        allowed = comment.user and comment.user.login.lower() in map(str.lower, self.allowed)
        unedited = comment.updated_at == comment.created_at
        return bool(allowed and unedited and _COMMAND.match(comment.body.lstrip()))

    def _unanswered(self, reporter: Reporter, comments: list[Comment]) -> Comment | None:
        """Return the latest request among one pull request's comments, unless it is answered."""
        answered = max((other.request for other in reporter.own_among(comments)), default=0)
        requests = [other for other in comments if other.id > answered and self._is_request(other)]
        return max(requests, key=lambda request: request.id, default=None)

    def _serve(self, target: PullRequestId) -> int:
        reporter = Reporter(self.runner.client, target, self.site)
        request = self._unanswered(reporter, self.runner.client.comments(target))
        if request is None:
            return 0
        folder = self.folder / f"{target.number}-{request.id}"
        if (folder / _ANSWERED).exists():  # and somebody has deleted the answer
            return 0
        code = self._answer(reporter, request, folder)
        folder.mkdir(exist_ok=True)
        (folder / _ANSWERED).touch()
        return code

    def _answer(self, reporter: Reporter, request: Comment, folder: Path) -> int:
        state = RunState.read(folder)
        if state and state.is_over:  # it ran, and could not be posted
            results = load_results(folder)
        else:
            pull = self.runner.client.pull(reporter.target)
            if (folder / _HEAD).exists():  # a killed pass had begun, and its jobs may be alive
                pull.head.sha = (folder / _HEAD).read_text()
            elif why := self._why_not_run(reporter.target, pull, request):
                progress.say(f"{reporter.target}: not run: {why}", "yellow")
                reporter.decline(request.id, why)
                return 3
            run_dir = RunDir(folder, self.runner.prefix)
            self.runner.check_out(reporter.target, pull, run_dir)
            (folder / _HEAD).write_text(pull.head.sha)
            results = self.runner.run(reporter.target, pull, run_dir)
        reporter.post(results, request.id)
        return EXIT_CODES[results.verdict]

    def _why_not_run(
        self, target: PullRequestId, pull: PullRequest, request: Comment
    ) -> str | None:
        match = _COMMAND.match(request.body.lstrip())
        named, head = match[1] if match else None, pull.head.sha
        # An author can make two commits with the same prefix, so a short hash proves nothing.
        if named == head:
            return None
        if head.startswith(named or "") and self.runner.client.head_precedes(target, pull, request):
            return None
        return (
            "the head has moved since the request, or nothing shows that it has not. "
            f"Look at it, and ask again with `/fp8-ci {head}`."
        )
