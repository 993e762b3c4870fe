"""The stages in order."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Sequence

from fp8build import doctor, progress
from fp8build.build.builder import Builder, verify
from fp8build.errors import Error
from fp8build.matrix import Cell, Entry
from fp8build.results import BuildResult, CellResult, Results
from fp8build.rundir import RunDir
from fp8build.testing.cell import run_cell
from fp8build.testing.paths import gather_tests
from fp8build.workspace import Workspace, entries_of


def build(
    workspace: Workspace, cells: Sequence[Cell], run_dir: RunDir, eb_arguments: Sequence[str] = ()
) -> list[tuple[Entry, BuildResult]]:
    builder = Builder(workspace, run_dir.build_logs, eb_arguments)
    with workspace.prefix.locked():
        builds = [(entry, builder.build(entry)) for entry in entries_of(cells)]
        builder.warn_of_dependents()
    return builds


def test(workspace: Workspace, cells: Sequence[Cell], run_dir: RunDir) -> Results:
    """Tests the modules as they are. One that is missing or out of date is not tested."""
    gather_tests(workspace.matrix)
    return _test_each(workspace, cells, run_dir, list)


def run(
    workspace: Workspace, cells: Sequence[Cell], run_dir: RunDir, eb_arguments: Sequence[str] = ()
) -> Results:
    """doctor, fetch and build, then test each cell whose build went well."""
    findings = doctor.examine(workspace, cells)
    for finding in findings:
        if finding.level == "warning":
            progress.say(f"warning: {finding.text}", "yellow")
    # What is only unavailable stops the cells that need it, later, and no others.
    if errors := [finding for finding in findings if finding.exit_code in (1, 2)]:
        error = Error("\n".join(finding.text for finding in errors))
        error.exit_code = doctor.exit_code(errors)
        raise error
    return _test_each(
        workspace, cells, run_dir, lambda: build(workspace, cells, run_dir, eb_arguments)
    )


def _test_each(
    workspace: Workspace,
    cells: Sequence[Cell],
    run_dir: RunDir,
    build_first: Callable[[], list[tuple[Entry, BuildResult]]],
) -> Results:
    matrix = workspace.matrix
    results = Results(
        format=1,
        package=f"{matrix.package.name} {matrix.source.version}",
        started=datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        ended=False,
        cells=[
            CellResult(
                id=cell.id,
                module=str(matrix.module_of(cell.entry)),
                capability=str(cell.node.capability) if cell.node.capability else None,
                ended=False,
            )
            for cell in cells
        ],
    )
    try:
        run_dir.save(results)
        builds = {entry.index: result for entry, result in build_first()}
        for cell, result in zip(cells, results.cells):
            result.build = builds.get(cell.entry.index)
        with workspace.prefix.unchanging():
            for cell, result in zip(cells, results.cells):
                run_dir.save(results)
                if result.build is None or result.build.verdict == "passed":
                    now = verify(workspace, cell.entry)  # another fp8build may have come between
                    if result.build is None or now.verdict != "passed":
                        result.build = now
                if result.build.verdict == "passed":
                    run_cell(workspace, cell, run_dir.cell(cell.id), result)
                result.ended = True
        results.ended = True
    finally:
        run_dir.save(results)
        progress.say(f"Results and report: {run_dir.path}")
    return results
