"""Installs programs from conda-forge, without root and without conda."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from fp8build.util import progress
from fp8build.util.errors import Unavailable
from fp8build.util.files import remove_tree
from fp8build.util.process import capture, stderr_tail

CHANNEL_VARIABLE = "FP8BUILD_CONDA_CHANNEL"
_COMPLETE = ".complete"


def channel() -> str:
    return os.environ.get(CHANNEL_VARIABLE) or "conda-forge"


def subdir() -> str:
    """conda's name for this kind of host."""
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
        raise Unavailable(
            f"This host has no {what}, and conda-forge gave none:\n{stderr_tail(result, 8)}\n"
            f"Put one on PATH, or name a mirror of conda-forge in {CHANNEL_VARIABLE}."
        )
    (target / _COMPLETE).touch()


async def _install(target: Path, cache: Path, specs: Sequence[str]) -> None:
    import rattler

    records = await rattler.solve(
        [channel()],
        specs,
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, target, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(_install(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
    except Exception as error:  # rattler's have no common base
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # without waiting for rattler's threads
