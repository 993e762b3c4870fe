"""One pass over a repository's pull requests, for cron."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fp8build.pulls.github import Comment, PullRequest, PullRequestId
from fp8build.pulls.post import Reporter
from fp8build.pulls.pull_run import PullRequestRun
from fp8build.results import EXIT_CODES, load_results
from fp8build.run.rundir import RunDir, RunState
from fp8build.util import progress
from fp8build.util.errors import Error
from fp8build.util.lock import DirectoryLock

_COMMAND = re.compile(r"/fp8-ci(?:[ \t]+([0-9a-f]{12,64}))?[ \t]*(?:\r?\n|\Z)")
_ANSWERED, _HEAD = "answered", "head"


@dataclass(frozen=True)
class Bot:
    runner: PullRequestRun
    repo: str
    allowed: Collection[str]
    folder: Path  # has a run's folder for each request
    site: str

    def one_pass(self) -> int:
        """Serve each open pull request once, and return the worst exit code."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = DirectoryLock(self.folder / "lock")
        if not lock.acquire_unless_alive():
            progress.say(f"The last pass still runs, as {lock.holder()}.")
            return 0
        codes = []
        try:
            for pull in self.runner.client.open_pulls(self.repo):
                target = PullRequestId(self.repo, pull.number)
                try:
                    codes.append(self._serve(target))
                except (Error, OSError) as error:
                    progress.say(f"{target}: {error}", "red")
                    codes.append(getattr(error, "exit_code", Error.exit_code))
        finally:
            lock.release()
        return min(filter(None, codes), default=0)

    def _is_request(self, comment: Comment) -> bool:
        # Whoever may write to the repository may edit other people's comments.
        allowed = comment.user and comment.user.login.lower() in map(str.lower, self.allowed)
        unedited = comment.updated_at == comment.created_at
        return bool(allowed and unedited and _COMMAND.match(comment.body.lstrip()))

    def _serve(self, target: PullRequestId) -> int:
        client = self.runner.client
        reporter, comments = Reporter(client, target, self.site), client.comments(target)
        answered = max((other.request for other in reporter.own_among(comments)), default=0)
        requests = [other for other in comments if other.id > answered and self._is_request(other)]
        if not requests:
            return 0
        request = requests[-1]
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
