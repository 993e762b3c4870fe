"""Child processes that see a known environment and do not outlive fp8build."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import subprocess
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
_PR_SET_PDEATHSIG = 1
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


@contextlib.contextmanager
def started(
    command: Command,
    *,
    env: Mapping[str, str],
    output: IO[bytes] | int,
    errors: int = subprocess.STDOUT,
    cwd: Path | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Starts `command`. On leaving, it and all that it started are gone."""
    family = uuid.uuid4().hex
    child = subprocess.Popen(
        command,
        env={**env, _FAMILY: family},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=errors,
        start_new_session=True,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )
    with child:
        try:
            yield child
        finally:
            _end(child, family)


def _end(child: subprocess.Popen[bytes], family: str) -> None:
    doomed = []
    if child.poll() is None:
        with contextlib.suppress(psutil.Error):
            doomed = psutil.Process(child.pid).children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    # A descendant that left the process group and lost its parent still carries the mark.
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(_FAMILY) == family:
                doomed.append(process)
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()


def capture(
    command: Command, *, env: Mapping[str, str] | None = None, timeout: float | None = 120
) -> subprocess.CompletedProcess[str]:
    """Runs `command` to its end. One that cannot start or takes too long has a code of 127."""
    env = clean_environment() if env is None else env
    try:
        with started(command, env=env, output=subprocess.PIPE, errors=subprocess.PIPE) as child:
            out, err = (data.decode(errors="replace") for data in child.communicate(None, timeout))
        return subprocess.CompletedProcess(command, child.returncode, out, err)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def last_words(result: subprocess.CompletedProcess[str], lines: int = 3) -> str:
    """The end of what a failed command said, without the passwords of any address."""
    text = "\n".join((result.stderr.strip() or result.stdout.strip()).splitlines()[-lines:])
    return re.sub(r"://[^/\s]*@", "://", text) or f"it ended with code {result.returncode}"
