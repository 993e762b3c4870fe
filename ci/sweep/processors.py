"""The portable kernels for other processors, under qemu, against this host's fastest ones."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fp8build.host.requirements import CMake
from fp8build.host.tools import HostTools
from fp8build.matrix.cells import Matrix
from fp8build.util.errors import Failed, Unavailable
from fp8build.util.process import Command, capture, stderr_tail
from sweep.ledger import HERE, ROOT, Finding, Step

TRIPLETS = {"ppc64le": "powerpc64le-linux-gnu", "aarch64": "aarch64-linux-gnu"}
_DRIVER = HERE / "casts.cpp"


def steps(matrix: Matrix, tools: HostTools) -> Iterator[Step]:
    inputs = matrix.source.libraries["fp8kernels"].sha256 + _DRIVER.read_text()
    for name in TRIPLETS:
        yield Step("processors", name, inputs, functools.partial(_compare, tools, name))


def _compare(tools: HostTools, name: str) -> Finding:
    for program in (f"{TRIPLETS[name]}-g++", f"qemu-{name}"):
        if not shutil.which(program):
            raise Unavailable(f"There is no {program}.\nOn Debian 12, run: sudo ci/packages sweep")
    with tools.prefix.locked():
        cmake = tools.provide(CMake()).program
    here, there = _digests(cmake, None), _digests(cmake, name)
    if len(set(here)) < 2 or len(here) != len(there):
        raise Failed(f"{len(here)} casts ran here, and {len(there)} on {name}.")
    if differing := [line for line, other in zip(there, here) if line != other]:
        raise Failed(f"{len(differing)} of {len(here)} casts differ on {name}: {differing[0]}")
    return Finding(detail=f"{len(here)} casts give the same bytes")


@functools.cache
def _digests(cmake: Path, processor: str | None) -> list[str]:
    compiler = f"{TRIPLETS[processor]}-g++" if processor else "g++"
    options = [f"-DCMAKE_CXX_COMPILER={compiler}", "-DCMAKE_CUDA_COMPILER=NOTFOUND"]
    if processor:
        options += ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={processor}"]
    with tempfile.TemporaryDirectory() as build:
        kernels, program = ROOT / "extension" / "kernels", f"{build}/casts"
        _run([cmake, "-S", kernels, "-B", build, *options])
        _run([cmake, "--build", build, "-j", str(len(os.sched_getaffinity(0)))])
        link = [f"-L{build}", f"-Wl,-rpath,{build}", "-lfp8kernels", "-o", program]
        _run([compiler, "-std=c++17", "-O1", f"-I{kernels}/include", _DRIVER, *link])
        if processor is None:
            return _run([program]).splitlines()
        qemu = [f"qemu-{processor}", "-L", f"/usr/{TRIPLETS[processor]}"]
        return _run([*qemu, program, "portable"]).splitlines()


def _run(command: Command) -> str:
    result = capture(command, timeout=3600)
    if result.returncode:
        raise Failed(f"{command[0]} failed:\n{stderr_tail(result, 20)}")
    return result.stdout
