"""Writes a run into the history of each prefix that it tested."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.site_prefix import adopt_permissions
from fp8build.report import summary
from fp8build.results import FILENAME, CellResult, Results, load_results
from fp8build.store import tested
from fp8build.store.builds import BuildStore, Installation
from fp8build.store.tested import CellRecord, LastTest, RunRecord
from fp8build.util import progress
from fp8build.util.errors import BadInput
from fp8build.util.files import is_writable, write_atomically
from fp8build.util.records import fingerprint


@dataclass
class TestedCell:
    result: CellResult
    module: Module
    installations: Sequence[Installation]  # the package last; none if it was not built
    torch_files: Sequence[Path] = ()


def run_id(results: Results, folder: Path) -> str:
    started = datetime.datetime.fromisoformat(results.started or "")
    utc = started.astimezone(datetime.timezone.utc)
    return f"{utc:%Y%m%d-%H%M%S}-{fingerprint(folder)[:4]}"


def record_run(prefix: Prefix, results: Results, folder: Path, cells: Sequence[TestedCell]) -> None:
    if not (cells and results.started and is_writable(prefix.history)):  # any user may test
        return
    id, store = run_id(results, folder), BuildStore(prefix)
    run = RunRecord(id=id, date=results.started, folder=folder, verdict=results.verdict, cells=[])
    tests = []
    for cell in cells:
        result = cell.result
        build = store.build_of(cell.installations[-1]) if cell.installations else None
        record = CellRecord(
            module=cell.module,
            node=result.id.node or "-",
            verdict=result.verdict,
            tests=summary.tally(result),
            revision=(build and build.record.revision) or None,
            gpu=result.gpu.name if result.gpu and result.gpu_ran else None,
            driver=result.driver,
            held_back=result.held_back,
            ratios=result.bench.ratios if result.bench else {},
        )
        run.cells.append(record)
        # An interruption says nothing against a build, but a failure before it does.
        has_run = result.ended and not result.reused
        if cell.installations and (has_run or result.verdict == "failed"):
            test = LastTest(run=id, date=run.date, host=result.host, cell=record, installations=[])
            test.installations = list(cell.installations)
            test.torch_files = {path: tested.stamp(path) for path in map(str, cell.torch_files)}
            tests.append(test)
    tested.record(prefix, run, tests)


def import_runs(main: Prefix, prefix: Prefix) -> None:
    """Once, take into a prefix's history the runs in the main one from before it had any."""
    mark, paths = prefix.history / "imported", sorted((main.state / "runs").glob(f"*/{FILENAME}"))
    if mark.exists() or not paths or not is_writable(prefix.history):
        return
    adopt_permissions(prefix)
    known = {run.folder for run in tested.runs(prefix)}
    built = [(b.installation, b.record) for b in BuildStore(prefix).builds() if b.record.finished]
    roots = {str(own.root): [*record.against, own] for own, record in built if own}
    for path in (path for path in paths if path.parent not in known):
        try:
            results = load_results(path)
        except BadInput as error:
            progress.say(f"warning: the history lacks {str(error).splitlines()[0]}", "yellow")
            continue
        loaded = ((cell, roots.get(cell.module_root or "")) for cell in results.cells)
        cells = [
            TestedCell(cell, own[-1].module, own)
            for cell, own in loaded
            if own and own[-1].built <= path.stat().st_mtime  # else a later build has that folder
        ]
        record_run(prefix, results, path.parent, () if results.audit else cells)
    write_atomically(mark, "")
