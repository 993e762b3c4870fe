"""Installs programs from conda-forge, without root and without conda."""

from __future__ import annotations

import asyncio
import json
import os
import sys
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, NoReturn

from fp8build.util import progress
from fp8build.util.errors import Unavailable
from fp8build.util.files import remove_tree
from fp8build.util.process import capture, stderr_tail

CHANNEL_VARIABLE = "FP8BUILD_CONDA_CHANNEL"
_COMPLETE = ".complete"


def channel() -> str:
    return os.environ.get(CHANNEL_VARIABLE) or "conda-forge"


def subdir() -> str:
    """Return conda's name for this platform."""
    machine = os.uname().machine
    return "linux-64" if machine == "x86_64" else f"linux-{machine}"


def is_installed(target: Path) -> bool:
    return (target / _COMPLETE).exists()


def install(what: str, specs: Sequence[str], target: Path) -> None:
    if is_installed(target):
        return
    remove_tree(target)
    cache = target.parent / ".cache"
    with progress.step(f"Installing {what} from conda-forge"):
        # In a process of its own, because a download in rattler cannot be interrupted.
        command = [sys.executable, "-m", __name__, str(target), str(cache), *specs]
        result = capture(command, env=os.environ, timeout=None)
    remove_tree(cache / "packages")
    if result.returncode:
        cause = f"This host has no {what}, and conda-forge gave none:\n{stderr_tail(result, 8)}"
        advice = f"Put one on PATH, or name a mirror of conda-forge in {CHANNEL_VARIABLE}."
        raise Unavailable(f"{cause}\n{advice}")
    (target / _COMPLETE).touch()


async def _install(target: Path, cache: Path, specs: Sequence[str]) -> None:
    import rattler

    gateway, host = rattler.Gateway(cache_dir=cache / "index"), rattler.VirtualPackage.detect()
    records = await rattler.solve([channel()], specs, gateway=gateway, virtual_packages=host)
    await rattler.install(records, target, cache_dir=cache / "packages", show_progress=False)


def run_and_exit(task: Coroutine[Any, Any, object]) -> NoReturn:
    """Run a task of rattler's as this process's only work, and print its result as JSON."""
    try:
        print(json.dumps(asyncio.run(task)), flush=True)
    except Exception as error:  # rattler's errors have no common base class
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # without waiting for rattler's threads


if __name__ == "__main__":
    run_and_exit(_install(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
