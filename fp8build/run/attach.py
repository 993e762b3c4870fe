"""Starts a run, resumes it, or follows the fp8build process that already coordinates it."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fp8build.jobs.job import open_submissions
from fp8build.jobs.schedulers import new_schedulers
from fp8build.results import FILENAME, Results, load_results
from fp8build.run.rundir import RunDir, RunState, set_aside
from fp8build.util import progress
from fp8build.util.errors import BadInput
from fp8build.util.process import ignore_signal
from fp8build.util.records import write_record

_CANCEL = "cancel"
_DYING_SECONDS = 60


def start_or_resume(
    run_dir: RunDir, state: RunState, coordinate: Callable[[Path | None], Results], *, rerun: bool
) -> Results:
    """Return the run's results. `coordinate` gets the earlier run's folder under --rerun-failed."""
    path = run_dir.open()
    with _run_lock(run_dir, state.plan) as followed:
        stored = RunState.read(path)
        old = stored if stored and stored.plan == state.plan else None
        if old and old.phase == "ended" and (followed or (old.unseen and not rerun)):
            write_record(path / RunState.FILE, old.model_copy(update={"unseen": False}))
            return load_results(path)
        if old and old.phase == "cancelled" and followed:
            raise KeyboardInterrupt
        if old and old.phase == "open" and (open_submissions(path) or old.earlier or not rerun):
            progress.say(f"Going on with the run in {path}")
            state = old
        else:
            if rerun and not (path / FILENAME).exists():
                raise BadInput(f"{path} holds no run.\nName one with --run-dir.")
            refuse_if_busy(path)
            aside = set_aside(path)
            state.earlier = aside.name if aside and rerun else None
        (path / _CANCEL).unlink(missing_ok=True)
        write_record(path / RunState.FILE, state)
        with _surviving_hangup(path) as hung_up, _watching_for_cancel(path):
            try:
                results = coordinate(path / "earlier" / state.earlier if state.earlier else None)
                state.phase = "ended"
            except KeyboardInterrupt:
                state.phase = "cancelled"
                raise
            finally:
                progress.say(f"Results and report: {path}")
                state.unseen = hung_up.is_set()
                with contextlib.suppress(OSError):
                    write_record(path / RunState.FILE, state)
        return results


def refuse_if_busy(path: Path) -> None:
    """Raise BadInput if the jobs of another run may still write to the folder."""
    state = RunState.read(path)
    # A cancelled job takes a moment to end, and never does if the cancellation failed.
    deadline = time.monotonic() + (_DYING_SECONDS if state and state.is_over else 0)
    for submission in open_submissions(path):
        if new_schedulers()[submission.scheduler].is_alive(submission, deadline):
            cause = f"{path} holds another run, whose job {submission.id} may be alive."
            advice = "Repeat that run's command, cancel its jobs, or choose another --run-dir."
            raise BadInput(f"{cause}\n{advice}")


@contextlib.contextmanager
def _run_lock(run_dir: RunDir, plan: str) -> Iterator[bool]:
    """Hold the run's lock. Yield whether another fp8build had it for the same run first."""
    lock, path = run_dir.lock, run_dir.open()
    followed = not lock.try_acquire()
    if followed and (state := RunState.read(path)) and state.plan != plan and not state.is_over:
        if not lock.acquire_unless_alive():
            message = f"{path} is in use by {lock.holder()}, with other inputs or options."
            raise BadInput(f"{message}\nRepeat that run's command, or choose another --run-dir.")
        followed = False
    if followed:
        try:
            title = f"Following the run in {path}, which {lock.holder()} coordinates"
            with _exiting_on_hangup(), progress.step(title):
                while not lock.try_acquire():
                    time.sleep(0.3)
        except KeyboardInterrupt:
            (path / _CANCEL).touch()
            with progress.step("Cancelling the run"):
                while lock.holder():
                    time.sleep(0.3)
            for submission in open_submissions(path):  # in case the coordinator has died
                new_schedulers()[submission.scheduler].cancel_submitted(submission)
            raise
    try:
        yield followed
    finally:
        lock.release()


@contextlib.contextmanager
def _exiting_on_hangup() -> Iterator[None]:
    """Exit on SIGHUP without cancelling the run, which another process coordinates."""
    before = signal.getsignal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, before if before is ignore_signal else signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, before)


@contextlib.contextmanager
def _watching_for_cancel(path: Path) -> Iterator[None]:
    """Stop when a follower writes the cancel file. It may be on another login node."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(0.5):
            with contextlib.suppress(OSError):
                if _CANCEL in os.listdir(path):
                    os.kill(os.getpid(), signal.SIGTERM)
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


@contextlib.contextmanager
def _surviving_hangup(path: Path) -> Iterator[threading.Event]:
    hung_up = threading.Event()

    def on_hangup(*_: object) -> None:
        hung_up.set()
        with contextlib.suppress(OSError), (path / "output.log").open("ab") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)

    before = signal.getsignal(signal.SIGHUP)
    if before is not ignore_signal:  # under nohup, the output is redirected already
        signal.signal(signal.SIGHUP, on_hangup)
    try:
        yield hung_up
    finally:
        if not hung_up.is_set():
            signal.signal(signal.SIGHUP, before)
