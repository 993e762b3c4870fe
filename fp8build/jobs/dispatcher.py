"""Runs jobs: those under Slurm side by side, and those on this host one after the other."""

from __future__ import annotations

import contextlib
import subprocess
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fp8build.jobs.job import JobDir
from fp8build.jobs.schedulers import slurm
from fp8build.jobs.schedulers.batch import RemoteJob
from fp8build.matrix.cells import Node
from fp8build.util import progress
from fp8build.util.files import read_text
from fp8build.util.process import clean_environment, started

_TICK_SECONDS = 0.1
_LONGEST_PAUSE = 30  # between two calls of squeue, which everybody on a cluster shares


@dataclass
class _LocalJob:
    job: JobDir
    label: str
    env: Mapping[str, str]
    child: subprocess.Popen[bytes] | None = None
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class Dispatcher:
    def __init__(self) -> None:
        self._local: list[_LocalJob] = []
        self._remote: list[RemoteJob] = []
        self._changed = self._asked = time.monotonic()
        self._is_new = False
        self._complaint = ""

    def add(
        self, job: JobDir, label: str, node: Node, env: Mapping[str, str] | None = None
    ) -> None:
        """A job that Slurm already has is followed, not submitted again."""
        if node.sbatch is None:
            self._local.append(_LocalJob(job, label, env or {}))
        else:
            self._remote.append(RemoteJob(job, label, node, env or {}))
            self._is_new = True

    def submit(self) -> None:
        if self._remote:
            self._ask_slurm()

    def endings(self) -> Iterator[tuple[JobDir, str | None]]:
        """Each job as it ends, with the reason if it left no result. More may join meanwhile."""
        with progress.waiting() as update:
            while self._local or self._remote:
                if self._is_time_to_ask():
                    self._ask_slurm()
                for remote in [one for one in self._remote if one.has_ended]:
                    self._remote.remove(remote)
                    yield remote.job, None if remote.job.is_done else remote.ticket.failure
                if self._local and (ended := self._step(self._local[0])):
                    yield self._local.pop(0).job, ended[0]
                    continue
                states = [f"{one.label} {one.state}" for one in self._remote]
                update(", ".join([*(f"{one.label} running" for one in self._local[:1]), *states]))
                time.sleep(_TICK_SECONDS)

    def _is_time_to_ask(self) -> bool:
        now = time.monotonic()
        pause = min(_LONGEST_PAUSE, 1 + (now - self._changed) / 8)
        if (
            now - self._asked > 1
            and int(now * 10) % 10 == 0
            and any(r.job.is_done for r in self._remote)
        ):
            return True
        return bool(self._remote) and (self._is_new or now - self._asked > pause)

    def _ask_slurm(self) -> None:
        following = [one for one in self._remote if not one.has_ended]
        queues: dict[str | None, list[slurm.QueuedJob] | None] = {}
        for cluster in {one.ticket.cluster for one in following}:
            try:
                queues[cluster] = slurm.queue(cluster)
            except slurm.TryAgain as error:
                queues[cluster] = None
                if str(error) != self._complaint and slurm.is_installed():
                    progress.say(f"squeue will be tried again: {error}", "yellow")
                self._complaint = str(error)
        for one in following:
            before = one.state
            one.update(queues.get(one.ticket.cluster))
            if one.state != before:
                self._changed = time.monotonic()
        self._asked, self._is_new = time.monotonic(), False

    def _step(self, local: _LocalJob) -> tuple[str | None] | None:
        """None while it runs."""
        job = local.job
        if local.child is None and not job.is_done:
            progress.say(f"Testing {local.label}")
            env = {**clean_environment(libraries=True), **local.env}
            log = local.stack.enter_context(job.log.open("ab"))
            command = ["bash", str(job.script)]
            local.child = local.stack.enter_context(
                started(command, env=env, output=log, cwd=job.folder)
            )
        if local.child and local.child.poll() is None:
            return None
        local.stack.close()
        said = "\n".join(read_text(job.log).splitlines()[-5:])
        code = local.child and local.child.returncode
        return (None if job.is_done else f"Its job ended with code {code}.\n{said}".strip(),)

    def stop_local(self) -> None:
        for local in self._local:
            if local.child and local.child.poll() is None:
                local.child.terminate()  # it knows best what it has started
                with contextlib.suppress(subprocess.TimeoutExpired):
                    local.child.wait(15)
            local.stack.close()

    def cancel(self) -> None:
        for remote in self._remote:
            if not remote.has_ended:
                remote.cancel()
        self.stop_local()
