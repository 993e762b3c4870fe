"""Measures what supervision adds to a test: empty tests under plain pytest, and watched."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fp8build.results import CellId, CellResult, Results
from fp8build.testing.cell import processor
from fp8build.testing.supervisor import PytestRun, Supervisor
from fp8build.util.process import clean_environment

TESTS, FILES, REPEATS = 20_000, 100, 3


def seconds(*, supervised: bool) -> float:
    env = {**clean_environment(), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        exclusions = [(f"*test_other_{number}*", "a reason") for number in range(10)]
        job = PytestRun(sys.executable, ["-q"], env, folder, 300, folder, exclusions=exclusions)
        job.work.mkdir()
        for file in range(FILES):
            tests = (f"def test_{number}(): pass\n" for number in range(TESTS // FILES))
            (job.work / f"test_{file}.py").write_text("".join(tests))
        start = time.perf_counter()
        if supervised:
            (supervisor := Supervisor(job)).run()
            cell = CellResult(id=CellId("cell"), tests=supervisor.results)
            Results(format=1, cells=[cell]).save(folder)
            if cell.counts["passed"] != TESTS:
                raise SystemExit(f"Not all tests passed: {cell.counts}")
        else:
            command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
            subprocess.run(command, cwd=job.work, env=env, check=True, capture_output=True)
        return time.perf_counter() - start


def main() -> None:
    pairs = [(seconds(supervised=False), seconds(supervised=True)) for _ in range(REPEATS)]
    plain, watched = map(statistics.median, zip(*pairs))
    print(f"{processor()}, {TESTS} tests: plain {plain:.1f} s, supervised {watched:.1f} s")
    print(f"{watched / plain:.2f} times, or {(watched - plain) / TESTS * 1000:.2f} ms more a test")


if __name__ == "__main__":
    main()
