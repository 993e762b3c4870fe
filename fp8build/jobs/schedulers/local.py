"""Runs jobs on this host, one after the other."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Mapping

from fp8build.jobs.job import JobDir, Submission
from fp8build.jobs.schedulers.base import JobEnd, Scheduler
from fp8build.matrix.cells import Node
from fp8build.util import progress
from fp8build.util.process import clean_environment, started


class LocalScheduler(Scheduler):
    key = None

    def __init__(self) -> None:
        self._queue: list[tuple[JobDir, str, Mapping[str, str]]] = []
        self._child: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()

    def submit(self, job: JobDir, label: str, node: Node, env: Mapping[str, str]) -> None:
        self._queue.append((job, label, env))

    def poll(self) -> JobEnd | None:
        if not self._queue:
            return None
        job, label, env = self._queue[0]
        if self._child is None and not job.is_done:
            progress.say(f"Testing {label}")
            env = {**clean_environment(libraries=True), **env}
            log = self._cleanup.enter_context(job.log.open("ab"))
            process = started(["bash", job.script], env=env, output=log, cwd=job.folder)
            self._child = self._cleanup.enter_context(process)
        if self._child and self._child.poll() is None:
            return None
        self._cleanup.close()
        code, self._child = self._child and self._child.returncode, None
        del self._queue[0]
        failure = None if job.is_done else f"Its job ended with code {code}.{job.log_tail()}"
        return JobEnd(job, failure)

    def states(self) -> list[str]:
        labels = (label for _, label, _ in self._queue)
        return [f"{label} {'queued' if n else 'running'}" for n, label in enumerate(labels)]

    def cancel(self) -> None:
        if self._child and self._child.poll() is None:
            self._child.terminate()  # so that it cleans up its own children
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(15)
        self._cleanup.close()

    def detach(self) -> None:
        self.cancel()

    def cancel_submitted(self, submission: Submission) -> bool:
        return False  # no job outlives its fp8build

    def allocation(self) -> None:
        return None
