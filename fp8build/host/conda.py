"""Installs programs from conda-forge, without root and without conda."""

from __future__ import annotations

import asyncio
import importlib
import json
import os
import sys
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from fp8build.host.arch import GLIBC_MINOR, host_arch
from fp8build.util import progress
from fp8build.util.errors import Unavailable
from fp8build.util.files import remove_tree
from fp8build.util.process import capture, stderr_tail

CHANNEL_VARIABLE = "FP8BUILD_CONDA_CHANNEL"
_COMPLETE = ".complete"


def channel() -> str:
    return os.environ.get(CHANNEL_VARIABLE) or "conda-forge"


def subdir(arch: str | None = None) -> str:
    """Return conda's name for Linux on that architecture, by default this host's."""
    arch = arch or host_arch()
    return "linux-64" if arch == "x86_64" else f"linux-{arch}"


def virtual_packages(more: Mapping[str, str]) -> list[Any]:
    """Describe to the solver the oldest host that fp8build's downloads must work on."""
    rattler: Any = importlib.import_module("rattler")  # its types differ between its releases
    facts = {"__unix": "0", "__linux": "4.18", "__glibc": f"2.{GLIBC_MINOR}", **more}
    build = getattr(rattler, "BuildString", str)
    return [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(v), build("0"))
        for name, v in facts.items()
    ]


def is_installed(target: Path) -> bool:
    return (target / _COMPLETE).exists()


def install(what: str, specs: Sequence[str], target: Path, arch: str | None = None) -> None:
    """Install for this host, or for a node of `arch`."""
    if is_installed(target):
        return
    remove_tree(target)
    cache = target.parent / ".cache"
    with progress.step(f"Installing {what}{f' for {arch}' * bool(arch)} from conda-forge"):
        # In a process of its own, because a download in rattler cannot be interrupted.
        command = [sys.executable, "-m", __name__, str(target), str(cache), subdir(arch), *specs]
        result = capture(command, env=os.environ, timeout=None)
    remove_tree(cache / "packages")
    if result.returncode:
        cause = f"This host has no {what}, and conda-forge gave none:\n{stderr_tail(result, 8)}"
        advice = f"Put one on PATH, or name a mirror of conda-forge in {CHANNEL_VARIABLE}."
        raise Unavailable(f"{cause}\n{advice}")
    (target / _COMPLETE).touch()


async def _install(target: Path, cache: Path, platform: str, specs: Sequence[str]) -> None:
    rattler: Any = importlib.import_module("rattler")
    host = rattler.VirtualPackage.detect() if platform == subdir() else virtual_packages({})
    options = {"gateway": rattler.Gateway(cache_dir=cache / "index"), "virtual_packages": host}
    records = await rattler.solve([channel()], specs, platforms=[platform, "noarch"], **options)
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
    run_and_exit(_install(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4:]))
