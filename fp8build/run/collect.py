"""What a cell's folder says of it, whether or not its job has ended."""

from __future__ import annotations

from pathlib import Path

from fp8build.jobs.job import JobDir
from fp8build.results import CellResult, Results, load_results
from fp8build.testing.events import EventLog
from fp8build.util.records import read_record


def collect(folder: Path, known: CellResult) -> CellResult:
    job = JobDir(folder)
    if finished := read_record(job.result, CellResult):
        return finished
    result = read_record(job.progress, CellResult) or known.model_copy()
    events, submission = EventLog(folder), job.submission
    events.read()
    result.tests = events.tests
    result.job = result.job or (submission.id if submission else None)
    result.log = result.log or (str(job.log) if job.log.exists() else None)
    return result


def current_results(path: Path) -> Results:
    """A stored run, with whatever its jobs have finished since its fp8build was stopped."""
    results = load_results(path)
    if not results.ended:
        cells = (path.parent if path.is_file() else path) / "cells"
        results.cells = [
            cell
            if cell.ended or not (cells / str(cell.id)).is_dir()
            else collect(cells / str(cell.id), cell)
            for cell in results.cells
        ]
        results.judge()
    return results
