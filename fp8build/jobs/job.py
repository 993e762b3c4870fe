"""A job is a folder. What is in it says how far the job has come, to any fp8build that looks."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from pydantic import BaseModel

from fp8build.util.files import write_atomically
from fp8build.util.process import own_python
from fp8build.util.records import read_record, write_record


class Submission(BaseModel):
    """Written before sbatch is called, so that a job can be found whose id was never learnt."""

    name: str
    sbatch: list[str]
    since: float
    id: Optional[str] = None
    cluster: Optional[str] = None
    failure: Optional[str] = None  # why it ended without its result


@dataclass(frozen=True)
class JobDir:
    folder: Path

    @property
    def order(self) -> Path:
        return self.folder / "order.json"

    @property
    def script(self) -> Path:
        return self.folder / "job.sh"

    @property
    def log(self) -> Path:
        return self.folder / "job.log"

    @property
    def started(self) -> Path:
        """Holds the id of the one Slurm job that does the work."""
        return self.folder / "started"

    @property
    def progress(self) -> Path:
        """The result so far."""
        return self.folder / "progress.json"

    @property
    def result(self) -> Path:
        return self.folder / "result.json"

    @property
    def is_done(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self.result.name in os.listdir(self.folder)  # NFS remembers a failed stat
        return False

    @property
    def ticket(self) -> Submission | None:
        return read_record(self.folder / "ticket.json", Submission)

    def save(self, ticket: Submission) -> None:
        write_record(self.folder / "ticket.json", ticket)

    def create(self, order: BaseModel, setup: Sequence[str]) -> None:
        lines = ["#!/bin/bash"]
        for line in setup:
            complaint = shlex.quote(f"The setup line failed: {line}")
            lines.append(
                f"eval {shlex.quote(line)} || {{ printf '%s\\n' {complaint} >&2; exit 1; }}"
            )
        lines.append("unset GITHUB_TOKEN GH_TOKEN")  # a profile that the setup reads may set them
        lines.append(f"exec {shlex.join(own_python('fp8build.run.job', str(self.folder)))}")
        write_atomically(self.script, "\n".join(lines) + "\n")
        write_record(self.order, order)
