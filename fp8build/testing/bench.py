"""Runs the package's benchmark command, and reads the ratios that it prints."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from fp8build.results import BenchResult, Ratio
from fp8build.util.files import tail
from fp8build.util.process import no_orphans, started

MAX_RATIOS, MAX_BYTES = 1000, 2**24


class _BenchOutput(BaseModel):
    ratios: dict[str, Ratio] = Field(min_length=1, max_length=MAX_RATIOS)


def run_bench(command: str, env: Mapping[str, str], folder: Path, timeout: float) -> BenchResult:
    """Run the benchmark, and keep its output in `folder` as bench.json and bench.log."""
    output, log, work = folder / "bench.json", folder / "bench.log", folder / "work"
    work.mkdir(exist_ok=True)
    bash = ["bash", "-c", command]
    with (
        output.open("wb") as out,
        log.open("wb") as err,
        no_orphans(),
        started(bash, env=env, output=out, errors=err.fileno(), cwd=work) as child,
    ):
        try:
            code = child.wait(timeout)
        except subprocess.TimeoutExpired:
            return BenchResult(error=f"it took longer than bench_timeout, {timeout:g} seconds")
    if code:
        end = tail(log).strip().splitlines()[-3:]
        return BenchResult(error="\n".join([f"it ended with code {code}", *end]))
    if output.stat().st_size > MAX_BYTES:
        return BenchResult(error="it printed more than the limit of 16 MiB")
    try:
        return BenchResult(ratios=_BenchOutput.model_validate_json(output.read_bytes()).ratios)
    except ValidationError as error:
        detail = error.errors()[0]
        where = "".join(f"{part}: " for part in detail["loc"])
        expected = 'it must print {"ratios": {NAME: NUMBER}}.'
        return BenchResult(error=f"{expected} {where}{detail['msg']}")
