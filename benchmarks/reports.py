"""Measures each report of 20 cells with 20,000 tests each, as the command line makes it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fp8build.results import FILENAME
from fp8build.testing.cell import processor

CELLS, TESTS = 20, 20_000


def case(cell: int, number: int) -> dict[str, object]:
    """One in a hundred fails at length, and one in five skips."""
    outcome = "failed" if number % 100 == 0 else "skipped" if number % 5 == 0 else "passed"
    failure = f"E   assert {cell} == {number}\n" + "tests/test_it.py:12: in test_it\n" * 40
    return {
        "id": f"package/tests/test_{number // 200}.py::test_something[cuda-bfloat16-{number}]",
        "outcome": outcome,
        "seconds": number % 997 / 1000,
        "message": {"failed": failure, "skipped": "needs two GPUs"}.get(outcome),
        "backend": "cuda-hardware",
        "digests": {f"cast-{number}": f"{number:064x}"} if number % 100 == 1 else {},
    }


def write_run(path: Path) -> None:
    """Cell by cell, since a child starts with this process's peak memory."""
    with path.open("w") as file:
        file.write('{"format": 1, "verdict": "failed", "cells": [')
        for n in range(CELLS):
            cell = {"id": f"2.{n // 2}.0@node{n % 2}", "tests": [case(n, t) for t in range(TESTS)]}
            file.write("," * bool(n) + json.dumps(cell))
        file.write("]}")


def main() -> None:
    print(f"{processor()}\n\n| Report | Seconds | Peak memory, MB |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as run:
        write_run(Path(run, FILENAME))
        commands = {
            name: ["report", run, "--format", name] for name in ("md", "json", "junit", "html")
        }
        commands["comment"] = ["report", run, "--pr", "a/b#1", "--dry-run"]
        commands["compare"] = ["compare", run, run]
        for name, arguments in commands.items():
            start = time.perf_counter()
            command = [sys.executable, "-m", "fp8build", *arguments]
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
            if child.returncode != (name != "compare"):
                raise SystemExit(f"{name} ended with code {child.returncode}")
            seconds, megabytes = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6
            print(f"| {name} | {seconds:.1f} | {megabytes:.0f} |")


if __name__ == "__main__":
    main()
