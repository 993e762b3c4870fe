"""Child processes end with fp8build, however it ends."""

import subprocess
import sys

import pytest

from lab import is_gone, wait_for

START = """
import os, subprocess, sys, time
from fp8build.util.process import started
if sys.argv[2] == "early":  # it is killed before it can name the child to the watchdog
    os.write = lambda *_: time.sleep(600)
with started(["sh", "-c", sys.argv[1]], env=os.environ, output=1) as child:
    child.wait()
"""


@pytest.mark.parametrize("when", ["early", "late"])
def test_after_sigkill_a_child_gets_sigterm_and_no_descendant_is_left(tmp_path, when):
    script = """trap 'touch asked; exit' TERM
        (trap '' TERM; setsid sleep 600 & echo $! >> pids); sleep 600 & echo $! $$ >> pids
        touch ready; wait"""
    with subprocess.Popen([sys.executable, "-c", START, script, when], cwd=tmp_path) as parent:
        wait_for((tmp_path / "ready").exists, parent)
        parent.kill()
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) == 3
    wait_for(lambda: all(map(is_gone, pids)))
    assert (tmp_path / "asked").exists()
