"""What fp8build asks of a scheduler."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from fp8build.host.cuda import Capability
from fp8build.jobs.job import JobDir, Submission
from fp8build.matrix.cells import Node


class JobEnd(NamedTuple):
    job: JobDir
    failure: str | None  # why it left no result


class Allocation(NamedTuple):
    job_id: str
    cores: int | None


class GpuNodeType(NamedTuple):
    name: str  # for its node in a matrix
    capability: Capability | None  # None if it is not known
    options: Mapping[str, list[str]]  # the keys for that node's table


class Scheduler(abc.ABC):
    """Runs the jobs of one run. The default methods suit a scheduler without a queue."""

    key: ClassVar[str | None]  # the key of a node's table that has this scheduler's options
    variable_prefixes: ClassVar[tuple[str, ...]] = ()  # of the variables that it sets in a job

    @abc.abstractmethod
    def submit(self, job: JobDir, label: str, node: Node, env: Mapping[str, str]) -> None:
        """Queue the job, or reattach to it if an earlier fp8build has."""

    @abc.abstractmethod
    def poll(self) -> JobEnd | None:
        """Return one job that has ended, and forget it. This is called several times a second."""

    @abc.abstractmethod
    def states(self) -> list[str]:
        """Return a label and a state for each job that has not been returned yet."""

    @abc.abstractmethod
    def cancel(self) -> None:
        """Cancel every job that has not ended."""

    @abc.abstractmethod
    def detach(self) -> None:
        """End the jobs that cannot outlive this process, and leave the others running."""

    def is_alive(self, submission: Submission, deadline: float) -> bool:
        """Return whether another run's job may be alive. Wait until `deadline` if it is ending."""
        return False

    @abc.abstractmethod
    def cancel_submitted(self, submission: Submission) -> bool:
        """Cancel a job by its name, and return whether the request was accepted."""

    def why_unusable(self, node: Node) -> str | None:
        """Return doctor's message, if the node's jobs would not start. Submit nothing."""
        return None

    def placement(self, node: Node) -> list[str]:
        """Return the options that choose the hardware. If they change, a rerun repeats all."""
        return list(node.options)

    def gpu_node_types(self) -> list[GpuNodeType]:
        """Return the nodes that `init` offers."""
        return []

    @abc.abstractmethod
    def allocation(self) -> Allocation | None:
        """Return the job that this process runs in, if it is one of this scheduler's."""
