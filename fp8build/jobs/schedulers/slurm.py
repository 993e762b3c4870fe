"""Runs Slurm's commands. It needs sbatch, squeue and scancel, and no database."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from fp8build.host.cuda import Capability
from fp8build.jobs.job import JobDir, Submission
from fp8build.jobs.schedulers import slurm_codes
from fp8build.jobs.schedulers.base import Allocation, GpuNodeType
from fp8build.jobs.schedulers.batch import BatchScheduler, QueuedJob, TryAgain
from fp8build.matrix.cells import Node
from fp8build.util.errors import Unavailable
from fp8build.util.process import DESCENDANT_MARK, capture, clean_environment, stderr_tail

# Any other variable could change a job, or hide one from squeue.
_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SBATCH_ACCOUNT", "SBATCH_QOS")
_SECONDS = 90
_AFTER_RESERVATIONS = "--begin=now+104weeks"  # even an unlimited one lasts only a year


class SlurmScheduler(BatchScheduler):
    key, variable_prefixes = "sbatch", ("SLURM", "SBATCH")

    def is_installed(self) -> bool:
        return all(map(shutil.which, ("sbatch", "squeue", "scancel")))

    def enqueue(
        self, job: JobDir, submission: Submission, node: Node, env: Mapping[str, str]
    ) -> None:
        if not self.is_installed():
            raise Unavailable("This host has no sbatch, squeue and scancel on PATH.")
        log = str(job.log).replace("%", "%%")
        own = [f"--job-name={submission.name}", f"--chdir={job.folder}", "--no-requeue"]
        own += [f"--output={log}", f"--error={log}", "--parsable", "--export=ALL"]
        sbatch = ["env", "-u", DESCENDANT_MARK, "sbatch"]  # or a job on this host dies with it
        result = _run(*sbatch, *node.options, *own, job.script, extra_env=env)
        if match := re.search(r"^(\d+)(?:;(\S+))?$", result.stdout, re.MULTILINE):
            submission.id, submission.cluster = match[1], match[2]
        elif _is_final_refusal(result):
            raise Unavailable(f"sbatch refused its job:\n{stderr_tail(result)}")
        else:
            raise TryAgain(stderr_tail(result))

    def why_never(self, node: Node) -> str | None:
        test = ["sbatch", "--test-only", *node.options, "--wrap=true"]
        if not _is_final_refusal(result := _run(*test)):
            return None
        if slurm_codes.lacks_nodes(result.stderr):
            later = _run(*test, _AFTER_RESERVATIONS)
            if not _is_final_refusal(later) or self._is_down_for_maintenance(node):
                return None
        return stderr_tail(result)

    def is_stuck(self, job: QueuedJob, node: Node) -> bool:
        if job.obstacle and "," in (_value_of(node, "--partition|-p") or ""):
            job = job._replace(obstacle="possible")  # the reason is that of only one partition
        return super().is_stuck(job, node)

    def _is_down_for_maintenance(self, node: Node) -> bool:
        """Return whether a node of the partition is down within a maintenance reservation."""
        where = {"partition": _value_of(node, "--partition|-p"), "clusters": self.cluster_of(node)}
        options = [f"--{name}={value}" for name, value in where.items() if value]
        states = _run("sinfo", "--noheader", "--states=maint", "--format=|%T", *options).stdout
        return any(state != "maint" for state in re.findall(r"\|(\S+)", states))

    def why_unusable(self, node: Node) -> str | None:
        if not self.is_installed():
            cause = f"nodes.{node.name} has sbatch options, but this host has no Slurm on PATH."
            return f"{cause}\nRun on a login node, or choose with --node."
        why, advice = self.why_never(node), "Check its sbatch options, and sinfo."
        return why and f"nodes.{node.name}: Slurm would not start its jobs:\n{why}\n{advice}"

    def queue(self, cluster: str | None) -> list[QueuedJob]:
        options = ["--noheader", "--all", "--states=all", *_user_options(cluster)]
        options += [] if cluster else ["--federation", "--sibling"]
        result = _run("squeue", *options, "--format=%A|%T|%j|%r")
        jobs = slurm_codes.queued_jobs(result.stdout)
        # Every command also prints errors about slurm.conf, which do not affect its answer.
        if result.returncode or (not jobs and slurm_codes.is_unanswered(result.stderr)):
            raise TryAgain(f"squeue: {stderr_tail(result, 1).removeprefix('squeue: ')}")
        return jobs

    def cancel_submitted(self, submission: Submission) -> bool:
        """Cancel the job by name, which also works if its id is not known."""
        result = _run("scancel", f"--name={submission.name}", *_user_options(submission.cluster))
        return result.returncode == 0

    def cluster_of(self, node: Node) -> str | None:
        return _value_of(node, "--clusters?|-M")

    def placement(self, node: Node) -> list[str]:
        return [option for option in node.options if not option.startswith("--time=")]

    def allocation(self) -> Allocation | None:
        id, cores = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_CPUS_ON_NODE", "")
        return Allocation(id, int(cores) if cores.isdigit() else None) if id else None

    def gpu_node_types(self) -> list[GpuNodeType]:
        """Return one for each model of GPU, in the partition that has the fewest others."""
        if not shutil.which("sinfo"):
            return []
        result = _run("sinfo", "--noheader", "--exact", "--format=%a|%R|%G|%f")
        if result.returncode:
            raise Unavailable(f"sinfo failed: {stderr_tail(result, 1)}")
        rows = [line.split("|") for line in result.stdout.splitlines() if line.startswith("up|")]
        offers = [(row[1], gpu) for row in rows if len(row) == 4 for gpu in _gpus(*row[1:])]
        found: dict[str, GpuNodeType] = {}
        for _, gpu in sorted(offers, key=lambda offer: sum(name == offer[0] for name, _ in offers)):
            found.setdefault(gpu.name, gpu)
        return list(found.values())


def _run(
    *command: str | Path, extra_env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    env = clean_environment(libraries=True)
    for name in ("CUDA_VISIBLE_DEVICES", "TMPDIR"):  # these are the login node's
        env.pop(name, None)
    env.update({name: os.environ[name] for name in _SETTINGS if name in os.environ})
    return capture(command, env={**env, **(extra_env or {})}, timeout=_SECONDS)


def _user_options(cluster: str | None) -> list[str]:
    return [f"--user={os.getuid()}", *([f"--clusters={cluster}"] if cluster else [])]


def _value_of(node: Node, names: str) -> str | None:
    """Return the last value of an sbatch option. `names` is a pattern for its spellings."""
    values = re.findall(rf"(?m)^(?:{names})(?:[=\n]|(?<=^-\w))(.+)", "\n".join(node.options))
    return values[-1] if values else None


def _is_final_refusal(result: subprocess.CompletedProcess[str]) -> bool:
    has_refused = result.returncode > 0 and result.returncode != 127  # not killed or timed out
    return has_refused and not slurm_codes.is_temporary_refusal(result.stderr)


def _gpus(partition: str, resources: str, features: str) -> Iterator[GpuNodeType]:
    for model in re.findall(r"(?:^|,)gpu(?::([^:,(]+))?:\d+", resources):
        if re.search(r"\d+g\.\d+gb", model):
            continue  # a slice of a GPU
        options = [f"--partition={partition}", f"--gres=gpu{':' * bool(model)}{model}:1"]
        # Where the resource has no type, a feature or the partition often names the model.
        feature = next(filter(Capability.of_gpu, features.split(",")), None)
        options += [f"--constraint={feature}"] if feature and not model else []
        options += ["--cpus-per-task=4", "--time=1:00:00"]
        labels = [label for label in (model, feature, partition) if label]
        capability = next(filter(None, map(Capability.of_gpu, labels)), None)
        name = re.sub(r"[^\w.-]|^[^a-z0-9]+", "", labels[0].lower(), flags=re.ASCII)[:40]
        yield GpuNodeType(name or "gpu", capability, {"sbatch": options})
