"""The lock that works across hosts."""

import os
import subprocess
import sys

import psutil
import pytest

from fp8build.util import lock
from support import write_files


def test_the_lock_needs_no_flock_and_lets_one_in(tmp_path):
    code = f"""if True:
        import fcntl, pathlib
        del fcntl.flock, fcntl.lockf
        from fp8build.util.lock import DirectoryLock
        count = pathlib.Path("{tmp_path}/count")
        for _ in range(200):
            lock = DirectoryLock(pathlib.Path("{tmp_path}/lock"))
            while not lock.try_acquire(): pass
            count.write_text(str(int(count.read_text()) + 1))
            lock.release()
        assert DirectoryLock(pathlib.Path("{tmp_path}/lock")).held("it").__enter__() is None
        """
    (tmp_path / "count").write_text("0")
    workers = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
    assert [worker.wait() for worker in workers] == [0] * 3
    assert (tmp_path / "count").read_text() == "600"


@pytest.mark.parametrize("beating", [True, False])
def test_a_holder_on_another_host_is_dead_only_without_a_heartbeat(tmp_path, monkeypatch, beating):
    holder = write_files(tmp_path, {"lock/node7+1,42,1,a": ""}) / "lock/node7+1,42,1,a"
    monkeypatch.setattr(lock, "DEAD_SECONDS", 0)
    mine = lock.DirectoryLock(tmp_path / "lock")
    assert mine.holder() == "process 42 on node7"
    if beating:
        os.utime(holder, (1, 1))  # its clock may be far off
    assert mine.try_acquire() != beating
    mine.release()


def test_a_holder_whose_process_is_hidden_is_alive(tmp_path, monkeypatch):
    """Mocks refuse what /proc refuses of another user's process when mounted with hidepid=1."""

    def refuse(*_):
        raise psutil.AccessDenied

    with lock.DirectoryLock(tmp_path / "lock").held("the test"):
        other = lock.DirectoryLock(tmp_path / "lock")
        monkeypatch.setattr(psutil.Process, "status", refuse)
        monkeypatch.setattr(os, "access", lambda *_: False)
        assert not other.try_acquire()
