"""What the sweep has found so far. A finding holds for as long as its inputs stay the same."""

from __future__ import annotations

import datetime
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Optional

from pydantic import BaseModel

from fp8build.results import CellResult
from fp8build.util import progress
from fp8build.util.errors import Error
from fp8build.util.records import read_record, write_record

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent


class Finding(BaseModel):
    inputs: str = ""
    date: str = ""
    error: Optional[str] = None
    detail: str = ""
    cell: Optional[CellResult] = None


@dataclass(frozen=True)
class Step:
    part: Literal["releases", "processors"]
    name: str
    inputs: str
    run: Callable[[], Finding]


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, step: Step) -> Path:
        return self._folder / step.part / f"{step.name}.json"

    def current(self, step: Step) -> Finding | None:
        finding = read_record(self._path(step), Finding)
        return finding if finding and finding.inputs == _checksum(step) else None

    def take(self, step: Step) -> Finding:
        """Runs the step, unless it has passed on these inputs."""
        finding = self.current(step)
        if finding is None or finding.error:
            progress.say(f"sweep: {step.name}", "bold")
            try:
                finding = step.run()
            except Error as error:
                progress.say(str(error), "red")
                finding = Finding(error=str(error))
            finding.inputs, finding.date = _checksum(step), str(datetime.date.today())
            write_record(self._path(step), finding)
        return finding


def _checksum(step: Step) -> str:
    return hashlib.sha256(step.inputs.encode()).hexdigest()
