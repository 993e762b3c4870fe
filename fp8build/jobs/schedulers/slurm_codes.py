"""The meaning of Slurm's error messages, job states and reasons.

They are those of its slurm_errno.c and job_state_reason.c, and of the manual of squeue.
"""

from __future__ import annotations

import re

from fp8build.jobs.schedulers.batch import Obstacle, Phase, QueuedJob

_NO_ANSWER = re.compile(
    r"Unable to contact slurm controller|Communication (connection|shutdown) failure"
    r"|Message (send|receive) failure|Unexpected message received|Insane message length"
    r"|Socket timed out|Zero Bytes were|Connection (refused|reset|timed out|rejected|forced)"
    r"|in standby mode|is shutting down|Rate limit exceeded|There is a problem talking to the data"
)
_BUSY = re.compile(
    r"MaxJobCount limit|job queue full|try again|temporarily (unavailable|unable|disabled)"
    r"|Requested nodes are busy"
)
_SBATCH_ERROR = re.compile(r"(?:Batch job submission failed|allocation failure): (.*)")
# sbatch names the limit on a line of its own, above a message that is the same for every limit.
_LIMIT_NAME = re.compile(r"^(?:\w+: )*((?:QOS|Assoc|Max)[A-Za-z]+)$", re.MULTILINE)
_ANY_LIMIT = "Job violates accounting/QOS policy"

_NEVER = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|\w*Max\w+Per(Job|Node)(Limit)?|QOSMin\w+|MaxMemPerLimit"
    r"|(QOS|Account)NotAllowed|Job's (QOS|account) not permitted.*|DependencyNeverSatisfied"
    r"|Reservation(Deleted|Invalid)|Reservation \S+ was deleted|JobHoldMaxRequeue"
)
_IN_DOUBT = re.compile(
    r"(ReqNodeNotAvail|Nodes required for job are DOWN).*|Partition(Down|Inactive)"
    r"|NodeDown|FrontEndDown|BadConstraints|Invalid(Account|QOS)"
)

# Any state that is in neither table counts as running.
_PHASES: dict[str, Phase] = {
    **dict.fromkeys(("PENDING", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"), "pending"),
    **dict.fromkeys(("CONFIGURING", "SUSPENDED", "STOPPED"), "stalled"),
    "REVOKED": "stalled",  # a sibling in the federation has the job
    "COMPLETING": "ending",
    "STAGE_OUT": "ending",
    "COMPLETED": "completed",
    "FAILED": "failed",
}
_ABORTED = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "NODE_FAIL": "lost its node",
    "OUT_OF_MEMORY": "ran out of memory",
    **{state: f"ended as {state}" for state in ("BOOT_FAIL", "DEADLINE", "PREEMPTED")},
}


def is_unanswered(stderr: str) -> bool:
    """Return whether a command says that it has not reached the controller."""
    return bool(_NO_ANSWER.search(stderr))


def is_temporary_refusal(stderr: str) -> bool:
    """Return whether sbatch may accept the same job later.

    Of the limits that it checks, only those on the number of submitted jobs depend on the queue.
    """
    errors = _SBATCH_ERROR.findall(stderr) or stderr.strip().splitlines() or [""]
    error, limits = errors[-1], _LIMIT_NAME.findall(stderr)
    if is_unanswered(error) or _BUSY.search(error):
        return True
    return all("SubmitJob" in limit for limit in limits) if limits else _ANY_LIMIT in error


def lacks_nodes(stderr: str) -> bool:
    """Return whether sbatch has found no node. It says the same of a reserved and a broken one."""
    return bool(re.search(r"node configuration is not available|node not available", stderr))


def queued_jobs(output: str) -> list[QueuedJob]:
    """Parse squeue's "%A|%T|%j|%r". A revoked job is left out where its sibling is listed."""
    rows = [row for line in output.splitlines() if len(row := line.split("|", 3)) == 4]
    followed = {id for id, state, _, _ in rows if state != "REVOKED"}
    return [_queued_job(*row) for row in rows if row[1] != "REVOKED" or row[0] not in followed]


def _queued_job(id: str, state: str, name: str, reason: str) -> QueuedJob:
    if state in _ABORTED:
        return QueuedJob(id, name, "aborted", _ABORTED[state])
    job = QueuedJob(id, name, _PHASES.get(state, "running"), state.lower())
    if job.phase == "pending":
        return job._replace(text=reason, obstacle=_obstacle(reason))
    return job if job.is_live else job._replace(text=f"ended as {state}")


def _obstacle(reason: str) -> Obstacle | None:
    words = reason.replace("_", " ")
    if _NEVER.fullmatch(words):
        return "certain"
    return "possible" if _IN_DOUBT.fullmatch(words) else None
