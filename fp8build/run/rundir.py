"""The folder that keeps one run's results and logs."""

from __future__ import annotations

import functools
import time
import uuid
from pathlib import Path
from typing import ClassVar, Literal, Optional

from pydantic import BaseModel

from fp8build import results
from fp8build.host.prefix import Prefix, user_folder
from fp8build.report.markdown import to_markdown
from fp8build.util.errors import BadInput
from fp8build.util.files import is_writable, write_atomically
from fp8build.util.lock import DirectoryLock
from fp8build.util.records import read_record

REPORT = "report.md"
_MARK = ".fp8build"
_LOCK = ".conductor"


class RunState(BaseModel):
    """What lets a later fp8build go on with a run."""

    FILE: ClassVar[str] = "run.json"

    plan: str  # a checksum of the inputs and options
    matrix: Optional[Path]
    phase: Literal["open", "ended", "cancelled"] = "open"
    unseen: bool = False  # its terminal was gone when it ended
    earlier: Optional[str] = None  # the run under earlier/ whose failures it repeats

    @classmethod
    def read(cls, folder: Path) -> RunState | None:
        return read_record(folder / cls.FILE, cls)

    @property
    def is_over(self) -> bool:
        return self.phase != "open"


_CONTENT = (RunState.FILE, results.FILENAME, REPORT, "build", "cells", "trees", "output.log")


class RunDir:
    """It is made when it is first used."""

    def __init__(self, chosen: Path | None, prefix: Prefix) -> None:
        self._chosen = chosen and chosen.absolute()
        self._prefix = prefix
        self._opened: Path | None = None
        if self._chosen and not is_writable(self._chosen):
            raise BadInput(f"{chosen}: cannot write there.\nChoose a folder with --run-dir.")
        if self._chosen and not (self._chosen / _MARK).exists():
            for name in _CONTENT:
                if (self._chosen / name).exists():
                    raise BadInput(
                        f"{self._chosen / name} is not from a run of fp8build.\n"
                        "Choose a new folder with --run-dir."
                    )

    def open(self) -> Path:
        """The folder, with whatever it holds."""
        if self._opened is None:
            runs = runs_folder(self._prefix)
            self._opened = self._chosen or _new_folder(runs)
            self._opened.mkdir(parents=True, exist_ok=True)
            if not (self._opened / _MARK).exists():
                (self._opened / _MARK).touch()
        return self._opened

    @functools.cached_property
    def path(self) -> Path:
        """Without an earlier run in it, unless it was opened to go on with that."""
        if self._opened is None:
            set_aside(self.open())
        return self.open()

    @property
    def chosen(self) -> Path | None:
        return self._chosen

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

    def cell(self, id: results.CellId) -> Path:
        return self.path / "cells" / str(id)

    def save(self, run: results.Results) -> None:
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
    """The fp8build that is conducting a run there."""
    return DirectoryLock(path / _LOCK).holder() if path.is_dir() else None


def live_holder_of(path: Path) -> str | None:
    """The same, but it takes the time to tell whether one on another host has died."""
    lock = DirectoryLock(path / _LOCK)
    if holder_of(path) and lock.acquire_unless_alive():
        lock.release()
    return holder_of(path)


def is_finished(path: Path) -> bool:
    """Whether nobody can want to come back to the run there."""
    state = RunState.read(path)
    return not holder_of(path) and (state is None or (state.is_over and not state.unseen))


def set_aside(path: Path) -> Path | None:
    """Moves an earlier run in `path` to a folder of its own, where it passes for no new one."""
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
