"""The commands that build or test, each as its stages in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from fp8build.build import builder
from fp8build.build.fetch import fetch_stacks
from fp8build.host.arch import host_arch
from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.site_prefix import adopt_permissions
from fp8build.host.tools import HostTools
from fp8build.jobs.dispatcher import Dispatcher
from fp8build.matrix.cells import Cell, Matrix, require_secrets, targets_of
from fp8build.recipes.stacks import stacks_of
from fp8build.results import BuildResult, Results
from fp8build.run import attach, doctor
from fp8build.run.builds import PrefixBuilds, by_prefix
from fp8build.run.coordinator import Coordinator
from fp8build.run.history import refusals
from fp8build.run.plan import Plan
from fp8build.run.rerun import PreviousRun
from fp8build.run.rundir import RunDir, RunState, live_holder_of
from fp8build.store.publish import StagedBuild, publish
from fp8build.util import progress
from fp8build.util.errors import BadInput, Error, Unavailable
from fp8build.util.files import is_writable


def fetch(matrix: Matrix, cells: Sequence[Cell], tools: HostTools) -> list[Error]:
    """Fetch for each install prefix, and return the errors."""
    errors = []
    for group in by_prefix(matrix, tools.prefix, cells):
        stacks = stacks_of(matrix, tools.prefix, group.cells)
        is_foreign = stacks[0].arch != host_arch()
        errors += fetch_stacks(stacks, tools, group.prefix if is_foreign else None)
    return errors


def build(
    matrix: Matrix,
    cells: Sequence[Cell],
    tools: HostTools,
    run_dir: RunDir,
    eb_args: Sequence[str],
    *,
    force: bool = False,
) -> list[tuple[Module, BuildResult]]:
    """Build in each install prefix, and publish it untested, unless its tests have failed."""
    require_secrets(cells)
    _require_free(run_dir)
    builds = PrefixBuilds(matrix, cells, tools, run_dir, eb_args)
    builds.require_writable()
    with Dispatcher() as dispatcher:
        builds.submit(dispatcher)
        done = {group: builds.build_here(group) for group in builds.groups if not group.build_node}
        for ending in dispatcher.endings():
            group = builds.jobs[ending.job]
            done[group] = staged = builds.collect(ending)
            for error in filter(None, dict.fromkeys(s.result.error for s in staged.values())):
                progress.say(f"{group.name}: {error}", "red")
    for group, staged in done.items():
        refused = {} if force else refusals(group.prefix, matrix, staged)
        _publish_untested(group.prefix, staged, refused, force=force)
    return [
        (target.module, staged[target.id].result)
        for group, staged in done.items()
        for target in targets_of(group.cells)
    ]


def build_hotfixes(
    matrix: Matrix, cells: Sequence[Cell], tools: HostTools, run_dir: RunDir
) -> list[tuple[str, BuildResult]]:
    first = [cell for cell in cells if cell.package == cells[0].package]
    stacks = [stack for stack in stacks_of(matrix, tools.prefix, first) if stack.hotfix_module]
    if not stacks:
        message = 'no entry asks for one.\nAdd hotfix = true to one with from = "interpreter".'
        raise matrix.key_error(["pytorch", "hotfix"], message)
    _require_free(run_dir)
    hotfixes, results = builder.Builder(tools, run_dir.build_logs, ()), []
    for stack in stacks:
        _publish_untested(tools.prefix, staged := hotfixes.stage([stack], hotfix_only=True), {})
        results.append((str(stack.hotfix_module), staged[stack.target.id].result))
    return results


def _publish_untested(
    prefix: Prefix,
    staged: Mapping[str, StagedBuild],
    refused: Mapping[str, str],
    *,
    force: bool = False,
) -> None:
    for entry, why in publish(prefix, staged, refused, force=force).items():
        build = staged[entry]
        has_failed = entry in refused or build.result.status == "failed"
        build.result = BuildResult(status="failed" if has_failed else "not-run")
        build.result.error = f"Held back: {why}."
        progress.say(f"Users do not get this build of {build.target}: {why}.", "yellow")


def _require_free(run_dir: RunDir) -> None:
    if path := run_dir.chosen:
        if holder := live_holder_of(path):
            raise BadInput(f"{path} is in use by {holder}.\nChoose another --run-dir.")
        attach.refuse_if_busy(path)


def check(plan: Plan) -> None:
    """Raise what would stop every cell, and warn of the rest that doctor finds."""
    if plan.matrix is None:
        return
    require_secrets(plan.cells)
    findings = doctor.examine(plan.matrix, plan.cells, plan.tools) if plan.mode == "run" else []
    for finding in findings:
        if finding.level == "warning" or finding.exit_code == 3:
            progress.say(f"warning: {finding.text}", "yellow")
    # Something unavailable will stop only the cells that need it.
    if errors := [finding for finding in findings if finding.exit_code in (1, 2)]:
        kind = Unavailable if all(finding.of_host for finding in errors) else Error
        error = kind("\n".join(finding.text for finding in errors))
        error.exit_code = doctor.exit_code(errors)
        raise error
    if plan.bench and not any(cell.package.table.bench for cell in plan.cells):
        message = "--bench needs a command here.\nAdd one that prints ratios as JSON."
        raise plan.cells[-1].package.key_error(["bench"], message)


def execute(plan: Plan, run_dir: RunDir, *, rerun: bool = False) -> Results:
    """Start or resume the run. A module is published only after its cells have passed."""

    def coordinate(previous: Path | None) -> Results:
        return Coordinator(plan, run_dir, PreviousRun(previous) if previous else None).run()

    if plan.mode != "audit" and not plan.pull and is_writable(plan.tools.prefix.state):
        adopt_permissions(plan.tools.prefix)
    matrix = plan.matrix.path.resolve() if plan.matrix else None
    state = RunState(plan=plan.checksum(), matrix=matrix)
    return attach.start_or_resume(run_dir, state, coordinate, rerun=rerun)
