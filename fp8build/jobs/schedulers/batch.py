"""Follows one job through Slurm. It is never taken for ended while it may be alive."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping, Sequence

from fp8build.jobs.job import JobDir, Submission
from fp8build.jobs.schedulers import slurm
from fp8build.matrix.cells import Node
from fp8build.util import progress
from fp8build.util.errors import Unavailable
from fp8build.util.files import read_text

_LATE_FILE_SECONDS = 90  # a shared file system may show a finished job's result this late
_ENDINGS = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "NODE_FAIL": "lost its node",
    "OUT_OF_MEMORY": "ran out of memory",
}


class RemoteJob:
    def __init__(self, job: JobDir, label: str, node: Node, env: Mapping[str, str]) -> None:
        self.job, self.label, self._node, self._env = job, label, node, env
        options = list(node.sbatch or ())
        earlier = job.ticket
        self.ticket = earlier or Submission(
            name=f"fp8-{label.replace(' ', '-')}-{uuid.uuid4().hex[:8]}",
            sbatch=options,
            since=time.time(),
            cluster=slurm.cluster_in(options),
        )
        self.state = "queued" if self.ticket.id else "not submitted"
        self.has_ended = bool(self.ticket.failure) or job.is_done
        self._maybe_submitted = earlier is not None
        self._refusal = ""
        self._since: dict[str, float] = {}

    def update(self, queue: Sequence[slurm.QueuedJob] | None) -> None:
        """`queue` is None if squeue has not answered."""
        own = [
            entry
            for entry in queue or ()
            if entry.name == self.ticket.name or entry.id == self.ticket.id
        ]
        live = [entry for entry in own if entry.is_live]
        if self.job.is_done:
            self.has_ended = not live or self._lasted("done", True) > 5
        elif self.ticket.id is None:
            self._submit(queue, own)
        elif live:
            self._since.pop("gone", None)
            self._watch(live[0])
        elif queue is not None:
            self._mourn(own)

    def _lasted(self, what: str, holds: bool) -> float:
        if not holds:
            self._since.pop(what, None)
            return 0
        return time.monotonic() - self._since.setdefault(what, time.monotonic())

    @property
    def _is_overdue(self) -> bool:
        return time.time() - self.ticket.since > self._node.queue_timeout

    def _submit(
        self, queue: Sequence[slurm.QueuedJob] | None, own: Sequence[slurm.QueuedJob]
    ) -> None:
        ticket = self.ticket
        ticket.id = read_text(self.job.started) or (own[0].id if own else None)
        if ticket.id is None and self._refusal and self._is_overdue:
            self._give_up(f"Its job could not be submitted within queue_timeout:\n{self._refusal}")
        elif ticket.id is None and (queue is not None or not self._maybe_submitted):
            self.job.save(ticket)
            self._maybe_submitted = True
            try:
                ticket.id, ticket.cluster = slurm.submit(
                    self.job.script, self.job.log, ticket.name, ticket.sbatch, self._env
                )
            except slurm.TryAgain as refusal:
                if str(refusal) != self._refusal:
                    progress.say(f"{self.label}: sbatch will be tried again: {refusal}", "yellow")
                self._refusal = str(refusal)
            except Unavailable as error:
                self.fail(str(error))
        if ticket.id:
            self.job.save(ticket)
            self.state = "queued"
            progress.say(f"{self.label}: job {ticket.id}")

    def _watch(self, entry: slurm.QueuedJob) -> None:
        pending = entry.state == "PENDING"
        self.state = f"queued ({entry.reason})" if pending else entry.state.lower()
        # squeue gives the same reason for a node that is only busy, so sbatch is asked too.
        never = entry.is_too_large or (entry.lacks_a_node and slurm.why_never(self.ticket.sbatch))
        if self._lasted("no node", bool(never)) > self._node.drain_timeout:
            self._give_up(f"No node can take job {entry.id}: {entry.reason}.")
        elif pending and self._is_overdue:
            self._give_up(f"Job {entry.id} did not start within queue_timeout: {entry.reason}.")

    def _mourn(self, own: Sequence[slurm.QueuedJob]) -> None:
        id = read_text(self.job.started) or self.ticket.id
        state = next((entry.state for entry in own if entry.id == id), None)
        # A job that one answer leaves out may be in the next.
        patience = {None: 10, "COMPLETED": _LATE_FILE_SECONDS}.get(state, 0)
        if self._lasted("gone", True) >= patience and not self.job.is_done:
            how = _ENDINGS.get(state, f"ended as {state}") if state else "has left the queue"
            said = "".join(f"\n{line}" for line in read_text(self.job.log).splitlines()[-5:])
            if not self.job.log.exists() and state == "FAILED":
                said = "\nIt wrote no log. Can the node write to the run's folder?"
            self.fail(f"Job {id} {how} before it finished.{said}")

    def _give_up(self, why: str) -> None:
        if slurm.cancel(self.ticket.name, self.ticket.cluster) or self.ticket.id is None:
            self.fail(why)

    def fail(self, why: str) -> None:
        self.has_ended, self.ticket.failure = True, why
        self.job.save(self.ticket)

    def cancel(self) -> None:
        if self._maybe_submitted and slurm.is_installed():
            for _ in range(3):
                if slurm.cancel(self.ticket.name, self.ticket.cluster):
                    return
                time.sleep(1)
            progress.say(f"scancel failed. Run: scancel --name={self.ticket.name}", "red")
