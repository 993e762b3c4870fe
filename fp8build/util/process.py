"""Child processes that get a known environment and do not outlive fp8build."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Union, cast

import psutil

Command = Sequence[Union[str, Path]]

# Builds and tests get only these from the caller, so that a result does not depend on the shell
# that asked for it, and no secret can reach a log.
_INHERITED = ("HOME", "USER", "LOGNAME", "TMPDIR", "TZ", "CUDA_VISIBLE_DEVICES")
DESCENDANT_MARK = "FP8BUILD_PROCESS"  # inherited by all descendants of a command, to find them by
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def clean_environment(software: Path | None = None, *, libraries: bool = False) -> dict[str, str]:
    """Return the environment for builds and tests, without modules loaded from `software`.

    Unless `libraries` is set, only the GPU driver stays on LD_LIBRARY_PATH. A package that needs
    more would otherwise pass its tests here, and then fail in a user's shell.
    """
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    for name in ("PATH", "LD_LIBRARY_PATH"):
        folders = [
            folder
            for folder in os.environ.get(name, "").split(os.pathsep)
            if os.path.isabs(folder)
            and not (software and Path(folder).is_relative_to(software))
            and not os.path.exists(os.path.join(folder, "libc10.so"))  # another torch's libraries
            and (name == "PATH" or libraries or os.path.exists(f"{folder}/libcuda.so.1"))
        ]
        if folders:
            env[name] = os.pathsep.join(folders)
    env.setdefault("PATH", os.defpath)
    # Without bytecode files, nothing is written into an environment that a module wraps.
    return {**env, "LC_ALL": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1"}


def ignore_signal(*_: object) -> None:
    """Do nothing. It replaces SIG_IGN, which child processes, and so the tests, would inherit."""


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    before = {n: signal.signal(n, ignore_signal) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def started(
    command: Command,
    *,
    env: Mapping[str, str],
    output: IO[bytes] | int,
    errors: int = subprocess.STDOUT,
    cwd: Path | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command`. It and its descendants end with the block, or when this process dies."""
    marker = uuid.uuid4().hex
    with (
        _watchdog(marker) as tell_watchdog,
        subprocess.Popen(
            command,
            env={**env, DESCENDANT_MARK: marker},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        ) as child,
    ):
        try:
            os.write(tell_watchdog, b"%d\n" % child.pid)
            yield child
        finally:
            _kill_descendants(child.pid, marker, alive=child.poll() is None)


def python_command(module: str, *arguments: str) -> list[str]:
    """Return a command that runs a module of this fp8build, whatever the environment is."""
    path = [str(Path(__file__).parents[2]), *filter(os.path.isabs, sys.path[1:])]
    code = f"sys.path[:] = {path!a}; runpy.run_module({module!a}, None, '__main__')"
    return [sys.executable, "-I", "-c", f"import runpy, sys; {code}", *arguments]


@contextlib.contextmanager
def _watchdog(marker: str) -> Iterator[int]:
    """Yield a pipe for the command's pid. The command is killed if it closes, as on SIGKILL."""
    script = 'read leader; read _; exec "$@" $leader'
    command = ["/bin/sh", "-c", script, "sh", *python_command(__name__, marker)]
    quiet, env = subprocess.DEVNULL, clean_environment(libraries=True)
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as watchdog:
        try:
            yield cast(IO[bytes], watchdog.stdin).fileno()
        finally:
            watchdog.kill()


def _marked(marker: str) -> list[psutil.Process]:
    """Return the processes with the marker, the oldest first, even those that left their group."""
    found = psutil.process_iter(["environ", "create_time"], ad_value={})
    own = [process for process in found if process.info["environ"].get(DESCENDANT_MARK) == marker]
    return sorted(own, key=lambda process: (process.info["create_time"], process.pid))


def _kill_descendants(group: int, marker: str, *, alive: bool) -> None:
    descendants = []
    if alive:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(group).children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    for process in [*descendants, *_marked(marker)]:
        with contextlib.suppress(psutil.Error):
            process.kill()


@contextlib.contextmanager
def no_orphans() -> Iterator[None]:
    """After the block, kill even descendants that left their parent, group and environment."""
    own = psutil.Process()
    before = set(own.children())
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        while orphans := set(own.children()) - before:  # killing one orphans its children
            for orphan in orphans:
                with contextlib.suppress(psutil.Error):
                    orphan.kill()
            before.update(psutil.wait_procs(orphans, timeout=10)[1])  # stuck in a driver
        _prctl(_PR_SET_CHILD_SUBREAPER, 0)


def capture(
    command: Command,
    *,
    env: Mapping[str, str] | None = None,
    timeout: float | None = 120,
    cwd: Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run `command` and capture its output. The code is 127 if it cannot start or times out."""
    env = clean_environment() if env is None else env
    try:
        pipe = subprocess.PIPE
        with started(command, env=env, output=pipe, errors=pipe, cwd=cwd) as child:
            out, err = (data.decode(errors="replace") for data in child.communicate(None, timeout))
        return subprocess.CompletedProcess(command, child.returncode, out, err)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def stderr_tail(result: subprocess.CompletedProcess[str], lines: int = 3) -> str:
    """Return the last lines of a failed command's output, without passwords in URLs."""
    text = "\n".join((result.stderr.strip() or result.stdout.strip()).splitlines()[-lines:])
    return re.sub(r"://[^/\s]*@", "://", text) or f"it ended with code {result.returncode}"


if __name__ == "__main__":  # as the watchdog
    for _leader in [*map(int, sys.argv[2:]), *(each.pid for each in _marked(sys.argv[1]))][:1]:
        with contextlib.suppress(psutil.Error):
            psutil.Process(_leader).terminate()
            psutil.Process(_leader).wait(5)  # let a job end its own children first
        _kill_descendants(_leader, sys.argv[1], alive=False)
