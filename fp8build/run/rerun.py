"""For --rerun-failed: reuses what passed in an earlier run, if it tested the same things."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from pathlib import Path

from fp8build.jobs.job import JobDir
from fp8build.results import FAILING, CellId, CellResult
from fp8build.run.rundir import current_results
from fp8build.testing.events import EventLog
from fp8build.testing.spec import CellSpec
from fp8build.util import progress
from fp8build.util.records import read_record, write_record


class PreviousRun:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        results = current_results(folder)
        self._cells = {cell.id: cell for cell in results.cells}
        self._differing = set(results.differing_digests())

    def not_passed(self, ids: Collection[CellId]) -> list[CellResult]:
        """Return the results of those of these cells that did not pass."""
        failed = (cell for cell in self._cells.values() if cell.verdict != "passed")
        return [cell for cell in failed if cell.id in ids]

    def carry_over(self, spec: CellSpec, job: JobDir) -> None:
        """Copy the results that are still valid into the job's folder."""
        id = spec.result.id
        old_job = JobDir(self._folder / "cells" / id.filename)
        cell, old_spec = self._cells.get(id), read_record(old_job.spec, CellSpec)
        if cell is None or old_spec is None:
            return
        if not spec.tests_the_same_as(old_spec) or cell.capability != spec.result.capability:
            changed = "its module, its node or its tests have changed"
            progress.say(f"{id}: {changed}, so all of them run.")
            return
        if (log := old_job.folder / "pytest.log").exists():
            shutil.copyfile(log, job.folder / log.name)
        unsettled = set(spec.result.failed_before)  # a later run than that one may have failed
        if cell.verdict == "passed" and not unsettled:
            update = {"log": str(job.folder / log.name), "build": spec.result.build, "reused": True}
            write_record(job.result, cell.model_copy(update={**update, "held_back": None}))
            return
        failing = [test.id for test in cell.tests if test.outcome in FAILING]
        known = [*cell.failed_before, *failing, *spec.result.failed_before]
        spec.result.failed_before = list(dict.fromkeys(known))
        # Results prove nothing if the GPU was missing, or if pytest itself failed.
        if cell.had_its_gpu and not any(name.startswith("(") for name in failing):
            valid = (test for test in cell.tests if test.id not in unsettled)
            passed = (test for test in valid if test.outcome in ("passed", "xfailed"))
            agreeing = (t for t in passed if self._differing.isdisjoint(cell.digests_of(t)))
            EventLog(job.folder).record(agreeing)
