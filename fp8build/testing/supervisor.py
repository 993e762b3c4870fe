"""Supervises pytest from outside: kills a test that hangs, and continues after a crash."""

from __future__ import annotations

import contextlib
import json
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fp8build.matrix.globs import as_regex
from fp8build.results import FAILING, CaseResult, Outcome
from fp8build.testing.events import EventLog
from fp8build.util.files import read_text, tail, write_atomically
from fp8build.util.process import no_orphans, started
from fp8build.util.secrets import secrets_in

_WORKER = Path(__file__).with_name("worker") / "__main__.py"
_OUTSIDE_TESTS = "(pytest)"
_NO_TESTS = 5  # pytest's exit code
_POLL_SECONDS = 0.1
_START_SECONDS = 120  # importing torch from a cold network file system is slow
_PYTEST_OPTIONS = ["--continue-on-collection-errors", "--tb=short"]
_ADVICE = {  # by what pytest says of a project's settings
    "unrecognized arguments|Unknown config option|required plugins|Error importing plugin"
    "|while parsing the following warning": (
        'If the settings need a plugin, add it, as in test_dependencies = ["pytest-cov"].'
    ),
    "file or directory not found": "If the settings name the package's folder, add it to tests.",
}


@dataclass(frozen=True)
class PytestRun:
    python: str | Path
    arguments: Sequence[str]
    env: Mapping[str, str]
    folder: Path  # for the log and the events; pytest runs in its work/
    timeout: float
    root: Path  # of the installation under test
    installed: Sequence[str] = ()  # the names that must be imported from under `root`
    paths: Sequence[str] = (".",)  # where pytest looks for tests
    left_out: Sequence[str] = ()  # files of their source that pytest does not see
    retries: int = 0
    exclusions: Sequence[tuple[str, str]] = ()  # a glob and a reason
    only_excluded: bool = False

    @property
    def work(self) -> Path:
        return self.folder / "work"

    @property
    def log(self) -> Path:
        return self.folder / "pytest.log"


class Supervisor:
    """Runs pytest until each test has a result. Results already in the folder are kept."""

    def __init__(self, job: PytestRun) -> None:
        self._job = job
        self._events = EventLog(job.folder)
        self._stack = job.folder / "stack.txt"

    @property
    def results(self) -> list[CaseResult]:
        """The results so far, also after an interruption."""
        return self._events.tests

    @property
    def deselected(self) -> list[str]:
        return [name for name in self._events.deselected if name not in self._events.collected]

    def run(self) -> None:
        job, events = self._job, self._events
        job.work.mkdir(parents=True, exist_ok=True)
        # pytest looks upward for settings, and must not find those of another project.
        write_atomically(job.folder / "pytest.ini", "[pytest]\n")
        events.record([])
        with job.log.open("ab") as log:
            while self._run_worker(log, done=list(events.results)):
                if all(name in events.results for name in events.collected):
                    break
            for tries in range(1, job.retries + 1):
                while again := self._to_retry(tries):
                    done = [name for name in events.collected if name not in again]
                    if not self._run_worker(log, done):
                        break
        self._stack.unlink(missing_ok=True)

    def _to_retry(self, tries: int) -> set[str]:
        events = self._events
        return {
            name
            for name, result in events.results.items()
            if result.outcome in FAILING and result.outcome != "flaky"
            if name in events.collected and events.tries[name] <= tries
        }

    def _run_worker(self, log: IO[bytes], done: list[str]) -> bool:
        """Run pytest once. Return whether it ended during a test, so that others may be left."""
        job, events = self._job, self._events
        events.running = events.collecting = events.code = None
        self._stack.write_bytes(b"")
        settings = {
            "arguments": [*_PYTEST_OPTIONS, *job.arguments],
            "done": done,
            "only": list(events.collected),
            "exclusions": [(as_regex(glob), reason) for glob, reason in job.exclusions],
            "secret": [name for name, text in job.env.items() if secrets_in({name: text})],
            "only_excluded": job.only_excluded,
            "events": str(events.path),
            "stack": str(self._stack),
            "root": str(job.root.resolve()),
            "installed": list(job.installed),
            "paths": list(job.paths),
            "left_out": list(job.left_out),
        }
        write_atomically(job.folder / "job.json", json.dumps(settings))
        command = [job.python, _WORKER, job.folder / "job.json"]
        with no_orphans(), started(command, env=job.env, output=log, cwd=job.work) as child:
            hung, seconds = self._watch(child)
        if child.returncode == -signal.SIGTERM:
            time.sleep(1)  # if the whole job is being killed, no test is to blame and we are next
        stack, running, code = read_text(self._stack).strip()[:4000], events.running, events.code
        if hung:
            self._record_failure("timeout", f"No end after {seconds:.0f} s.\n{stack}", seconds)
        elif code != child.returncode:
            message = f"{_describe(child.returncode)}\n{stack or self._tail()}"
            self._record_failure("crashed", message, seconds)
        elif code not in (0, _NO_TESTS) and (child.returncode > 2 or not self._any_failing()):
            said = self._tail()
            advice = "".join(
                f"\n{text}" for error, text in _ADVICE.items() if re.search(error, said)
            )
            self._record_failure("failed", f"pytest ended with code {code}.{advice}\n{said}", 0)
        return running is not None and events.running is None

    def _watch(self, child: subprocess.Popen[bytes]) -> tuple[bool, float]:
        """Wait for the worker. Return whether it hung, and the seconds since its last event."""
        events, last_event = self._events, time.monotonic()
        while True:
            ended = child.poll() is not None
            if events.read():
                last_event = time.monotonic()
            silence = time.monotonic() - last_event
            if ended:
                return False, silence
            if silence > max(self._job.timeout, 0 if events.running else _START_SECONDS):
                child.send_signal(signal.SIGUSR1)  # for the stack; the worker ends with it
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(5)
                return True, silence
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)

    def _record_failure(self, outcome: Outcome, message: str, seconds: float) -> None:
        name = self._events.running or self._events.collecting or _OUTSIDE_TESTS
        seconds = round(seconds, 3)
        result = CaseResult(id=name, outcome=outcome, seconds=seconds, message=message.strip())
        self._events.record([result])

    def _any_failing(self) -> bool:
        return any(result.outcome in FAILING for result in self._events.results.values())

    def _tail(self) -> str:
        return "\n".join(tail(self._job.log, 4000).strip().splitlines()[-20:])


def _describe(code: int) -> str:
    if code < 0:
        return f"Python was ended by signal {-code} ({signal.strsignal(-code)})."
    return f"Python ended with code {code}."
