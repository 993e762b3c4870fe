"""The one module that talks to GitHub, GitHub Enterprise or Gitea."""

from __future__ import annotations

import base64
import datetime
import functools
import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Optional, TypeVar
from urllib.parse import urlsplit

import requests
import tenacity
from pydantic import BaseModel, ValidationError

from fp8build.util import progress, scrub
from fp8build.util.errors import BadInput, Error, Unavailable
from fp8build.util.process import capture, stderr_tail

GITHUB = "https://api.github.com"
COMMENT_LIMIT = 65_536
PAUSES = (1, 3, 9)  # seconds before each further try
_LONGEST_WAIT = 120  # that a rate limit may ask for
_SECONDS = 60
Model = TypeVar("Model", bound=BaseModel)


class PullRequestId(NamedTuple):
    repo: str
    number: int

    @classmethod
    def parse(cls, text: str) -> PullRequestId:
        repo, _, number = text.strip().partition("#")
        if not re.fullmatch(r"[1-9]\d*", number, re.ASCII):
            raise BadInput(f"{text!r} is not a pull request.\nWrite it as OWNER/REPO#12.")
        return cls(parse_repo(repo), int(number))

    def __str__(self) -> str:
        return f"{self.repo}#{self.number}"


def parse_repo(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*/(?!\.+$)[\w.-]+", text, re.ASCII):
        raise BadInput(f"{text!r} is not a repository.\nWrite it as OWNER/REPO.")
    return text


class Refused(Unavailable):
    """The server has refused the request, and would do so again."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Uncertain(Unavailable):
    """The request failed, but may have had its effect all the same."""


class RateLimited(Unavailable):
    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class User(BaseModel):
    login: str


class Comment(BaseModel):
    id: int
    body: str = ""
    user: Optional[User] = None
    html_url: str
    created_at: datetime.datetime
    updated_at: datetime.datetime


class _Repo(BaseModel):
    full_name: str
    clone_url: str
    pushed_at: Optional[datetime.datetime] = None


class _Branch(BaseModel):
    sha: str
    ref: str
    repo: Optional[_Repo] = None


class PullRequest(BaseModel):
    number: int
    head: _Branch
    base: _Branch


class _File(BaseModel):
    filename: str


class _Activity(BaseModel):
    after: str
    timestamp: datetime.datetime


class _Event(BaseModel):
    id: int
    type: str
    body: str = ""


@dataclass
class GitHubClient:
    api: str
    token: str | None

    def __post_init__(self) -> None:
        self.api = self.api.rstrip("/")
        if not re.fullmatch(r"https?://[^/@\s]+(/\S*)?", self.api):
            message = "--api-url must be an http or https address without a password."
            raise BadInput(f"{message}\nWrite https://HOST/api/v3 for GitHub, /api/v1 for Gitea.")
        self._session = requests.Session()
        headers = {"Accept": "application/vnd.github+json", "User-Agent": "fp8build"}
        self._session.headers.update(headers)
        if self.token:
            self._session.auth = self._sign  # and so no .netrc is read

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"token {self.token}"
        return request

    @property
    def is_gitea(self) -> bool:
        return self.api.endswith("/api/v1")

    @functools.cached_property
    def login(self) -> str:
        try:
            return self._get(User, "/user").login
        except Refused as refusal:
            if refusal.status == 403 and os.environ.get("GITHUB_ACTIONS") and not self.is_gitea:
                return "github-actions[bot]"  # a workflow's token has no user
            raise

    def pull(self, target: PullRequestId) -> PullRequest:
        return self._get(PullRequest, f"/repos/{target.repo}/pulls/{target.number}")

    def open_pulls(self, repo: str) -> list[PullRequest]:
        return list(self._pages(PullRequest, f"/repos/{repo}/pulls", state="open"))

    def changed_files(self, target: PullRequestId) -> list[str]:
        files = self._pages(_File, f"/repos/{target.repo}/pulls/{target.number}/files")
        return [file.filename for file in files]

    def comments(self, target: PullRequestId) -> list[Comment]:
        return list(self._pages(Comment, f"/repos/{target.repo}/issues/{target.number}/comments"))

    def add_comment(self, target: PullRequestId, body: str) -> Comment:
        """Add a comment. Raise Uncertain instead of retrying, which could post it twice."""
        path = f"/repos/{target.repo}/issues/{target.number}/comments"
        response = self._send("POST", path, json={"body": body}, idempotent=False)
        return self._read(Comment, response)

    def edit_comment(self, repo: str, id: int, body: str) -> Comment:
        path = f"/repos/{repo}/issues/comments/{id}"
        return self._read(Comment, self._send("PATCH", path, json={"body": body}))

    def delete_comment(self, repo: str, id: int) -> None:
        self._send("DELETE", f"/repos/{repo}/issues/comments/{id}")

    def set_status(self, repo: str, commit: str, status: dict[str, str]) -> None:
        self._send("POST", f"/repos/{repo}/statuses/{commit}", json=status)

    def head_precedes(self, target: PullRequestId, pull: PullRequest, comment: Comment) -> bool:
        """Return whether the server shows that the head was pushed before the comment was made."""
        head = pull.head  # its commit date proves nothing, since the author sets that
        if self.is_gitea:
            events = self._pages(_Event, f"/repos/{target.repo}/issues/{target.number}/timeline")
            pushes = [event for event in events if event.type == "pull_push"]
            commits = json.loads(pushes[-1].body).get("commit_ids") if pushes else None
            return bool(commits and commits[-1] == head.sha and pushes[-1].id < comment.id)
        if head.repo is None:
            return False
        path = f"/repos/{head.repo.full_name}/activity"
        try:
            last = next(self._pages(_Activity, path, ref=f"refs/heads/{head.ref}"), None)
        except Refused:
            last = None
        if last is None:  # fall back to the last push to any branch
            return bool(head.repo.pushed_at and head.repo.pushed_at < comment.created_at)
        return last.after == head.sha and last.timestamp < comment.created_at

    def check_out(self, target: PullRequestId, pull: PullRequest, folder: Path) -> None:
        """Check out the head commit into an empty folder. The token is written nowhere."""
        address = pull.base.repo.clone_url if pull.base.repo else ""
        env = {n: v for n, v in os.environ.items() if not re.match("GIT_(?!SSL)", n)}
        env.update(GIT_TERMINAL_PROMPT="0", GIT_ALLOW_PROTOCOL="http:https")
        own = urlsplit(self.api)
        basic = base64.b64encode(f"x-access-token:{self.token}".encode()).decode()
        if self.token and urlsplit(address)[:2] in (own[:2], (own[0], own[1].removeprefix("api."))):
            env.update(GIT_CONFIG_COUNT="1", GIT_CONFIG_KEY_0=f"http.{address}.extraHeader")
            env.update(GIT_CONFIG_VALUE_0=f"Authorization: Basic {basic}")
        git = ["git", "-C", str(folder), "-c", "core.hooksPath=/dev/null"]
        fetch = ["fetch", "--quiet", "--depth=1", "--", address, f"refs/pull/{target.number}/head"]
        for step in (["init", "--quiet"], fetch, ["checkout", "--quiet", "--detach", "FETCH_HEAD"]):
            if (result := capture([*git, *step], env=env, timeout=3600)).returncode:
                output = stderr_tail(result).replace(basic, scrub.MASK)
                raise Unavailable(f"git {step[0]} of {target} failed:\n{output}")
        if capture([*git, "rev-parse", "HEAD"]).stdout.strip() != pull.head.sha:
            raise Unavailable(f"The head of {target} has just moved.\nAsk again.")

    def _get(self, model: type[Model], path: str) -> Model:
        return self._read(model, self._send("GET", path))

    def _pages(self, model: type[Model], path: str, **query: str) -> Iterator[Model]:
        # Gitea gives all comments at once, and the first page of a timeline without a link.
        size = {"limit": "50"} if self.is_gitea else {"per_page": "100"}
        response = self._send("GET", path, params={**query, **({} if "timeline" in path else size)})
        while True:
            items = self._json(response) or []
            yield from (self._checked(model, item) for item in items)
            following = response.links.get("next", {}).get("url")
            if not following or not items:
                return
            # Only its query is taken, so that the token never goes to another address.
            response = self._send("GET", f"{path}?{urlsplit(following).query}")

    def _read(self, model: type[Model], response: requests.Response) -> Model:
        return self._checked(model, self._json(response))

    def _json(self, response: requests.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise Unavailable(f"{self.api} does not answer in JSON.\nCheck --api-url.") from None

    def _checked(self, model: type[Model], item: object) -> Model:
        try:
            return model.model_validate(item)
        except ValidationError:
            message = f"{self.api} does not answer as GitHub or Gitea does.\nCheck --api-url."
            raise Unavailable(message) from None

    def _send(
        self, method: str, path: str, *, idempotent: bool = True, **options: Any
    ) -> requests.Response:
        """Send with retries. Unless `idempotent`, only a rate-limited request is retried."""
        again = (RateLimited, Uncertain) if idempotent else RateLimited
        return retrying(again, "Trying again.")(self._send_once, method, path, **options)

    def _send_once(self, method: str, path: str, **options: Any) -> requests.Response:
        what = f"{method} {self.api}{path.partition('?')[0]}"
        options["allow_redirects"] = method == "GET"  # a POST would turn into a GET, and seem sent
        try:
            response = self._session.request(method, self.api + path, timeout=_SECONDS, **options)
        except OSError as error:  # its text may hold the password of a proxy
            raise Uncertain(f"{what}: no answer ({type(error).__name__}).") from None
        if response.status_code < 300:
            return response
        problem = f"{what}: {response.status_code} {_reason(response)}"
        if (seconds := _rate_limit(response)) is not None:
            if seconds > _LONGEST_WAIT:
                raise Unavailable(problem)
            raise RateLimited(problem, seconds)
        if response.status_code >= 500:
            raise Uncertain(problem)
        advice = "Check the token, its rights, and the name of the pull request."
        raise Refused(f"{problem}\n{advice}", response.status_code)


def retrying(errors: type[Error] | tuple[type[Error], ...], notice: str) -> tenacity.Retrying:
    """Return a policy that retries after `errors`, and waits as long as a rate limit asks."""

    def pause(state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        own = PAUSES[min(state.attempt_number, len(PAUSES)) - 1]
        return max(own, error.seconds if isinstance(error, RateLimited) else 0)

    def announce(state: tenacity.RetryCallState) -> None:
        progress.say(f"{state.outcome and state.outcome.exception()} {notice}", "yellow")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(errors),
        stop=tenacity.stop_after_attempt(len(PAUSES) + 1),
        wait=pause,
        before_sleep=announce,
        reraise=True,
    )


def _reason(response: requests.Response) -> str:
    try:
        return f"{str(response.json()['message'])[:200].rstrip('.')}."
    except (ValueError, KeyError, TypeError):
        return f"{response.reason}."


def _rate_limit(response: requests.Response) -> float | None:
    """Return the seconds that a rate limit asks to wait. GitHub uses 403 as well as 429."""
    headers = response.headers
    if response.status_code not in (403, 429):
        return None
    if headers.get("Retry-After", "").isdigit():
        return int(headers["Retry-After"])
    reset = headers.get("X-RateLimit-Reset", "")
    if headers.get("X-RateLimit-Remaining") == "0" and reset.isdigit():
        return max(0, int(reset) - time.time())
    if "rate limit" in response.text.lower():
        return 60
    return 0 if response.status_code == 429 else None
