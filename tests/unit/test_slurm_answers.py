"""Slurm's answers that the test cluster cannot give, from a mock with a clock of its own."""

import os
import subprocess
import time
from dataclasses import replace

import pytest

from fp8build.jobs.job import JobDir, open_submissions
from fp8build.jobs.schedulers import batch, slurm
from fp8build.matrix.cells import Node

HOUR = 3600
NODE = Node("gpu", scheduler="sbatch", queue_timeout=HOUR)
POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
DOWN = (1, "", "slurm_load_jobs error: Unable to contact slurm controller (connect failure)")


class MockSlurm:
    """Answers each command with a code, its output and its errors, and replaces `time`."""

    def __init__(self, folder):
        self.job, self.scheduler = JobDir(folder / "cells/one"), slurm.SlurmScheduler()
        self.job.folder.mkdir(parents=True)
        self.answers = {"sbatch": (0, "7\n", ""), "squeue": (0, "", ""), "scancel": (0, "", "")}
        self.calls, self.now, self._start = [], 0, time.time()

    def monotonic(self):
        return self.now

    def time(self):
        return self._start + self.now

    def capture(self, command, **_):
        self.calls.append(name := next(word for word in command if word in self.answers))
        return subprocess.CompletedProcess(command, *self.answers[name])

    def lists(self, *rows):
        lines = (f"7|{state}|job|{reason}\n" for state, reason in rows)
        self.answers["squeue"] = (0, "".join(lines), "")

    def refuses(self, *lines):
        self.answers["sbatch"] = (1, "", "".join(f"sbatch: error: {line}\n" for line in lines))

    def follow(self, seconds):
        """Submit the job once, and return its end if that comes within the seconds."""
        if not self.calls:
            self.scheduler.submit(self.job, "one", NODE, {})
        for _ in range(10):
            self.now += seconds / 10
            if end := self.scheduler.poll():
                return end
        return None


@pytest.fixture
def mock(tmp_path, monkeypatch):
    mock = MockSlurm(tmp_path)
    monkeypatch.setattr(batch, "time", mock)
    monkeypatch.setattr(slurm, "capture", mock.capture)
    monkeypatch.setattr(slurm.SlurmScheduler, "is_installed", lambda _: True)
    return mock


@pytest.mark.parametrize(
    ("first_line", "error"),
    [
        ("QOSMinGRES", POLICY),
        ("QOSMaxGRESPerUser", POLICY),
        ("QOSMinCpuNotSatisfied", POLICY),
        ("QOSMaxMemoryPerNode", POLICY),
        ("AssocGrpGRESMinutes", POLICY),
        ("AssocMaxWallDurationPerJobLimit", POLICY),
        ("MaxGRESPerAccount", POLICY),
        ("Connection to GPUs is temporarily for project x only", "Access/permission denied"),
    ],
)
def test_a_final_refusal_ends_the_job_at_once_and_doctor_names_it(mock, first_line, error):
    mock.refuses(first_line, f"Batch job submission failed: {error}")
    assert first_line in mock.follow(1).failure
    assert mock.calls == ["sbatch"]
    mock.answers["sbatch"] = (1, "", f"sbatch: error: {first_line}\nallocation failure: {error}\n")
    assert first_line in mock.scheduler.why_unusable(NODE)


@pytest.mark.parametrize(
    ("first_line", "error"),
    [
        ("QOSMaxSubmitJobPerUserLimit", POLICY),
        ("QOSGrpSubmitJobsLimit", POLICY),
        ("AssocMaxSubmitJobLimit", POLICY),
        ("MaxSubmitJobsPerAccount", POLICY),
        ("", "MaxJobCount limit reached"),
        ("", "Unable to create job record, try again"),
        ("", "Rate limit exceeded, please retry later"),
        ("", "Message receive failure"),
    ],
)
def test_a_temporary_refusal_is_retried_until_queue_timeout(mock, first_line, error):
    mock.refuses(first_line, f"Batch job submission failed: {error}")
    assert mock.follow(HOUR / 2) is None
    assert mock.calls.count("sbatch") > 5
    assert mock.scheduler.why_unusable(NODE) is None
    assert error in mock.follow(HOUR).failure


@pytest.mark.parametrize(
    ("reason", "is_final"),
    [
        ("QOSMinGRES", True),
        ("QOSMaxGRESPerNode", True),
        ("MaxMemPerLimit", True),
        ("DependencyNeverSatisfied", True),
        ("Job's QOS not permitted to use this partition (gpu allows gpu not normal)", True),
        ("QOSMaxGRESPerUser", False),
        ("AssocGrpGRES", False),
        ("InvalidAccount", False),  # sbatch --test-only finds nothing wrong with it
    ],
)
def test_a_job_waits_only_for_a_reason_that_can_pass(mock, reason, is_final):
    mock.lists(("PENDING", reason))
    end = mock.follow(600)
    assert (bool(end), "scancel" in mock.calls) == (is_final, is_final)
    assert reason in (end or mock.follow(HOUR)).failure


@pytest.mark.parametrize("options", [("-pshort,long",), ("--partition", "short,long")])
def test_one_partition_s_limit_does_not_end_a_job_that_has_another(mock, options):
    mock.lists(("PENDING", "PartitionTimeLimit"))
    mock.scheduler.submit(mock.job, "one", replace(NODE, options=options), {})
    assert mock.follow(600) is None


@pytest.mark.parametrize("rows", [[], [("RUNNING", "None")]], ids=["origin only", "sibling"])
def test_a_job_that_a_sibling_runs_is_followed_to_its_result(mock, rows):
    mock.lists(("REVOKED", "None"), *rows)
    assert mock.follow(HOUR / 2) is None
    mock.job.result.touch()
    assert mock.follow(600).failure is None
    assert "scancel" not in mock.calls


def test_a_sibling_s_state_counts(mock):
    mock.lists(("REVOKED", "None"), ("RUNNING", "None"))
    assert mock.follow(9 * HOUR) is None
    mock.lists(("REVOKED", "None"), ("TIMEOUT", "TimeLimit"))
    assert "reached its time limit" in mock.follow(600).failure


@pytest.mark.parametrize("state", ["SUSPENDED", "COMPLETING", "REVOKED", "REQUEUE_HOLD"])
def test_no_state_but_running_lasts_for_ever(mock, state):
    mock.lists((state, "None"))
    assert mock.follow(HOUR / 2) is None
    assert "queue_timeout" in mock.follow(HOUR).failure


@pytest.mark.parametrize("squeue", [DOWN, (0, *DOWN[1:]), (127, "", "timed out")])
def test_silence_ends_and_leaves_the_folder_to_the_job(mock, tmp_path, squeue):
    mock.answers.update(squeue=squeue, scancel=DOWN)
    assert mock.follow(HOUR / 2) is None
    failure = mock.follow(2 * HOUR).failure
    assert "The queue could not be read" in failure
    [submission] = open_submissions(tmp_path)
    assert f"Cancel the job named {submission.name} by hand" in failure


def test_a_job_that_writes_outlasts_the_silence(mock):
    mock.answers["squeue"] = DOWN
    for _ in range(4):
        assert mock.follow(HOUR / 2) is None
        mock.job.log.touch()
        os.utime(mock.job.log, (mock.time(),) * 2)
