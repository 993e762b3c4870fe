"""The one module that talks to Slurm. It needs sbatch, squeue and scancel, and no database."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8build.util.errors import Unavailable
from fp8build.util.process import capture, clean_environment, stderr_tail

# Any other variable could change a job, or hide one from squeue.
_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SBATCH_ACCOUNT", "SBATCH_QOS")
_SECONDS = 90
# A limit on one job comes with the same words as one on their number, but never passes.
_LIMIT = re.compile(
    r"\A(?!.*Max\w*PerJob).*(MaxSubmit|GrpSubmit|submit limit|job queue full|temporarily)",
    re.IGNORECASE | re.DOTALL,
)
_TOO_LARGE = re.compile(r"Partition(TimeLimit|NodeLimit|Config)|Max\w*PerJob")
_UNREACHABLE = re.compile(
    r"timed out|Unable to contact|Zero Bytes|Communication|Connection|standby", re.IGNORECASE
)
_NO_NODE = re.compile(r"not available|DOWN|DRAIN|ReqNodeNotAvail|Partition(Down|Inactive)")
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "REVOKED", "TIMEOUT"),
}


class TryAgain(Exception):
    """Slurm has not answered, or has said "not now"."""


@dataclass(frozen=True)
class QueuedJob:
    """A job as squeue shows it."""

    id: str
    state: str
    name: str
    reason: str

    @property
    def is_live(self) -> bool:
        return self.state not in _ENDED  # a state that is unknown here counts as live

    @property
    def lacks_a_node(self) -> bool:
        return self.state == "PENDING" and bool(_NO_NODE.search(self.reason))

    @property
    def is_too_large(self) -> bool:
        return self.state == "PENDING" and bool(_TOO_LARGE.search(self.reason))


def is_installed() -> bool:
    return all(map(shutil.which, ("sbatch", "squeue", "scancel")))


def _run(
    *command: str | Path, more: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    env = clean_environment(libraries=True)
    for name in ("CUDA_VISIBLE_DEVICES", "TMPDIR"):  # these are the login node's
        env.pop(name, None)
    env.update({name: os.environ[name] for name in _SETTINGS if name in os.environ})
    return capture(command, env={**env, **(more or {})}, timeout=_SECONDS)


def submit(
    script: Path, log: Path, name: str, options: Sequence[str], env: Mapping[str, str]
) -> tuple[str, str | None]:
    """The job's id, and its cluster if that is another. Raises Unavailable if Slurm says no."""
    if not is_installed():
        raise Unavailable("This host has no sbatch, squeue and scancel on PATH.")
    output = str(log).replace("%", "%%")
    own = [
        f"--job-name={name}",
        f"--chdir={script.parent}",
        f"--output={output}",
        f"--error={output}",
    ]
    own += ["--parsable", "--export=ALL", "--no-requeue"]
    result = _run("sbatch", *options, *own, script, more=env)
    if match := re.search(r"^(\d+)(?:;(\S+))?$", result.stdout, re.MULTILINE):
        return match[1], match[2]
    said = stderr_tail(result)
    if result.returncode in (0, 127) or _LIMIT.search(result.stderr) or _UNREACHABLE.search(said):
        raise TryAgain(said)
    raise Unavailable(f"sbatch refused its job:\n{said}")


def why_never(options: Sequence[str]) -> str | None:
    """Why Slurm would not start such a job, however long it waited. Nothing is submitted."""
    result = _run("sbatch", "--test-only", *options, "--wrap=true")
    said = stderr_tail(result, 1)
    passing = _LIMIT.search(result.stderr) or _UNREACHABLE.search(said)
    return said if result.returncode not in (0, 127) and not passing else None


def queue(cluster: str | None = None) -> list[QueuedJob]:
    """This user's jobs, also those that ended in the last minutes. Raises TryAgain."""
    options = ["--noheader", "--all", "--states=all", f"--user={os.getuid()}", *_on(cluster)]
    result = _run("squeue", *options, "--format=%A|%T|%j|%r")
    if result.returncode or "error" in result.stderr:
        raise TryAgain(stderr_tail(result, 1))
    rows = (line.split("|", 3) for line in result.stdout.splitlines())
    return [QueuedJob(*row) for row in rows if len(row) == 4]


def partitions() -> list[tuple[str, str, str]]:
    """For each kind of node in each partition that is up: the partition, its GRES and features."""
    if not shutil.which("sinfo"):
        return []
    result = _run("sinfo", "--noheader", "--exact", "--format=%a|%R|%G|%f")
    if result.returncode:
        raise Unavailable(f"sinfo failed: {stderr_tail(result, 1)}")
    rows = (line.split("|") for line in result.stdout.splitlines())
    return [(row[1], row[2], row[3]) for row in rows if len(row) == 4 and row[0] == "up"]


def cancel(name: str, cluster: str | None = None) -> bool:
    """By name, which also reaches a job whose id is not known. Says if Slurm took it."""
    result = _run("scancel", f"--user={os.getuid()}", f"--name={name}", *_on(cluster))
    return result.returncode == 0


def cluster_in(options: Sequence[str]) -> str | None:
    match = re.search(r"(?:^|\n)(?:--clusters?[=\n]|-M\n?)(.+)", "\n".join(options))
    return match[1] if match else None


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []
