"""Appends each event of pytest to a file as one line of JSON, so that a crash loses nothing."""

from __future__ import annotations

import collections
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import pytest

_RANK = ["passed", "skipped", "xfailed", "failed"]


class Recorder:
    def __init__(self, job: dict[str, Any]) -> None:
        self._job = job
        self._events = os.open(job["events"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self._secrets = [os.environ[name] for name in job["secret"] if name in os.environ]
        self._pid = os.getpid()
        self._ids: dict[int, str] = {}
        self._seen: collections.Counter[str] = collections.Counter()
        self._result: dict[str, Any] = {}
        self._skipped_subtest: str | None = None  # why one of the running test's has skipped
        self._roots = [os.getcwd(), *sorted(filter(None, sys.path), key=len, reverse=True)]

    def emit(self, event: str, **fields: object) -> None:
        if os.getpid() == self._pid:  # not from a child that a test forked
            if message := fields.get("message"):
                fields["message"] = self._shortened(str(message))
            line = json.dumps({"event": event, **fields}).encode() + b"\n"
            while line:  # on a full disk, the second write raises
                line = line[os.write(self._events, line) :]

    def _masked(self, text: str) -> str:
        """Mask the secrets now: only this job knows them, and it may die before it scrubs."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _shortened(self, message: str) -> str:
        message = self._masked(message)  # first, since a cut could leave half of a secret
        lines = message[-4000:].partition("\n")
        return (lines[2] or lines[0]) if len(message) > 4000 else message

    def _id(self, node: Any) -> str:
        """Return the pytest id, with a path that is the same in every cell."""
        path = str(getattr(node, "path", None) or node.fspath)
        root = next((root for root in self._roots if path.startswith(root + os.sep)), "")
        _, colons, name = str(node.nodeid).partition("::")
        return path[len(root) :].lstrip(os.sep) + colons + name

    def _numbered(self, name: str) -> str:
        """Return the id, with a number if it has been given out before."""
        self._seen[name] += 1
        return name if self._seen[name] == 1 else f"{name} ({self._seen[name]})"

    def _why_excluded(self, name: str) -> str | None:
        return next((why for glob, why in self._job["exclusions"] if re.match(glob, name)), None)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: Any) -> Iterator[None]:
        if is_file := isinstance(collector, pytest.File):
            self.emit("collecting", id=self._id(collector))
        outcome: Any = yield
        if is_file:
            self.emit("collecting", id=None)
        report = outcome.get_result()
        if not report.passed:
            name = self._id(collector)
            name = self._numbered(name) if report.skipped else name
            self.emit("result", id=name, outcome=report.outcome, message=_message(report))

    def pytest_deselected(self, items: list[Any]) -> None:
        if not self._job["only"]:
            self.emit("deselected", ids=[self._masked(self._id(item)) for item in items])

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: Any) -> None:
        items, reasons = session.items, {}
        for item in items:
            self._ids[id(item)] = name = self._numbered(self._masked(self._id(item)))
            if why := self._why_excluded(name) or self._why_excluded(self._id(item)):
                reasons[name] = why
        # Ids can differ from one collection to the next, and a crash would then recur for ever.
        if first := set(self._job["only"]):
            items[:] = [item for item in items if self._ids[id(item)] in first]
            reasons = {name: why for name, why in reasons.items() if name in first}
        if self._job["only_excluded"]:
            items[:], reasons = [item for item in items if self._ids[id(item)] in reasons], {}
        self.emit("collected", ids=[self._ids[id(item)] for item in items])
        done = set(self._job["done"])
        for name in reasons.keys() - done:
            self.emit("result", id=name, outcome="excluded", message=reasons[name])
        done.update(reasons)
        items[:] = [item for item in items if self._ids[id(item)] not in done]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Iterator[None]:
        name = self._ids[id(item)]
        self._result = {"id": name, "outcome": "not-run", "seconds": 0.0, "digests": {}}
        self._skipped_subtest = None
        self.emit("start", id=name)
        yield
        self.emit("result", **self._result)

    def pytest_runtest_logreport(self, report: Any) -> None:
        result = self._result
        result["seconds"] = round(result["seconds"] + report.duration, 3)
        for name, value in report.user_properties:
            if str(name).startswith("digest:"):
                known = result["digests"].setdefault(name[len("digest:") :], str(value))
                if known != str(value):
                    result.update(outcome="failed", message=f"{name} was given two values")
            elif name == "backend":
                result["backend"] = str(value)
        if hasattr(report, "context") and not report.failed:  # of a subtest
            if report.skipped and not hasattr(report, "wasxfail"):
                self._skipped_subtest = _message(report) or "no reason"
            return
        if report.passed and report.when != "call":
            return
        outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
        if outcome not in _RANK:  # a plugin's own, such as "rerun"
            outcome = "failed"
        if result["outcome"] == "not-run" or _RANK.index(outcome) > _RANK.index(result["outcome"]):
            message = self._skipped_subtest if report.passed else _message(report)
            result.update(outcome=outcome, message=message)


def _message(report: Any) -> str:
    if report.skipped and isinstance(report.longrepr, tuple):
        return str(report.longrepr[2]).removeprefix("Skipped: ")
    return str(getattr(report, "wasxfail", None) or report.longreprtext)
