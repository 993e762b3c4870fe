"""Watches pytest from outside: ends a test that hangs, and goes on after a crash."""

from __future__ import annotations

import contextlib
import json
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fp8build.files import read_text
from fp8build.process import started
from fp8build.results import FAILING, CaseResult, Outcome

_WORKER = Path(__file__).with_name("worker.py")
_OUTSIDE_TESTS = "(pytest)"
_POLL_SECONDS = 0.1
_START_SECONDS = 120  # importing torch from a cold network file system is slow
_PYTEST_OPTIONS = [
    *("-p", "no:cacheprovider", "-p", "no:faulthandler"),
    *("-c", "pytest.ini", "--rootdir=.", "--continue-on-collection-errors", "--tb=short"),
]


@dataclass(frozen=True)
class Job:
    python: str | Path
    arguments: Sequence[str]
    env: Mapping[str, str]
    folder: Path  # for the log and the events; pytest runs in its work/
    timeout: float
    # The names that must be imported from under `root`.
    root: Path
    installed: Sequence[str] = ()

    @property
    def work(self) -> Path:
        return self.folder / "work"

    @property
    def log(self) -> Path:
        return self.folder / "pytest.log"


class Supervisor:
    def __init__(self, job: Job, on_progress: Callable[[str], None] = lambda _: None) -> None:
        self._job = job
        self._on_progress = on_progress
        self._collected: list[str] = []
        self._results: dict[str, CaseResult] = {}
        self._running: str | None = None
        self._code: int | None = None
        self._stack = job.folder / "stack.txt"

    @property
    def results(self) -> list[CaseResult]:
        """So far, also after an interruption."""
        names = dict.fromkeys([*self._collected, *self._results])
        return [self._results.get(name) or CaseResult(id=name, outcome="not-run") for name in names]

    def run(self) -> None:
        job = self._job
        job.work.mkdir(parents=True, exist_ok=True)
        (job.work / "pytest.ini").write_text("[pytest]\n")
        events = job.folder / "events.jsonl"
        events.write_bytes(b"")
        with events.open("rb") as stream, job.log.open("wb") as log:
            while self._run_worker(stream, log):
                pass
        self._stack.unlink(missing_ok=True)

    def _run_worker(self, events: IO[bytes], log: IO[bytes]) -> bool:
        """Returns whether a new worker should take the tests that are left."""
        job, self._running, self._code = self._job, None, None
        self._stack.write_bytes(b"")
        order = {
            "arguments": [*_PYTEST_OPTIONS, *job.arguments],
            "done": list(self._results),
            "events": events.name,
            "stack": str(self._stack),
            "root": str(job.root.resolve()),
            "installed": list(job.installed),
        }
        (job.folder / "job.json").write_text(json.dumps(order))
        command = [job.python, _WORKER, job.folder / "job.json"]
        with started(command, env=job.env, output=log, cwd=job.work) as child:
            hung, seconds = self._watch(child, events)
        stack = read_text(self._stack).strip()[:4000]
        if hung:
            self._blame("timeout", f"No end after {seconds:.0f} s.\n{stack}", seconds)
        elif self._code != child.returncode:
            self._blame(
                "crashed", f"{_describe(child.returncode)}\n{stack or self._tail()}", seconds
            )
        elif self._code not in (0, 5) and not self._any_failing():  # 5: no tests
            self._blame("failed", f"pytest ended with code {self._code}.\n{self._tail()}", 0)
        return self._running is not None and any(n not in self._results for n in self._collected)

    def _watch(self, child: subprocess.Popen[bytes], events: IO[bytes]) -> tuple[bool, float]:
        """Whether the worker hangs, and the seconds since it was last heard from."""
        heard = time.monotonic()
        while True:
            ended = child.poll() is not None
            if self._read(events):
                heard = time.monotonic()
            silence = time.monotonic() - heard
            if ended:
                return False, silence
            if silence > max(self._job.timeout, 0 if self._running else _START_SECONDS):
                child.send_signal(signal.SIGUSR1)  # for the stack
                time.sleep(5 * _POLL_SECONDS)
                events.seek(0, 2)  # whatever it says now comes too late
                return True, silence
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)

    def _read(self, events: IO[bytes]) -> bool:
        heard = False
        while (line := events.readline()).endswith(b"\n"):
            self._take(json.loads(line))
            heard = True
        events.seek(-len(line), 1)  # a line that is still being written
        return heard

    def _take(self, event: dict[str, Any]) -> None:
        kind = event.pop("event")
        if kind == "collected":
            self._collected = list(dict.fromkeys([*self._collected, *event["ids"]]))
        elif kind == "start":
            self._running = event["id"]
            self._on_progress(f"{len(self._results) + 1} of {len(self._collected)}, {event['id']}")
        elif kind == "result":
            self._results[event["id"]] = CaseResult(**event)
            self._running = None
        else:
            self._code = event["code"]

    def _blame(self, outcome: Outcome, message: str, seconds: float) -> None:
        name = self._running or _OUTSIDE_TESTS
        self._results[name] = CaseResult(
            id=name, outcome=outcome, seconds=round(seconds, 3), message=message.strip()
        )

    def _any_failing(self) -> bool:
        return any(result.outcome in FAILING for result in self._results.values())

    def _tail(self) -> str:
        return "\n".join(read_text(self._job.log).strip().splitlines()[-20:])[-4000:]


def _describe(code: int) -> str:
    if code < 0:
        return f"Python was ended by signal {-code} ({signal.strsignal(-code)})."
    return f"Python ended with code {code}."
