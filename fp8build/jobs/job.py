"""A job's folder, whose files tell any fp8build process how far the job has come."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Optional

from pydantic import BaseModel

from fp8build.host.arch import host_arch
from fp8build.matrix.cells import Node
from fp8build.matrix.environment import secrets_in_shell
from fp8build.util.files import tail, write_atomically
from fp8build.util.process import python_command
from fp8build.util.records import read_record, write_record
from fp8build.util.scrub import Scrubber

_SETUP, _SECRETS = "FP8BUILD_SETUP", "FP8BUILD_SECRETS"


class Submission(BaseModel):
    """A job in a scheduler. It is saved before submission, so that the job is found by name."""

    name: str
    since: float
    scheduler: str = "sbatch"  # format 1 knew no other, and left this out
    id: Optional[str] = None
    cluster: Optional[str] = None
    failure: Optional[str] = None  # why it ended without its result


class JobSecrets(BaseModel):
    """What a job gets through its environment, because no file may hold it."""

    variables: dict[str, str] = {}  # for the build or the tests
    masked: set[str] = set()  # in its logs

    def environment(self, setup: Sequence[str]) -> dict[str, str]:
        """Return the variables that carry these secrets, and the node's setup lines."""
        masked, lines = self.masked | secrets_in_shell(setup), []
        for line in setup:
            message = f"The setup line failed: {Scrubber(masked).text(line)}"
            report = f"printf '%s\\n' {shlex.quote(message)} >&2"
            lines.append(f"eval {shlex.quote(line)} || {{ {report}; exit 1; }}")
        packed = json.dumps({"variables": self.variables, "masked": sorted(masked)})
        return {_SETUP: "\n".join(lines), _SECRETS: packed}

    @classmethod
    def take(cls) -> JobSecrets:
        """Remove them from this job's environment, and return them."""
        return cls(**json.loads(os.environ.pop(_SECRETS, "{}")))


class JobDir:
    def __init__(self, folder: Path) -> None:
        self.folder, self.spec = folder, folder / "order.json"
        self.script, self.log = folder / "job.sh", folder / "job.log"
        self.started = folder / "started"  # holds the id of the one batch job that does the work
        self.progress, self.result = folder / "progress.json", folder / "result.json"
        self.submission_file = folder / "ticket.json"

    @property
    def is_done(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self.result.name in os.listdir(self.folder)  # NFS remembers a failed stat
        return False

    @property
    def submission(self) -> Submission | None:
        return read_record(self.submission_file, Submission)

    def log_tail(self) -> str:
        """Return the last lines, each after a line break."""
        return "".join(f"\n{line}" for line in tail(self.log).splitlines()[-5:])

    def create(self, spec: BaseModel, node: Node) -> None:
        wrong = f"This node is $(uname -m), not {node.arch}. Correct the key arch of {node.name}."
        lines = ["#!/bin/bash", f'[ "$(uname -m)" = {node.arch} ] || {{ echo "{wrong}"; exit 1; }}']
        lines += [f'eval "${{{_SETUP}:?}}"'] if node.setup else []
        lines.append(f"unset {_SETUP} GITHUB_TOKEN GH_TOKEN")  # a profile may have set the tokens
        # A job may wait through an upgrade of fp8build, so this command must stay as it is.
        # This Python runs on no other architecture, so there the node's setup provides fp8build.
        program = python_command("fp8build") if node.arch == host_arch() else ["fp8build"]
        lines.append(f"exec {shlex.join([*program, 'job', str(self.folder)])}")
        write_atomically(self.script, "\n".join(lines) + "\n")
        write_record(self.spec, spec)


def open_submissions(run_dir: Path) -> list[Submission]:
    """Return the run's submissions that a scheduler may still have."""
    jobs = [JobDir(file.parent) for file in run_dir.glob("*/*/ticket.json")]
    submissions = (job.submission for job in jobs if not job.is_done)
    return [submission for submission in submissions if submission and not submission.failure]
