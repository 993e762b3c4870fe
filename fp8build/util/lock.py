"""A lock that works across hosts, also where NFS or Lustre is mounted without working flock.

Locking libraries need flock, or cannot recover from a holder that died on another host. This lock
is a folder with one file, which names the holder. Renaming a folder onto another succeeds only if
that one is absent or empty, on every shared file system. Each holder's file has a unique name, so
two processes that both find a holder dead cannot remove each other's file.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from fp8build.util import progress
from fp8build.util.files import read_text

HEARTBEAT_SECONDS = 5.0
DEAD_SECONDS = 120.0  # without a heartbeat; longer than NFS caches a file's times


def _host() -> str:
    """Return an id that is the same for all processes that can see each other."""
    boot = read_text(Path("/proc/sys/kernel/random/boot_id")) + os.readlink("/proc/self/ns/pid")
    return f"{socket.gethostname()}+{zlib.crc32(boot.encode()):08x}"


def _start_time(pid: int) -> str | None:
    """Return the clock tick since boot at which a process began, or None if it has ended."""
    with contextlib.suppress(psutil.Error):
        boot, process = psutil.boot_time(), psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return str(round((process.create_time() - boot) * os.sysconf("SC_CLK_TCK")))
    return None


class DirectoryLock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._own = path / f"{_host()},{os.getpid()},{_start_time(os.getpid())},{uuid.uuid4().hex}"
        self._released = threading.Event()
        self._seen: dict[Path, tuple[float, float]] = {}  # last heartbeat, and when it was seen

    def holder(self) -> str | None:
        """Describe the process that holds the lock, unless it is known to be dead."""
        with contextlib.suppress(FileNotFoundError):
            for file in self.path.iterdir():
                if not self._is_dead(file):
                    host, pid, *_ = [*file.name.split(","), "?"]
                    return f"process {pid} on {host.partition('+')[0]}"
        return None

    def try_acquire(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            for file in self.path.iterdir():
                if not self._is_dead(file):
                    return False
                file.unlink()
        prepared = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex}")
        prepared.mkdir()
        try:
            prepared.chmod(self.path.parent.stat().st_mode)  # so that the group can break it
            (prepared / self._own.name).touch()
            with contextlib.suppress(OSError):  # over NFS, a rename that worked may report failure
                prepared.rename(self.path)
        finally:
            (prepared / self._own.name).unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                prepared.rmdir()
        if not self._own.exists():
            return False
        self._released = threading.Event()
        threading.Thread(target=self._beat, args=[self._released], daemon=True).start()
        return True

    def acquire_unless_alive(self) -> bool:
        """Try to acquire the lock, waiting only to tell whether a holder on another host lives."""
        while not self.try_acquire():
            first = {file: beat for file, (beat, _) in self._seen.items()}
            time.sleep(1)
            self.holder()
            if not first or any(self._seen[file][0] != beat for file, beat in first.items()):
                return False
        return True

    def release(self) -> None:
        self._released.set()
        with contextlib.suppress(OSError):
            self._own.unlink()
            self.path.rmdir()

    @contextlib.contextmanager
    def held(self, what: str) -> Iterator[None]:
        if not self.try_acquire():
            with progress.step(f"Waiting for another fp8build in {what} ({self.holder()})"):
                while not self.try_acquire():
                    time.sleep(0.3)
        try:
            yield
        finally:
            self.release()

    def _beat(self, released: threading.Event) -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._own)

    def _is_dead(self, file: Path) -> bool:
        host, pid, start, *_ = [*file.name.split(","), "", ""]
        if host == _host() and pid.isdigit():
            # /proc may hide other users' processes.
            hidden = psutil.pid_exists(int(pid)) and not os.access(f"/proc/{pid}/stat", os.R_OK)
            return _start_time(int(pid)) != start and not hidden
        # Only this host's clock is used, since the clocks of two hosts may differ.
        beat, now = file.stat().st_mtime, time.monotonic()
        if self._seen.get(file, (None,))[0] != beat:
            self._seen[file] = beat, now
        return now - self._seen[file][1] > DEAD_SECONDS
