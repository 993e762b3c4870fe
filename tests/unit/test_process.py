"""Child processes end with fp8build, however it ends."""

import subprocess
import sys

from fp8build.util import process
from lab import is_gone, wait_for

START = """
import os, subprocess, sys
from fp8build.util.process import started
with started(["sh", "-c", sys.argv[1]], env=os.environ, output=1) as child:
    child.wait()
"""


def test_after_sigkill_a_child_gets_sigterm_and_no_descendant_is_left(tmp_path):
    script = """trap 'touch asked; exit' TERM
        (trap '' TERM; setsid sleep 600 & echo $! >> pids); sleep 600 & echo $! $$ >> pids
        touch ready; wait"""
    with subprocess.Popen([sys.executable, "-c", START, script], cwd=tmp_path) as parent:
        wait_for((tmp_path / "ready").exists, parent)
        parent.kill()
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) == 3
    wait_for(lambda: all(map(is_gone, pids)))
    assert (tmp_path / "asked").exists()


def test_a_child_ends_if_its_watchdog_cannot_start(monkeypatch):
    leaders = []

    def no_fork(leader, family):
        leaders.append(leader)
        raise BlockingIOError

    monkeypatch.setattr(process, "_watchdog", no_fork)  # a mock of a full process table
    assert process.capture(["sleep", "600"]).returncode == 127
    assert is_gone(*leaders)
