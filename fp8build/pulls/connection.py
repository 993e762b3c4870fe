"""HTTP as GitHub asks of its clients: retries, rate limits, redirects and pages."""

from __future__ import annotations

import contextlib
import email.utils
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
import tenacity
from pydantic import BaseModel

from fp8build.util import progress
from fp8build.util.errors import Error, Unavailable
from fp8build.util.records import read_record, write_record

_SECONDS = 60
_LONGEST_LIMIT = 24 * 3600
_MOST_REDIRECTS, _MOST_PAGES = 5, 1000


class Refused(Unavailable):
    """The server has refused the request, and would do so again."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Uncertain(Unavailable):
    """The request failed, but may have had its effect all the same."""


class RateLimited(Unavailable):
    """The server wants no requests for longer than this client waits."""


class _TooSoon(RateLimited):
    """The server has not taken the request because of a rate limit."""


class RateLimit(BaseModel):
    until: float = 0  # seconds since the epoch


class Connection:
    """Sends requests to one server. The token goes to no other."""

    def __init__(
        self, api: str, token: str | None, pauses: Sequence[float], renew: Callable[[], str] | None
    ) -> None:
        """`pauses` come before each further try, and `renew` replaces a token that has expired."""
        self.api, self.token, self._pauses, self._renew = api, token, pauses, renew
        self._longest_wait, self._limit, self._limits_in_a_row = 120.0, RateLimit(), 0
        self._limit_file: Path | None = None
        self._session = requests.Session()
        headers = {"Accept": "application/vnd.github+json", "User-Agent": "fp8build"}
        self._session.headers.update(headers)
        if token:
            self._session.auth = self._sign  # and so no .netrc is read

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"token {self.token}"
        return request

    def leave_rate_limits_to_next_call(self, folder: Path) -> None:
        """Keep a rate limit in `folder` for the next process, instead of waiting it out."""
        name = hashlib.sha256(f"{self.api} {self.token}".encode()).hexdigest()[:12]
        self._limit_file, self._longest_wait = folder / f"rate-limit-{name}.json", 10
        self._limit = read_record(self._limit_file, RateLimit) or self._limit

    def retrying(
        self, errors: type[Error] | tuple[type[Error], ...], notice: str
    ) -> tenacity.Retrying:
        def announce(state: tenacity.RetryCallState) -> None:
            progress.say(f"{state.outcome and state.outcome.exception()} {notice}", "yellow")

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(errors),
            stop=tenacity.stop_after_attempt(len(self._pauses) + 1),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, self._pauses)),
            before_sleep=announce,
            reraise=True,
        )

    def send(
        self, method: str, path: str, *, idempotent: bool = True, **options: Any
    ) -> requests.Response:
        """Send with retries. Unless `idempotent`, only a rate-limited request is retried."""
        again = (_TooSoon, Uncertain) if idempotent else _TooSoon
        url = urljoin(f"{self.api}/", path.removeprefix("/"))
        return self.retrying(again, "Trying again.")(self._follow, method, url, **options)

    def json(self, response: requests.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise Unavailable(f"{self.api} does not answer in JSON.\nCheck --api-url.") from None

    def items(self, path: str, **query: str) -> Iterator[Any]:
        """Yield the items of a list, from all its pages."""
        response, count = self.send("GET", path, params=query), 0
        for page in range(2, _MOST_PAGES):
            yield from (items := self.json(response) or [])
            count += len(items)
            total = response.headers.get("X-Total-Count", "")  # Gitea may give no link
            if items and (following := response.links.get("next", {}).get("url")):
                # Only its query is taken, so that the token never goes to another address.
                response = self.send("GET", f"{path}?{urlsplit(following).query}")
            elif items and total.isdigit() and count < int(total):
                response = self.send("GET", path, params={**query, "page": page})
            else:
                return
        raise Unavailable(f"{self.api}{path} has more than {_MOST_PAGES} pages.")

    def _follow(self, method: str, url: str, **options: Any) -> requests.Response:
        """Repeat the request where it is redirected. requests would turn a POST into a GET."""
        what = f"{method} {url.partition('?')[0]}"
        for _ in range(_MOST_REDIRECTS + 1):
            response = self._request(what, method, url, **options)
            if not response.is_redirect:
                return self._checked(what, response)
            old, new = urlsplit(url), urlsplit(url := urljoin(url, response.headers["Location"]))
            if new.netloc.lower() != old.netloc.lower() or new.scheme not in (old.scheme, "https"):
                host = f"{new.scheme}://{new.netloc.rpartition('@')[2]}"
                advice = "If the repository has moved there, give that address with --api-url."
                message = f"{what}: redirected to {host}, which gets no token.\n{advice}"
                raise Refused(message, response.status_code)
            if response.status_code == requests.codes.see_other:
                method, options = "GET", {}
            elif new.query:
                options.pop("params", None)
        raise Refused(f"{what}: too many redirects.\nCheck --api-url.", response.status_code)

    def _request(self, what: str, method: str, url: str, **options: Any) -> requests.Response:
        if (seconds := self._limit.until - time.time()) > self._longest_wait:
            raise RateLimited(f"{what}: {self._limit_text}")
        time.sleep(max(0, seconds))
        try:
            response = self._session.request(
                method, url, timeout=_SECONDS, allow_redirects=False, **options
            )
        except OSError as error:  # its text may hold the password of a proxy
            raise Uncertain(f"{what}: no answer ({type(error).__name__}).") from None
        if response.status_code == 401 and self._renew and (token := self._renew()) != self.token:
            self.token = token
            return self._request(what, method, url, **options)
        self._note_rate_limit(response)
        return response

    def _checked(self, what: str, response: requests.Response) -> requests.Response:
        if response.status_code < 300:
            return response
        problem = f"{what}: {response.status_code} {_reason(response)}"
        if _is_rate_limited(response):
            if self._limit.until - time.time() > self._longest_wait:
                raise RateLimited(f"{problem} {self._limit_text}")
            raise _TooSoon(problem)
        if response.status_code >= 500:
            raise Uncertain(problem)
        advice = "Check the token, its rights, and the name of the pull request."
        raise Refused(f"{problem}\n{advice}", response.status_code)

    def _note_rate_limit(self, response: requests.Response) -> None:
        """Note when the next request may be sent. The last one that is allowed also tells."""
        seconds, is_limited = _asked_pause(response), _is_rate_limited(response)
        if seconds is None and is_limited:  # a secondary limit: a minute, and twice that each time
            seconds = 60 * 2**self._limits_in_a_row
        self._limits_in_a_row = self._limits_in_a_row + 1 if is_limited else 0
        if seconds is not None:
            self._limit.until = time.time() + min(seconds, _LONGEST_LIMIT)
            if self._limit_file:
                write_record(self._limit_file, self._limit)

    @property
    def _limit_text(self) -> str:
        when = time.strftime("%H:%M:%S", time.localtime(self._limit.until))
        return f"A rate limit allows no request before {when}."


def _reason(response: requests.Response) -> str:
    try:
        return f"{str(response.json()['message'])[:200].rstrip('.')}."
    except (ValueError, KeyError, TypeError):
        return f"{response.reason}."


def _is_rate_limited(response: requests.Response) -> bool:
    if response.status_code != 403:
        return response.status_code == 429
    return _asked_pause(response) is not None or "rate limit" in response.text.lower()


def _asked_pause(response: requests.Response) -> float | None:
    """Return the seconds without a request that the headers ask for, if they do."""
    headers, pauses = response.headers, []
    after, reset = headers.get("Retry-After", ""), headers.get("X-RateLimit-Reset", "")
    with contextlib.suppress(TypeError, ValueError):
        pauses.append(
            float(int(after))
            if after.isdigit()
            else email.utils.parsedate_to_datetime(after).timestamp() - time.time()
        )
    if headers.get("X-RateLimit-Remaining") == "0" and reset.isdigit():
        pauses.append(int(reset) + 1 - time.time())
    return max(pauses, default=None)
