"""The folder that keeps one run's results and logs."""

from __future__ import annotations

import functools
import tempfile
import time
from pathlib import Path

from fp8build import results
from fp8build.errors import BadInput
from fp8build.files import is_writable, write_atomically
from fp8build.prefix import Prefix, user_folder
from fp8build.report.markdown import to_markdown

REPORT = "report.md"
_MARK = ".fp8build"
_CONTENT = (results.FILENAME, REPORT, "build", "cells")


class RunDir:
    """It is made when it is first used."""

    def __init__(self, chosen: Path | None, prefix: Prefix) -> None:
        self._chosen = chosen and chosen.absolute()
        self._prefix = prefix
        if self._chosen and not is_writable(self._chosen):
            raise BadInput(f"{chosen}: cannot write there.\nChoose a folder with --run-dir.")
        if self._chosen and not (self._chosen / _MARK).exists():
            for name in _CONTENT:
                if (self._chosen / name).exists():
                    raise BadInput(
                        f"{self._chosen / name} is not from a run of fp8build.\n"
                        "Choose a new folder with --run-dir."
                    )

    @functools.cached_property
    def path(self) -> Path:
        path = self._chosen
        if path is None:
            runs = self._prefix.state / "runs"
            path = _new_folder(runs if is_writable(runs) else user_folder() / "runs")
        path.mkdir(parents=True, exist_ok=True)
        (path / _MARK).touch()
        set_aside(path)
        return path

    def build_logs(self) -> Path:
        return self.path / "build"

    def cell(self, id: str) -> Path:
        return self.path / "cells" / id

    def save(self, run: results.Results) -> None:
        run.save(self.path)
        write_atomically(self.path / REPORT, to_markdown(run))


def set_aside(path: Path) -> None:
    """Moves an earlier run in `path` to a folder of its own, where it passes for no new one."""
    earlier = [name for name in _CONTENT if (path / name).exists()]
    if earlier and (path / _MARK).exists():
        kept = _new_folder(path / "earlier")
        for name in earlier:
            (path / name).rename(kept / name)


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    path = parent / time.strftime("%Y%m%d-%H%M%S")
    try:
        path.mkdir()
    except FileExistsError:
        return Path(tempfile.mkdtemp(prefix=f"{path.name}-", dir=parent))
    return path
