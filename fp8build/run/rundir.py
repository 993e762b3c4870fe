"""The folder that keeps one run's results and logs."""

from __future__ import annotations

import functools
import time
import uuid
from pathlib import Path
from typing import ClassVar, Literal, Optional

from pydantic import BaseModel

from fp8build.host.prefix import Prefix, user_folder
from fp8build.jobs.job import JobDir
from fp8build.report.markdown import to_markdown
from fp8build.results import FILENAME, CellId, CellResult, Results, load_results
from fp8build.testing.events import EventLog
from fp8build.util.errors import BadInput
from fp8build.util.files import is_writable, write_atomically
from fp8build.util.lock import DirectoryLock
from fp8build.util.records import read_record

REPORT = "report.md"
_MARK = ".fp8build"
_LOCK = ".conductor"


class RunState(BaseModel):
    """The state that a later fp8build needs to resume a run."""

    FILE: ClassVar[str] = "run.json"

    plan: str  # a checksum of the inputs and options
    matrix: Optional[Path]
    phase: Literal["open", "ended", "cancelled"] = "open"
    unseen: bool = False  # it ended after its terminal was closed
    earlier: Optional[str] = None  # the run under earlier/ whose failures it repeats

    @classmethod
    def read(cls, folder: Path) -> RunState | None:
        return read_record(folder / cls.FILE, cls)

    @property
    def is_over(self) -> bool:
        return self.phase != "open"


_CONTENT = (RunState.FILE, FILENAME, REPORT, "build", "cells", "trees", "output.log")


class RunDir:
    """A run's folder, which is created when it is first used."""

    def __init__(self, chosen: Path | None, prefix: Prefix) -> None:
        self.chosen = folder = chosen and chosen.absolute()
        self._prefix = prefix
        self._opened: Path | None = None
        if folder and not is_writable(folder):
            raise BadInput(f"{chosen}: cannot write there.\nChoose a folder with --run-dir.")
        if folder and not (folder / _MARK).exists():
            for path in filter(Path.exists, map(folder.joinpath, _CONTENT)):
                advice = "Choose a new folder with --run-dir."
                raise BadInput(f"{path} is not from a run of fp8build.\n{advice}")

    def open(self) -> Path:
        """Create the folder if needed, and return it with whatever it contains."""
        if self._opened is None:
            self._opened = self.chosen or _new_folder(runs_folder(self._prefix))
            self._opened.mkdir(parents=True, exist_ok=True)
            if not (self._opened / _MARK).exists():
                (self._opened / _MARK).touch()
        return self._opened

    @functools.cached_property
    def path(self) -> Path:
        """The folder, with any earlier run moved aside, unless `open` was called to resume it."""
        if self._opened is None:
            set_aside(self.open())
        return self.open()

    @functools.cached_property
    def lock(self) -> DirectoryLock:
        return DirectoryLock(self.open() / _LOCK)

    @property
    def scratch(self) -> Path:
        return self.open() / "scratch"

    def build_logs(self) -> Path:
        return self.path / "build"

    def prefix_build(self, node: str) -> Path:
        return self.path / "trees" / node

    def cell(self, id: CellId) -> Path:
        return self.path / "cells" / id.filename

    def save(self, run: Results) -> None:
        run.save(self.path)
        write_atomically(self.path / REPORT, to_markdown(run))


def runs_folder(prefix: Prefix) -> Path:
    runs = prefix.state / "runs"
    return runs if is_writable(runs) else user_folder() / "runs"


def latest_run(prefix: Prefix, matrix: Path) -> Path:
    for path in sorted(runs_folder(prefix).glob("*"), reverse=True):
        if (state := RunState.read(path)) and state.matrix == matrix.resolve():
            return path
    raise BadInput(f"{runs_folder(prefix)} holds no run of {matrix}.\nName one with --run-dir.")


def holder_of(path: Path) -> str | None:
    """Describe the fp8build process that coordinates a run in this folder."""
    return DirectoryLock(path / _LOCK).holder() if path.is_dir() else None


def live_holder_of(path: Path) -> str | None:
    """Like `holder_of`, but wait to tell whether a process on another host has died."""
    lock = DirectoryLock(path / _LOCK)
    if holder_of(path) and lock.acquire_unless_alive():
        lock.release()
    return holder_of(path)


def is_finished(path: Path) -> bool:
    """Return whether the run in this folder is over, and its result has been shown."""
    state = RunState.read(path)
    return not holder_of(path) and (state is None or (state.is_over and not state.unseen))


def set_aside(path: Path) -> Path | None:
    """Move an earlier run in `path` to a folder under earlier/, and return that folder."""
    earlier = [name for name in _CONTENT if (path / name).exists()]
    if not earlier or not (path / _MARK).exists():
        return None
    kept = _new_folder(path / "earlier")
    for name in earlier:
        (path / name).rename(kept / name)
    return kept


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    path = parent / time.strftime("%Y%m%d-%H%M%S")
    try:
        path.mkdir()
    except FileExistsError:
        path = path.with_name(f"{path.name}-{uuid.uuid4().hex[:6]}")
        path.mkdir()
    return path


def collect(folder: Path, known: CellResult) -> CellResult:
    job = JobDir(folder)
    if finished := read_record(job.result, CellResult):
        return finished
    result = read_record(job.progress, CellResult) or known.model_copy()
    events, submission = EventLog(folder), job.submission
    events.read()
    result.tests = events.tests
    result.job = result.job or (submission.id if submission else None)
    result.log = result.log or (str(job.log) if job.log.exists() else None)
    return result


def current_results(path: Path) -> Results:
    """Return a stored run, with whatever its jobs have finished since its fp8build stopped."""
    results = load_results(path)
    if not results.ended:
        cells = (path.parent if path.is_file() else path) / "cells"
        for index, cell in enumerate(results.cells):
            if not cell.ended and (folder := cells / cell.id.filename).is_dir():
                results.cells[index] = collect(folder, cell)
        results.judge()
    return results
