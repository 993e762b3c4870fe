"""Hands a run's jobs to their nodes' schedulers, and waits for them."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping

from fp8build.jobs.job import JobDir, JobSecrets
from fp8build.jobs.schedulers import new_schedulers
from fp8build.jobs.schedulers.base import JobEnd
from fp8build.matrix.cells import Node
from fp8build.util import progress
from fp8build.util.process import uninterrupted


class Dispatcher:
    def __init__(self) -> None:
        self.schedulers = new_schedulers()

    def __enter__(self) -> Dispatcher:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Cancel the jobs after Ctrl-C. After any other error, queued jobs are left to run."""
        with uninterrupted():
            for scheduler in reversed(self.schedulers.values()):  # a local job is slow to end
                (scheduler.cancel if kind is KeyboardInterrupt else scheduler.detach)()

    def submit(
        self, job: JobDir, label: str, node: Node, env: Mapping[str, str], secrets: JobSecrets
    ) -> None:
        env = {**env, **secrets.environment(node.setup)}
        self.schedulers[node.scheduler].submit(job, label, node, env)

    def endings(self) -> Iterator[JobEnd]:
        """Yield each job as it ends. More may be submitted meanwhile."""
        schedulers = self.schedulers.values()
        with progress.waiting() as update:
            while states := [state for scheduler in schedulers for state in scheduler.states()]:
                polled = (scheduler.poll() for scheduler in schedulers)
                if ending := next(filter(None, polled), None):
                    yield ending
                else:
                    update(", ".join(states))
                    time.sleep(0.1)
