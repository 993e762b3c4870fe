"""Child processes that see a known environment and do not outlive fp8build."""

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
from typing import IO, Union

import psutil

Command = Sequence[Union[str, Path]]

# Builds and tests get only these from the caller, so that a result does not depend on the shell
# that asked for it, and no secret can reach a log.
_INHERITED = ("HOME", "USER", "LOGNAME", "TMPDIR", "TZ", "CUDA_VISIBLE_DEVICES")
_FAMILY = "FP8BUILD_PROCESS"
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def clean_environment(software: Path | None = None, *, libraries: bool = False) -> dict[str, str]:
    """The environment for builds and tests, without loaded modules from under `software`.

    Unless `libraries` is set, only the GPU driver stays on LD_LIBRARY_PATH. What needs more than
    that would pass its tests here, and then fail in a user's shell.
    """
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    for name in ("PATH", "LD_LIBRARY_PATH"):
        folders = [
            folder
            for folder in os.environ.get(name, "").split(os.pathsep)
            if os.path.isabs(folder)
            and not (software and Path(folder).is_relative_to(software))
            and not os.path.exists(os.path.join(folder, "libc10.so"))  # another torch
            and (name == "PATH" or libraries or os.path.exists(f"{folder}/libcuda.so.1"))
        ]
        if folders:
            env[name] = os.pathsep.join(folders)
    env.setdefault("PATH", os.defpath)
    # Without bytecode files, nothing is written into an environment that a module wraps.
    return {**env, "LC_ALL": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1"}


def ignore_signal(*_: object) -> None:
    """Use this in place of SIG_IGN, which child processes, and so the tests, would inherit."""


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
    family = uuid.uuid4().hex
    with (
        subprocess.Popen(
            command,
            env={**env, _FAMILY: family},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        ) as child,
        contextlib.ExitStack() as watching,
    ):
        try:
            watching.enter_context(_watchdog(child.pid, family))
            yield child
        finally:
            _kill_family(child.pid, family, alive=child.poll() is None)


def own_python(module: str, *arguments: str) -> list[str]:
    """A command that runs a module of this very fp8build, whatever its environment says."""
    path = [str(Path(__file__).parents[2]), *filter(os.path.isabs, sys.path[1:])]
    code = (
        f"import runpy, sys; sys.path[:] = {path!a}; runpy.run_module({module!a}, None, '__main__')"
    )
    return [sys.executable, "-I", "-c", code, *arguments]


@contextlib.contextmanager
def _watchdog(leader: int, family: str) -> Iterator[None]:
    """Keep a shell that cleans up when its input closes, as it does however this process ends."""
    script = 'read _; kill -TERM "$0"; exec "$@"'
    command = ["/bin/sh", "-c", script, str(leader), *own_python(__name__, str(leader), family)]
    quiet, env = subprocess.DEVNULL, clean_environment(libraries=True)
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _kill_family(group: int, family: str, *, alive: bool) -> None:
    doomed = []
    if alive:
        with contextlib.suppress(psutil.Error):
            doomed = psutil.Process(group).children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    # A descendant that left the process group and lost its parent still carries the mark.
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(_FAMILY) == family:
                doomed.append(process)
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()


@contextlib.contextmanager
def no_orphans() -> Iterator[None]:
    """On leaving, ends even a descendant that has shed its parent, group and environment."""
    own = psutil.Process()
    before = set(own.children())
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        while orphans := set(own.children()) - before:  # the children of each become ours in turn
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
    """Runs `command` to its end. One that cannot start or takes too long has a code of 127."""
    env = clean_environment() if env is None else env
    try:
        pipe = subprocess.PIPE
        with started(command, env=env, output=pipe, errors=pipe, cwd=cwd) as child:
            out, err = (data.decode(errors="replace") for data in child.communicate(None, timeout))
        return subprocess.CompletedProcess(command, child.returncode, out, err)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def stderr_tail(result: subprocess.CompletedProcess[str], lines: int = 3) -> str:
    """The end of what a failed command said, without the passwords of any address."""
    text = "\n".join((result.stderr.strip() or result.stdout.strip()).splitlines()[-lines:])
    return re.sub(r"://[^/\s]*@", "://", text) or f"it ended with code {result.returncode}"


if __name__ == "__main__":  # as the watchdog
    with contextlib.suppress(psutil.Error):
        psutil.Process(int(sys.argv[1])).wait(5)  # a job first ends what it has started itself
    _kill_family(int(sys.argv[1]), sys.argv[2], alive=False)
