"""The stages in order."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fp8build.build.builder import Builder
from fp8build.host.permissions import adopt_permissions
from fp8build.matrix.cells import Cell, PyTorchEntry
from fp8build.results import BuildResult, Results
from fp8build.run import attach, coordinator, doctor
from fp8build.run.plan import Plan
from fp8build.run.rerun import PreviousRun
from fp8build.run.rundir import RunDir, RunState, live_holder_of
from fp8build.util import progress
from fp8build.util.errors import BadInput, Error, Unavailable
from fp8build.workspace import Workspace, entries_of


def build(
    workspace: Workspace, cells: Sequence[Cell], run_dir: RunDir, eb_arguments: Sequence[str] = ()
) -> list[tuple[PyTorchEntry, BuildResult]]:
    """Users get each module as soon as it has built."""
    _require_free(run_dir)
    return coordinator.build(workspace, cells, run_dir, eb_arguments)


def build_hotfixes(
    workspace: Workspace, cells: Sequence[Cell], run_dir: RunDir
) -> list[tuple[PyTorchEntry, BuildResult]]:
    entries = [entry for entry in entries_of(cells) if entry.hotfix]
    if not entries:
        message = 'no entry asks for one.\nAdd hotfix = true to one with from = "interpreter".'
        raise workspace.matrix.mistake(["pytorch", "hotfix"], message)
    _require_free(run_dir)
    adopt_permissions(workspace.prefix)
    builder = Builder(workspace, run_dir.build_logs)
    with workspace.prefix.locked():
        return [(entry, builder.build(entry, entry.hotfix_module)) for entry in entries]


def test(
    workspace: Workspace,
    cells: Sequence[Cell],
    run_dir: RunDir,
    *,
    rerun_failed: bool = False,  # noqa: PT028 - this is no pytest test
    bench: bool = False,  # noqa: PT028
) -> Results:
    """Tests the modules that users have. One that is missing or out of date is not tested."""
    plan = Plan.of("test", workspace, cells)
    if bench:
        plan.add_bench()
    return conduct(plan, run_dir, rerun=rerun_failed)


def audit(workspace: Workspace, cells: Sequence[Cell], run_dir: RunDir) -> Results:
    """As `test`, but only the tests that the exclusions name."""
    return conduct(Plan.of("audit", workspace, cells), run_dir, rerun=False)


def run(
    workspace: Workspace,
    cells: Sequence[Cell],
    run_dir: RunDir,
    eb_arguments: Sequence[str] = (),
    *,
    rerun_failed: bool = False,
    site: str | None = None,
    bench: bool = False,
) -> Results:
    """doctor, fetch, build and test. Users get a module only after its cells have passed."""
    examine(workspace, cells)
    adopt_permissions(workspace.prefix)
    plan = Plan.of("run", workspace, cells, site)
    plan.eb_arguments = eb_arguments
    if bench:
        plan.add_bench()
    return conduct(plan, run_dir, rerun=rerun_failed)


def examine(workspace: Workspace, cells: Sequence[Cell]) -> None:
    """Raises what doctor finds, if that would stop every cell."""
    findings = doctor.examine(workspace, cells)
    for finding in findings:
        if finding.level == "warning" or finding.exit_code == 3:
            progress.say(f"warning: {finding.text}", "yellow")
    # What is only unavailable stops the cells that need it, later, and no others.
    if errors := [finding for finding in findings if finding.exit_code in (1, 2)]:
        kind = Unavailable if all(finding.of_host for finding in errors) else Error
        error = kind("\n".join(finding.text for finding in errors))
        error.exit_code = doctor.exit_code(errors)
        raise error


def _require_free(run_dir: RunDir) -> None:
    if path := run_dir.chosen:
        if holder := live_holder_of(path):
            raise BadInput(f"{path} is in use by {holder}.\nChoose another --run-dir.")
        attach.refuse_if_busy(path)


def conduct(plan: Plan, run_dir: RunDir, *, rerun: bool) -> Results:
    def coordinate(folder: Path | None) -> Results:
        return coordinator.Coordinator(plan, run_dir, PreviousRun(folder) if folder else None).run()

    matrix = plan.workspace.matrix.path.resolve() if plan.workspace else None
    state = RunState(plan=plan.checksum(), matrix=matrix)
    return attach.conduct(run_dir, state, coordinate, rerun=rerun)
