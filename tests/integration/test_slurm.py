"""The scheduler alone on a real Slurm, with jobs that are one line of shell."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from fp8build.jobs.job import JobDir
from fp8build.jobs.schedulers.slurm import SlurmScheduler
from fp8build.matrix.cells import Node
from lab import wait_for

pytestmark = pytest.mark.usefixtures("cluster")
A100 = Node("a100", scheduler="sbatch", options=("--gres=gpu:a100:1",), drain_timeout=0.1)


def scontrol(command):
    subprocess.run(["scontrol", *command.split()], check=True, capture_output=True)


def submitted(folder, script):
    job, scheduler = JobDir(folder), SlurmScheduler()
    job.script.write_text(f"#!/bin/sh\n{script}\n")
    scheduler.submit(job, "job", A100, {})
    return scheduler


def follow(scheduler, seconds, until=lambda: False):
    deadline = time.monotonic() + seconds
    while not (end := scheduler.poll()) and time.monotonic() < deadline and not until():
        time.sleep(0.1)
    return end


def test_squeue_s_answer_counts_beside_its_error_about_a_retired_setting(tmp_path, monkeypatch):
    settings = Path(os.environ["SLURM_CONF"]).read_text()
    (tmp_path / "slurm.conf").write_text(f"{settings}ControlMachine=localhost\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    assert "error: Ignoring" in subprocess.run(["squeue"], capture_output=True, text=True).stderr
    assert "ended as FAILED" in follow(submitted(tmp_path, "exit 1"), 30).failure


@pytest.mark.parametrize(
    ("reservation", "drained"),
    [("start=now", "h100"), ("start=now+1hour", None), ("start=now flags=maint", "a100")],
    ids=["beside a broken node", "before the job's time limit", "down for maintenance"],
)
def test_a_job_waits_for_a_reservation_to_end(tmp_path, reservation, drained):
    scontrol(
        f"create reservation reservation=r nodes=a100 duration=1440 users=nobody {reservation}"
    )
    if drained:
        scontrol(f"update nodename={drained} state=drain reason=test")
    try:
        if "maint" in reservation:  # Slurm marks the nodes a few seconds later
            wait_for(
                lambda: subprocess.check_output(["sinfo", "--noheader", "--states=maint", "-N"])
            )
        scheduler = submitted(tmp_path, "touch result.json")
        assert not follow(scheduler, 30, lambda: "ReqNodeNotAvail" in scheduler.states()[0])
        assert follow(scheduler, 2) is None
        assert scheduler.why_unusable(A100) is None
    finally:
        scontrol("delete reservation=r")
        if drained:
            scontrol(f"update nodename={drained} state=resume")
    assert follow(scheduler, 60).failure is None


def test_the_cluster_takes_no_command_without_its_private_key(tmp_path, monkeypatch):
    conf = Path(os.environ["SLURM_CONF"])
    assert (conf.parent / "munge").stat().st_mode & 0o077 == 0
    (tmp_path / "slurm.conf").write_text(f"{conf.read_text()}AuthType=auth/none\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    assert subprocess.run(["squeue"], capture_output=True, timeout=60).returncode == 1
