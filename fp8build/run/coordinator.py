"""Takes a run to its end, from wherever it was left. Nothing else writes results.json."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator, Sequence

from fp8build.build import trees
from fp8build.build.builder import as_installed
from fp8build.build.trees import PrefixCells, StagedBuilds
from fp8build.host import easybuild
from fp8build.jobs.dispatcher import Dispatcher
from fp8build.jobs.job import JobDir
from fp8build.matrix import exclusions
from fp8build.matrix.cells import Cell, PyTorchEntry
from fp8build.results import BuildResult, Results
from fp8build.run.collect import collect
from fp8build.run.plan import Plan
from fp8build.run.rerun import PreviousRun
from fp8build.run.rundir import RunDir
from fp8build.store.publish import publish
from fp8build.testing.spec import prepare
from fp8build.util import progress
from fp8build.util.errors import BadInput
from fp8build.util.files import is_writable
from fp8build.util.process import ignore_signal
from fp8build.util.records import read_record, write_record
from fp8build.util.scrub import Scrubber
from fp8build.workspace import Workspace


@contextlib.contextmanager
def _dispatching() -> Iterator[Dispatcher]:
    """An interruption cancels the jobs. Any other end leaves those under Slurm to run."""
    dispatcher = Dispatcher()
    try:
        yield dispatcher
    except KeyboardInterrupt:
        with _uninterrupted():
            dispatcher.cancel()
        raise
    finally:
        dispatcher.stop_local()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    before = {n: signal.signal(n, ignore_signal) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _require_writable(all_trees: Sequence[PrefixCells]) -> None:
    for tree in all_trees:
        if tree.node and not is_writable(folder := tree.workspace.prefix.modules):
            raise BadInput(
                f"{folder}: cannot write there from this host, which shows users the new modules."
                f"\nStart fp8build on a host that can write to the prefix of nodes.{tree.name}."
            )


def _submit_builds(
    dispatcher: Dispatcher,
    workspace: Workspace,
    all_trees: Sequence[PrefixCells],
    run_dir: RunDir,
    eb_arguments: Sequence[str],
) -> dict[JobDir, PrefixCells]:
    jobs = {JobDir(run_dir.tree(tree.name)): tree for tree in all_trees if tree.node}
    for job, tree in jobs.items():
        assert tree.node
        if not job.order.exists():
            job.create(trees.order_for(workspace, tree, eb_arguments), tree.node.setup)
        dispatcher.add(job, f"build for {tree.name}", tree.node, easybuild.site_variables())
    dispatcher.submit()
    return jobs


def _built_by(job: JobDir, tree: PrefixCells, failure: str | None) -> StagedBuilds:
    return read_record(job.result, StagedBuilds) or StagedBuilds.nothing(
        tree, failure or "Its result is unreadable."
    )


def build(
    workspace: Workspace, cells: Sequence[Cell], run_dir: RunDir, eb_arguments: Sequence[str]
) -> list[tuple[PyTorchEntry, BuildResult]]:
    """Builds each tree, and shows users what built."""
    all_trees, done = trees.trees_of(workspace, cells), []
    _require_writable(all_trees)
    with _dispatching() as dispatcher:
        jobs = _submit_builds(dispatcher, workspace, all_trees, run_dir, eb_arguments)
        for tree in (tree for tree in all_trees if tree.node is None):
            done.append(
                (tree, trees.stage(tree.workspace, tree.entries, run_dir.build_logs, eb_arguments))
            )
        for job, failure in dispatcher.endings():
            done.append((jobs[job], built := _built_by(job, jobs[job], failure)))
            for error in dict.fromkeys(one.result.error for one in built.entries.values()):
                if error:
                    progress.say(f"{jobs[job].name}: {error}", "red")
    for tree, built in done:
        passed = [id for id, staged in built.entries.items() if staged.result.verdict == "passed"]
        for id, why in publish(tree.workspace.prefix, built.entries, passed).items():
            built.entries[id].result = BuildResult(status="not-run", error=f"Held back: {why}.")
            progress.say(f"Users do not get the build for {id}: {why}.", "yellow")
    return [
        (entry, built.entries[entry.id].result) for tree, built in done for entry in tree.entries
    ]


class Coordinator:
    def __init__(self, plan: Plan, run_dir: RunDir, earlier: PreviousRun | None = None) -> None:
        self._plan, self._run_dir, self._earlier = plan, run_dir, earlier
        self._trees = trees.trees_of(plan.workspace, plan.cells) if plan.workspace else []
        self._built: list[tuple[PrefixCells, StagedBuilds]] = []
        self._jobs: dict[JobDir, int] = {}  # of the cells that have not ended
        self._scrubber = Scrubber(plan.secrets())
        self.results = plan.blank_results()
        # Choosing fewer cells for a rerun must not make those that did not pass disappear.
        for cell in earlier.unsettled(self.results.left_out) if earlier else ():
            self.results.left_out.remove(cell.id)
            self.results.cells.append(cell)
        if plan.mode == "run":
            _require_writable(self._trees)

    def run(self) -> Results:
        try:
            self._save()
            with _dispatching() as dispatcher:
                self._run(dispatcher)
            with _uninterrupted():
                self._publish()
                self.results.ended = True
                self._save()
        except BaseException:
            self.results.ended = False
            for job, index in self._jobs.items():
                self.results.cells[index] = collect(job.folder, self.results.cells[index])
            with contextlib.suppress(OSError):  # the cells' own files have it all
                self._save()
            raise
        return self.results

    def _run(self, dispatcher: Dispatcher) -> None:
        builds = {}
        for index, (order, node) in enumerate(self._plan.recipes, start=len(self._plan.cells)):
            job = JobDir(self._run_dir.cell(order.result.id))
            if not job.order.exists():
                job.create(order, node.setup)
            self._jobs[job] = index
            dispatcher.add(job, order.result.id, node, easybuild.site_variables())
        if self._plan.mode == "run" and self._plan.workspace:
            arguments = self._plan.workspace, self._trees, self._run_dir, self._plan.eb_arguments
            builds = _submit_builds(dispatcher, *arguments)
        for tree in self._trees:
            if tree not in builds.values():
                self._start_cells(dispatcher, tree, self._build_here(tree))
        for job, failure in dispatcher.endings():
            if job in builds:
                self._start_cells(dispatcher, builds[job], _built_by(job, builds[job], failure))
                continue
            index = self._jobs.pop(job)
            result = self.results.cells[index] = collect(job.folder, self.results.cells[index])
            result.error = result.error or (
                None if result.ended else failure or "It left no result."
            )
            result.ended = True
            self._save()
            progress.say(
                f"{result.id}: {result.verdict}" if self._plan.mode != "audit" else result.id
            )

    def _build_here(self, tree: PrefixCells) -> StagedBuilds:
        workspace, kept = tree.workspace, JobDir(self._run_dir.tree(tree.name)).result
        if built := read_record(kept, StagedBuilds):
            return built
        if self._plan.mode == "run":
            built = trees.stage(
                workspace, tree.entries, self._run_dir.build_logs, self._plan.eb_arguments
            )
        else:
            built = StagedBuilds(
                entries={entry.id: as_installed(workspace, entry) for entry in tree.entries}
            )
        write_record(kept, built)
        return built

    def _start_cells(self, dispatcher: Dispatcher, tree: PrefixCells, built: StagedBuilds) -> None:
        self._built.append((tree, built))
        for cell in tree.cells:
            index, staged = self._plan.cells.index(cell), built.entries[cell.entry.id]
            result, job = self.results.cells[index], JobDir(self._run_dir.cell(cell.id))
            result.build = staged.result
            if staged.result.verdict != "passed":
                result.ended = True
                continue
            if not job.order.exists():
                asked = {"audit": self._plan.mode == "audit", "bench": self._plan.bench}
                order = prepare(
                    tree.workspace, cell, staged.installations, job.folder, result, **asked
                )
                job.folder.mkdir(parents=True, exist_ok=True)
                if self._earlier:
                    self._earlier.carry_over(order, job)
                job.create(order, cell.node.setup)
            self._jobs[job] = index
            dispatcher.add(job, cell.id, cell.node)
        self._save()
        dispatcher.submit()

    def _publish(self) -> None:
        self.results.judge()
        by_id = {result.id: result for result in self.results.cells}
        # Nobody loads from a pull request's scratch tree.
        for tree, built in self._built if self._plan.mode == "run" and not self._plan.pull else ():
            failing = {
                cell.entry.id
                for cell in tree.workspace.matrix.cells
                if cell.id in by_id and by_id[cell.id].verdict != "passed"
                if self._plan.tree_of(cell) == tree.workspace.prefix.root
            }
            held = publish(tree.workspace.prefix, built.entries, built.entries.keys() - failing)
            for cell in tree.cells:
                by_id[cell.id].held_back = held.get(cell.entry.id)

    def _save(self) -> None:
        results, plan = self.results, self._plan
        own = []
        if plan.workspace:
            own = exclusions.summarize(plan.workspace.matrix, plan.cells, results.cells)
        results.exclusions = [*own, *(one for one in plan.exclusions if one not in own)]
        results.scrub(self._scrubber.text)
        self._run_dir.save(results)
