"""The calls that fp8build makes to GitHub, GitHub Enterprise or Gitea."""

from __future__ import annotations

import base64
import datetime
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Optional, TypeVar
from urllib.parse import urlsplit

import requests
from pydantic import BaseModel, ValidationError

from fp8build.pulls.connection import Connection, Refused
from fp8build.util import scrub
from fp8build.util.errors import BadInput, Unavailable
from fp8build.util.process import capture, stderr_tail

GITHUB = "https://api.github.com"
COMMENT_LIMIT = 65_536
PAUSES = (1, 3, 9)  # seconds before each further try
_FIRST_COMMENTS = 1000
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


class User(BaseModel):
    login: str


class Comment(BaseModel):
    id: int
    body: str = ""
    user: Optional[User] = None
    html_url: str
    created_at: datetime.datetime
    updated_at: datetime.datetime
    issue_url: str = ""
    pull_request_url: str = ""  # Gitea's, in place of issue_url

    @property
    def number(self) -> int:
        """The number of its pull request or issue."""
        last = (self.pull_request_url or self.issue_url).rpartition("/")[2]
        return int(last) if last.isdigit() else 0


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
    renew: Callable[[], str] | None = None  # reads the token again, once it has expired

    def __post_init__(self) -> None:
        self.api = self.api.rstrip("/")
        if not re.fullmatch(r"https?://[^/@\s]+(/\S*)?", self.api):
            message = "--api-url must be an http or https address without a password."
            raise BadInput(f"{message}\nWrite https://HOST/api/v3 for GitHub, /api/v1 for Gitea.")
        self.connection = Connection(self.api, self.token, PAUSES, self.renew)

    @property
    def is_gitea(self) -> bool:
        return self.api.endswith("/api/v1")

    @functools.cached_property
    def login(self) -> str | None:
        """The token's user. It is None for a GitHub App whose name the server does not tell."""
        try:
            return self._get(User, "/user").login
        except Refused as refusal:
            if refusal.status != 403 or self.is_gitea:
                raise
        # An App's token, such as a workflow's, has a user only in GraphQL.
        path, query = "../graphql" if self.api.endswith("/v3") else "/graphql", "{viewer{login}}"
        try:
            answer = self.connection.json(self.connection.send("POST", path, json={"query": query}))
            return f"{answer['data']['viewer']['login'].removesuffix('[bot]')}[bot]"
        except (Refused, KeyError, TypeError):
            return None

    @property
    def default_site(self) -> str:
        return self.login or ("github-actions[bot]" if os.environ.get("GITHUB_ACTIONS") else "app")

    def may_have_written(self, comment: Comment) -> bool:
        """Return whether the comment is by the token's user, or by an App if that is not known."""
        author = comment.user.login.lower() if comment.user else ""
        return author == self.login.lower() if self.login else author.endswith("[bot]")

    def pull(self, target: PullRequestId) -> PullRequest:
        return self._get(PullRequest, f"/repos/{target.repo}/pulls/{target.number}")

    def open_pulls(self, repo: str) -> list[PullRequest]:
        return list(self._pages(PullRequest, f"/repos/{repo}/pulls", state="open"))

    def changed_files(self, target: PullRequestId) -> list[str]:
        files = self._pages(_File, f"/repos/{target.repo}/pulls/{target.number}/files")
        return [file.filename for file in files]

    def comments(self, target: PullRequestId) -> list[Comment]:
        return list(self._pages(Comment, f"/repos/{target.repo}/issues/{target.number}/comments"))

    def comments_since(self, repo: str, since: datetime.datetime | None) -> list[Comment]:
        """Return the repository's comments that were written or edited since then.

        Without a time, GitHub gives only the newest, and Gitea, which has no rate limit, all.
        """
        query = (
            {"since": f"{since.astimezone(datetime.timezone.utc):%Y-%m-%dT%H:%M:%SZ}"}
            if since
            else {}
        )
        order = {"page": "1"} if self.is_gitea else {"sort": "updated", "direction": "desc"}
        comments = self._pages(Comment, f"/repos/{repo}/issues/comments", **query, **order)
        return list(itertools.islice(comments, None if since or self.is_gitea else _FIRST_COMMENTS))

    def add_comment(self, target: PullRequestId, body: str) -> Comment:
        """Add a comment. Raise Uncertain instead of retrying, which could post it twice."""
        path = f"/repos/{target.repo}/issues/{target.number}/comments"
        response = self.connection.send("POST", path, json={"body": body}, idempotent=False)
        return self._read(Comment, response)

    def edit_comment(self, repo: str, id: int, body: str) -> Comment:
        path = f"/repos/{repo}/issues/comments/{id}"
        return self._read(Comment, self.connection.send("PATCH", path, json={"body": body}))

    def delete_comment(self, repo: str, id: int) -> None:
        self.connection.send("DELETE", f"/repos/{repo}/issues/comments/{id}")

    def set_status(self, repo: str, commit: str, status: dict[str, str]) -> None:
        self.connection.send("POST", f"/repos/{repo}/statuses/{commit}", json=status)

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
        basic = base64.b64encode(f"x-access-token:{self.connection.token}".encode()).decode()
        git = ["git", "-C", str(folder), "-c", "core.hooksPath=/dev/null"]
        if self.token and urlsplit(address)[:2] in (own[:2], (own[0], own[1].removeprefix("api."))):
            env.update(GIT_CONFIG_COUNT="1", GIT_CONFIG_KEY_0=f"http.{address}.extraHeader")
            env.update(GIT_CONFIG_VALUE_0=f"Authorization: Basic {basic}")
            git += ["-c", "http.followRedirects=false"]  # git would take the header along
        fetch = ["fetch", "--quiet", "--depth=1", "--", address, f"refs/pull/{target.number}/head"]
        for step in (["init", "--quiet"], fetch, ["checkout", "--quiet", "--detach", "FETCH_HEAD"]):
            if (result := capture([*git, *step], env=env, timeout=3600)).returncode:
                output = stderr_tail(result).replace(basic, scrub.MASK)
                raise Unavailable(f"git {step[0]} of {target} failed:\n{output}")
        if capture([*git, "rev-parse", "HEAD"]).stdout.strip() != pull.head.sha:
            raise Unavailable(f"The head of {target} has just moved.\nAsk again.")

    def _get(self, model: type[Model], path: str) -> Model:
        return self._read(model, self.connection.send("GET", path))

    def _pages(self, model: type[Model], path: str, **query: str) -> Iterator[Model]:
        # Gitea gives all comments at once, and the first page of a timeline without a link.
        size = {"limit": "50"} if self.is_gitea else {"per_page": "100"}
        items = self.connection.items(path, **query, **({} if "timeline" in path else size))
        return (self._checked(model, item) for item in items)

    def _read(self, model: type[Model], response: requests.Response) -> Model:
        return self._checked(model, self.connection.json(response))

    def _checked(self, model: type[Model], item: object) -> Model:
        try:
            return model.model_validate(item)
        except ValidationError:
            message = f"{self.api} does not answer as GitHub or Gitea does.\nCheck --api-url."
            raise Unavailable(message) from None
