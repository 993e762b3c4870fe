"""Follows jobs through a batch system's queue. Every wait ends, by one of the node's timeouts."""

from __future__ import annotations

import abc
import contextlib
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from fp8build.jobs.job import JobDir, Submission
from fp8build.jobs.schedulers.base import JobEnd, Scheduler
from fp8build.matrix.cells import Node
from fp8build.util import progress
from fp8build.util.errors import Unavailable
from fp8build.util.files import read_text
from fp8build.util.records import write_record

# stalled: begun, but not seen to run. ending: over, but still in the queue.
# failed: by its script. aborted: by the scheduler.
Phase = Literal["pending", "running", "stalled", "ending", "completed", "failed", "aborted"]
# What keeps a pending job from ever starting. A busy or reserved node may look like a broken one.
Obstacle = Literal["certain", "possible"]
_LONGEST_PAUSE = 30  # seconds between two polls of the queue, which the whole cluster shares
_LATE_FILE_SECONDS = 90  # a shared file system may show a finished job's result this late


class TryAgain(Exception):
    """The batch system has not answered, or has refused for the time being."""


class QueuedJob(NamedTuple):
    id: str
    name: str
    phase: Phase
    text: str  # why it waits, its state while it runs, or how it ended
    obstacle: Obstacle | None = None

    @property
    def is_live(self) -> bool:
        return self.phase in ("pending", "running", "stalled", "ending")


class BatchScheduler(Scheduler):
    """A scheduler with a queue. A subclass only runs its commands, and parses their output."""

    def __init__(self) -> None:
        self._jobs: list[_BatchJob] = []
        self._changed = self._asked = time.monotonic()
        self._complaint = ""

    @abc.abstractmethod
    def is_installed(self) -> bool:
        """Return whether this host has the scheduler's commands."""

    @abc.abstractmethod
    def enqueue(
        self, job: JobDir, submission: Submission, node: Node, env: Mapping[str, str]
    ) -> None:
        """Submit the script, logging to the job's log, and set `submission.id`.

        Raise Unavailable if the refusal is final, and TryAgain if not.
        """

    @abc.abstractmethod
    def queue(self, cluster: str | None) -> list[QueuedJob]:
        """Return this user's jobs, also those just ended. Raise TryAgain if there is no answer."""

    @abc.abstractmethod
    def why_never(self, node: Node) -> str | None:
        """Return why such a job would not start, however long it waited."""

    def is_stuck(self, job: QueuedJob, node: Node) -> bool:
        """Return whether a pending job would not start, however long it waited."""
        return job.obstacle == "certain" or bool(job.obstacle and self.why_never(node))

    def cluster_of(self, node: Node) -> str | None:
        """Return the other cluster that the node's options name, if any."""
        return None

    def submit(self, job: JobDir, label: str, node: Node, env: Mapping[str, str]) -> None:
        self._jobs.append(new := _BatchJob(self, job, label, node, env))
        self._changed, self._asked = time.monotonic(), 0
        if not new.has_ended:
            new.update(None)  # now, since a long build on this host may come before the next poll

    def poll(self) -> JobEnd | None:
        now = time.monotonic()
        pause = min(_LONGEST_PAUSE, 1 + (now - self._changed) / 8)
        has_result = int(now * 10) % 10 == 0 and any(job.folder.is_done for job in self._jobs)
        if now - self._asked > (1 if has_result else pause):
            self._update([job for job in self._jobs if not job.has_ended])
        for job in filter(lambda job: job.has_ended, self._jobs):
            self._jobs.remove(job)
            return JobEnd(job.folder, None if job.folder.is_done else job.submission.failure)
        return None

    def _update(self, jobs: Sequence[_BatchJob]) -> None:
        queues: dict[str | None, list[QueuedJob]] = {}
        for cluster in {job.submission.cluster for job in jobs}:
            try:
                queues[cluster] = self.queue(cluster)
            except TryAgain as error:
                if str(error) != self._complaint and self.is_installed():
                    progress.say(f"The queue will be read again: {error}", "yellow")
                self._complaint = str(error)
        before = self.states()
        for job in jobs:
            job.update(queues.get(job.submission.cluster))
        self._asked = time.monotonic()
        self._changed = self._changed if self.states() == before else self._asked

    def states(self) -> list[str]:
        return [f"{job.label} {job.state}" for job in self._jobs]

    def cancel(self) -> None:
        for job in self._jobs if self.is_installed() else ():
            if job.maybe_submitted and not job.has_ended:
                for _ in range(3):
                    if self.cancel_submitted(job.submission):
                        break
                    time.sleep(1)
                else:
                    progress.say(f"Cancel the job named {job.submission.name} by hand.", "red")

    def detach(self) -> None:
        """Leave all jobs running."""

    def is_alive(self, submission: Submission, deadline: float) -> bool:
        while self.is_installed():
            try:
                queue = self.queue(submission.cluster)
            except TryAgain:
                return True
            phases = {job.phase for job in queue if job.is_live and job.name == submission.name}
            if phases != {"ending"} or time.monotonic() > deadline:
                return bool(phases)
            time.sleep(1)
        return False


class _BatchJob:
    def __init__(
        self, batch: BatchScheduler, folder: JobDir, label: str, node: Node, env: Mapping[str, str]
    ) -> None:
        self.folder, self.label = folder, label
        self._scheduler, self._node, self._env = batch, node, env
        earlier = folder.submission
        self.submission = earlier or Submission(
            name=f"fp8-{label.replace(' ', '-')}-{uuid.uuid4().hex[:8]}",
            since=time.time(),
            scheduler=str(batch.key),
            cluster=batch.cluster_of(node),
        )
        self.state = "queued" if self.submission.id else "not submitted"
        self.has_ended = bool(self.submission.failure) or folder.is_done
        self.maybe_submitted = earlier is not None
        self._refusal = ""
        self._since: dict[str, float] = {}

    def update(self, queue: Sequence[QueuedJob] | None) -> None:
        """Advance the job's state. `queue` is None if it could not be read."""
        name, id = self.submission.name, self.submission.id
        own = [job for job in queue or () if job.name == name or job.id == id]
        live = [job for job in own if job.is_live]
        if queue is not None and all(job.phase in ("pending", "running") for job in live):
            self._since.pop("silent", None)
        if self.folder.is_done:
            self.has_ended = not live or self._duration("done") > 5
        elif queue is None and (id or (self.maybe_submitted and not self._refusal)):
            self._bound_silence("The queue could not be read")
        elif id is None:
            self._submit(own, may_repeat=queue is not None)
        elif live:
            self._since.pop("gone", None)
            self._watch(next((job for job in live if job.phase != "pending"), live[0]))
        elif queue is not None:
            self._handle_absence(own)

    def _duration(self, condition: str) -> float:
        """Return the seconds since the first call for this condition."""
        return time.monotonic() - self._since.setdefault(condition, time.monotonic())

    @property
    def _is_overdue(self) -> bool:
        return time.time() - self.submission.since > self._node.queue_timeout

    def _submit(self, own: Sequence[QueuedJob], *, may_repeat: bool) -> None:
        submission, key = self.submission, self._scheduler.key
        submission.id = read_text(self.folder.started) or (own[0].id if own else None)
        if submission.id is None and self._refusal and self._is_overdue:
            self._give_up(f"Its job could not be submitted within queue_timeout:\n{self._refusal}")
        elif submission.id is None and (may_repeat or not self.maybe_submitted):
            write_record(self.folder.submission_file, submission)
            self.maybe_submitted = True
            try:
                self._scheduler.enqueue(self.folder, submission, self._node, self._env)
            except TryAgain as refusal:
                if str(refusal) != self._refusal:
                    progress.say(f"{self.label}: {key} will be tried again: {refusal}", "yellow")
                self._refusal = str(refusal)
            except Unavailable as error:
                self._fail(str(error))
        if submission.id:
            write_record(self.folder.submission_file, submission)
            self.state = "queued"
            progress.say(f"{self.label}: job {submission.id}")

    def _watch(self, job: QueuedJob) -> None:
        pending = job.phase == "pending"
        self.state = f"queued ({job.text})" if pending else job.text
        stuck = self._scheduler.is_stuck(job, self._node)
        if not stuck:
            self._since.pop("stuck", None)
        if stuck and self._duration("stuck") > self._node.drain_timeout:
            self._give_up(f"No node can take job {job.id}: {job.text}.")
        elif pending and self._is_overdue:
            self._give_up(f"Job {job.id} did not start within queue_timeout: {job.text}.")
        elif job.phase in ("stalled", "ending"):
            self._bound_silence(f"Job {job.id} was {job.text}")

    def _bound_silence(self, what: str) -> None:
        """Give up once neither the queue nor the job's files have shown life for queue_timeout."""
        limit = self._node.queue_timeout
        if self._duration("silent") > limit and self._seconds_unchanged() > limit:
            self._give_up(f"{what} for longer than queue_timeout, and the job wrote nothing.")

    def _seconds_unchanged(self) -> float:
        changed = self.submission.since
        for path in self.folder.folder.glob("*"):
            with contextlib.suppress(OSError):
                changed = max(changed, path.stat().st_mtime)
        return time.time() - changed

    def _handle_absence(self, own: Sequence[QueuedJob]) -> None:
        id = read_text(self.folder.started) or self.submission.id
        job = next((job for job in own if job.id == id), None)
        # A job that one listing of the queue leaves out may be in the next.
        grace = 10 if job is None else _LATE_FILE_SECONDS if job.phase == "completed" else 0
        if self._duration("gone") >= grace and not self.folder.is_done:
            how, log = job.text if job else "has left the queue", self.folder.log_tail()
            if job and job.phase == "failed" and not self.folder.log.exists():
                log = "\nIt wrote no log. Can the node write to the run's folder?"
            self._fail(f"Job {id} {how} before it finished.{log}")

    def _give_up(self, why: str) -> None:
        was_refused = self.submission.id is None and self._refusal
        if self._scheduler.cancel_submitted(self.submission) or was_refused:
            self._fail(why)
        elif self._duration("cancelling") > min(self._node.drain_timeout, self._node.queue_timeout):
            # The failure is not saved, so no other run takes a folder that the job may write to.
            by_hand = f"Cancel the job named {self.submission.name} by hand."
            self.has_ended, self.submission.failure = True, f"{why}\n{by_hand}"

    def _fail(self, why: str) -> None:
        self.has_ended, self.submission.failure = True, why
        write_record(self.folder.submission_file, self.submission)
