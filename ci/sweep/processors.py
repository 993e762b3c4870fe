"""The CPU kernels for other processors, under qemu, against this host's fastest ones."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8build.host.requirements import CMake
from fp8build.host.tools import HostTools
from fp8build.matrix.cells import Matrix
from fp8build.util.errors import Failed, Unavailable
from fp8build.util.process import Command, capture, stderr_tail
from sweep.ledger import HERE, ROOT, Finding, Step

KERNELS = ROOT / "extension" / "kernels"
_DRIVER = HERE / "casts.cpp"


@dataclass(frozen=True)
class Processor:
    name: str
    triplet: str
    paths: tuple[str, ...]


AARCH64 = Processor("aarch64", "aarch64-linux-gnu", ("portable", "neon"))
PROCESSORS = (Processor("ppc64le", "powerpc64le-linux-gnu", ("portable",)), AARCH64)


def steps(matrix: Matrix, tools: HostTools) -> Iterator[Step]:
    inputs = matrix.packages[0].source.libraries["fp8kernels"].sha256 + _DRIVER.read_text()
    for processor in PROCESSORS:
        yield Step("processors", processor.name, inputs, functools.partial(_step, tools, processor))


def _step(tools: HostTools, processor: Processor) -> Finding:
    with tools.prefix.locked():
        cmake = tools.provide(CMake()).program
    with tempfile.TemporaryDirectory() as build:
        driver = build_driver(cmake, KERNELS, Path(build), processor)
        expected = host_results(cmake)
        for path in processor.paths:
            compare(driver, path, expected)
    return Finding(detail=f"{len(expected)} cases agree")


def build_driver(cmake: Path, kernels: Path, build: Path, processor: Processor | None) -> Command:
    """Build `kernels` and casts.cpp for `processor` or this host. Return the command to run."""
    compiler = f"{processor.triplet}-g++" if processor else "g++"
    options = [f"-DCMAKE_CXX_COMPILER={compiler}", "-DCMAKE_CUDA_COMPILER=NOTFOUND"]
    emulator = []
    if processor:
        options += ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={processor.name}"]
        emulator = [f"qemu-{processor.name}", "-L", f"/usr/{processor.triplet}"]
    for program in (compiler, *emulator[:1]):
        if not shutil.which(program):
            raise Unavailable(f"There is no {program}.\nOn Debian 12, run: sudo ci/packages sweep")
    _run([cmake, "-S", kernels, "-B", build, *options])
    _run([cmake, "--build", build, "-j", str(len(os.sched_getaffinity(0)))])
    link = [f"-L{build}", f"-Wl,-rpath,{build}", "-lfp8kernels", "-o", f"{build}/casts"]
    _run([compiler, "-std=c++17", "-O2", f"-I{kernels}/include", _DRIVER, *link])
    return [*emulator, build / "casts"]


@functools.cache
def host_results(cmake: Path) -> Sequence[str]:
    """Return the line that this host's fastest path prints for each case."""
    with tempfile.TemporaryDirectory() as build:
        return _run(build_driver(cmake, KERNELS, Path(build), None)).splitlines()


def compare(driver: Command, path: str, expected: Sequence[str]) -> None:
    """Raise Failed unless the driver takes `path`, and prints the expected lines."""
    found = _run([*driver, path]).splitlines()
    if len(set(expected)) < 2 or len(expected) != len(found):
        raise Failed(f"{len(expected)} cases ran here, and {len(found)} on the path {path}.")
    if differing := [line for line, other in zip(found, expected) if line != other]:
        count = f"{len(differing)} of {len(expected)}"
        raise Failed(f"{count} cases differ on the path {path}: {differing[0]}")


def _run(command: Command) -> str:
    result = capture(command, timeout=3600)
    if result.returncode:
        raise Failed(f"{command[0]} failed:\n{stderr_tail(result, 20)}")
    return result.stdout
