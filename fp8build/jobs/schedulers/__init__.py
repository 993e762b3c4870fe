"""One module for each scheduler."""

from __future__ import annotations

from fp8build.jobs.schedulers.base import Scheduler
from fp8build.jobs.schedulers.local import LocalScheduler
from fp8build.jobs.schedulers.slurm import SlurmScheduler


def new_schedulers() -> dict[str | None, Scheduler]:
    """Return one of each, by the key that selects it in a node's table."""
    return {scheduler.key: scheduler for scheduler in (LocalScheduler(), SlurmScheduler())}
