"""Carries what passed in an earlier run into a new one, as long as it is about the same things."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from pathlib import Path

from fp8build.jobs.job import JobDir
from fp8build.results import FAILING, CellId, CellResult
from fp8build.run.collect import current_results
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
        """Those of these cells that had not passed."""
        return [
            cell for cell in self._cells.values() if cell.id in ids and cell.verdict != "passed"
        ]

    def carry_over(self, spec: CellSpec, job: JobDir) -> None:
        """Puts into the job's folder the results that need not be had again."""
        id = spec.result.id
        old_job = JobDir(self._folder / "cells" / str(id))
        cell, old_spec = self._cells.get(id), read_record(old_job.spec, CellSpec)
        if cell is None or old_spec is None:
            return
        if not spec.tests_the_same_as(old_spec) or cell.capability != spec.result.capability:
            progress.say(
                f"{id}: its module, its node or its tests have changed, so all of them run."
            )
            return
        if (log := old_job.folder / "pytest.log").exists():
            shutil.copyfile(log, job.folder / log.name)
        if cell.verdict == "passed":
            own = {
                "log": str(job.folder / log.name),
                "build": spec.result.build,
                "held_back": None,
            }
            write_record(job.result, cell.model_copy(update=own))
            return
        failing = [test.id for test in cell.tests if test.outcome in FAILING]
        spec.result.failed_before = list(dict.fromkeys([*cell.failed_before, *failing]))
        # Tests that ran without their GPU have shown nothing, nor have any if pytest itself failed.
        had_gpu = cell.capability is None or (cell.gpu and cell.gpu.capability == cell.capability)
        if had_gpu and not any(name.startswith("(") for name in failing):
            EventLog(job.folder).record(
                test
                for test in cell.tests
                if test.outcome in ("passed", "xfailed")
                and self._differing.isdisjoint(test.digests)
            )
