"""Takes a run from its current state to its end. Nothing else writes results.json."""

from __future__ import annotations

import contextlib

from fp8build.build.builder import StagedBuilds
from fp8build.host import easybuild
from fp8build.jobs.dispatcher import Dispatcher
from fp8build.jobs.job import JobDir, JobSecrets
from fp8build.jobs.schedulers.base import JobEnd
from fp8build.matrix import exclusions
from fp8build.matrix.environment import line_checksum
from fp8build.results import Results
from fp8build.run.builds import PrefixBuilds, PrefixCells
from fp8build.run.history import CellHistory, refusals
from fp8build.run.plan import Plan
from fp8build.run.records import TestedCell, record_run, run_id
from fp8build.run.rerun import PreviousRun
from fp8build.run.rundir import RunDir, collect
from fp8build.store.publish import NOT_PASSED, StagedBuild, publish
from fp8build.testing.spec import prepare
from fp8build.util import progress
from fp8build.util.errors import BadInput
from fp8build.util.process import uninterrupted
from fp8build.util.records import read_record, write_record
from fp8build.util.scrub import Scrubber


class Coordinator:
    def __init__(self, plan: Plan, run_dir: RunDir, previous: PreviousRun | None = None) -> None:
        self._plan, self._run_dir, self._previous = plan, run_dir, previous
        self._builds = plan.matrix and PrefixBuilds(
            plan.matrix, plan.cells, plan.tools, run_dir, plan.eb_arguments
        )
        self._staged: dict[PrefixCells, dict[str, StagedBuild]] = {}
        self._dispatcher = Dispatcher()
        self._jobs: dict[JobDir, int] = {}  # for each cell that has not ended, its index
        self._histories: dict[int, CellHistory] = {}  # by the index of each cell that is tested
        self._scrubber = Scrubber(plan.secrets())
        self.results = plan.blank_results()
        # Choosing fewer cells for a rerun must not make those that did not pass disappear.
        for cell in previous.not_passed(self.results.left_out) if previous else ():
            self.results.left_out.remove(cell.id)
            self.results.cells.append(cell)
        if self._builds and plan.mode == "run":
            self._builds.require_writable()

    def run(self) -> Results:
        try:
            self._save()
            with self._dispatcher:
                self._submit_easyconfigs()
                if self._builds:
                    self._start_builds(self._builds)
                for ending in self._dispatcher.endings():
                    if self._builds and (group := self._builds.jobs.get(ending.job)):
                        self._start_cells(self._builds, group, self._builds.collect(ending))
                    else:
                        self._finish_cell(ending)
            with uninterrupted():
                self._record_run()
                self.results.ended = True
                self._write_history()  # first, so that no published build is without its tests
                self._publish()
                self._write_history()
                self._save()
        except BaseException:
            self.results.ended = False
            with contextlib.suppress(OSError, BadInput):  # the cells' own files have it all
                for job, index in self._jobs.items():
                    self.results.cells[index] = collect(job.folder, self.results.cells[index])
                self._save()
                for index in self._histories.keys() & self._jobs.values():
                    self._histories[index].record_failures(self.results.cells[index])
                self._write_history()
            raise
        return self.results

    def _submit_easyconfigs(self) -> None:
        for index, (spec, node) in enumerate(self._plan.easyconfigs, start=len(self._plan.cells)):
            job = JobDir(self._run_dir.cell(spec.result.id))
            if not job.spec.exists():
                job.create(spec, node)
            self._jobs[job] = index
            env = easybuild.site_variables()
            self._dispatcher.submit(job, str(spec.result.id), node, env, JobSecrets())

    def _start_builds(self, builds: PrefixBuilds) -> None:
        building = self._plan.mode == "run"
        if building:
            builds.submit(self._dispatcher)
        for group in builds.groups:
            if group not in builds.jobs.values():
                kept = JobDir(self._run_dir.prefix_build(group.name)).result
                if (staged := read_record(kept, StagedBuilds)) is None:
                    entries = builds.build_here(group) if building else builds.as_published(group)
                    write_record(kept, staged := StagedBuilds(entries=entries))
                self._start_cells(builds, group, staged.entries)

    def _start_cells(
        self, builds: PrefixBuilds, group: PrefixCells, staged: dict[str, StagedBuild]
    ) -> None:
        plan, self._staged[group] = self._plan, staged
        for cell in group.cells:
            index, build = plan.cells.index(cell), staged[cell.target.id]
            result, job = self.results.cells[index], JobDir(self._run_dir.cell(cell.id))
            result.build = build.result
            if build.result.verdict != "passed":
                result.ended = True
                continue
            stack, audit = builds.stacks[cell.target], plan.mode == "audit"
            environment = stack.environment
            if not audit:
                self._histories[index] = CellHistory(group.prefix, cell, build)
            if not job.spec.exists():
                spec = prepare(stack, group.prefix, build, cell, result, job.folder, audit=audit)
                placement = self._dispatcher.schedulers[cell.node.scheduler].placement(cell.node)
                spec.node = list(map(line_checksum, [*cell.node.setup, *placement]))
                spec.bench = environment.bench if plan.bench else None
                job.folder.mkdir(parents=True, exist_ok=True)
                if not audit:
                    self._histories[index].start(spec)
                if self._previous:
                    self._previous.carry_over(spec, job)
                job.create(spec, cell.node)
            self._jobs[job] = index
            secrets = JobSecrets(variables=environment.secrets, masked=environment.masked_in_logs)
            self._dispatcher.submit(job, str(cell.id), cell.node, {}, secrets)
        self._save()

    def _finish_cell(self, ending: JobEnd) -> None:
        index = self._jobs.pop(ending.job)
        result = self.results.cells[index] = collect(ending.job.folder, self.results.cells[index])
        if not result.ended:
            result.error = result.error or ending.failure or "It left no result."
        result.ended = True
        if history := self._histories.get(index):
            result.scrub(self._scrubber.text)
            history.note_vanished(result)
            history.record_failures(result)
        self._save()
        progress.say(f"{result.id}" + f": {result.verdict}" * (self._plan.mode != "audit"))

    def _record_run(self) -> None:
        shared, differing = self.results.shared_digests(), set(self.results.differing_digests())
        for index, history in self._histories.items():
            history.record_digests(self.results.cells[index], shared, differing)
        self.results.judge()
        for index, history in self._histories.items():
            history.record_pass(self.results.cells[index])

    def _write_history(self) -> None:
        plan, builds = self._plan, self._builds
        if plan.mode == "audit" or plan.pull or not builds:
            return
        self.results.judge()
        for group, staged in self._staged.items():
            cells = [
                TestedCell(
                    self.results.cells[plan.cells.index(cell)],
                    cell.target.module,
                    staged[cell.target.id].installations,
                    builds.stacks[cell.target].torch_files,
                )
                for cell in group.cells
            ]
            record_run(group.prefix, self.results, self._run_dir.path, cells)

    def _publish(self) -> None:
        plan = self._plan
        if plan.mode != "run" or plan.pull or plan.matrix is None:
            return  # nobody loads from a pull request's scratch prefix
        by_id = {result.id: result for result in self.results.cells}
        for group, staged in self._staged.items():
            failed = {
                cell.target.id: NOT_PASSED
                for cell in plan.matrix.cells
                if cell.id in by_id and by_id[cell.id].verdict != "passed"
                if plan.tools.prefix.for_node(cell.node.prefix).root == group.prefix.root
            }
            refused = {**refusals(group.prefix, plan.matrix, staged), **failed}
            held = publish(
                group.prefix, staged, refused, run=run_id(self.results, self._run_dir.path)
            )
            for cell in group.cells:
                by_id[cell.id].held_back = held.get(cell.target.id)

    def _save(self) -> None:
        results, plan = self.results, self._plan
        own = exclusions.summarize(plan.matrix, plan.cells, results.cells) if plan.matrix else []
        results.exclusions = [*own, *(other for other in plan.exclusions if other not in own)]
        results.scrub(self._scrubber.text)
        self._run_dir.save(results)
