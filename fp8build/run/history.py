"""Carries what a run has found into its prefix's history, and back into later runs."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.matrix.cells import Cell, Matrix, targets_of
from fp8build.matrix.environment import line_checksum
from fp8build.matrix.packages import Package
from fp8build.results import FAILING, CellResult
from fp8build.store import defaults, history
from fp8build.store.builds import BuildStore
from fp8build.store.history import BuildHistory, Failures
from fp8build.store.publish import StagedBuild
from fp8build.testing.spec import CellSpec


def _of_build(prefix: Prefix, package: Package, staged: StagedBuild) -> BuildHistory:
    return BuildHistory(prefix, staged.installations, package.checksums)


def _has_any_version(prefix: Prefix, module: Module) -> bool:
    present = defaults.versions_in(prefix.naming.folder(prefix.module_path, module))
    return bool(defaults.like(prefix.naming.name(module).partition("/")[2], present))


def refusals(prefix: Prefix, matrix: Matrix, staged: Mapping[str, StagedBuild]) -> dict[str, str]:
    """Return why targets must not be published, whatever their tests say now."""
    found, store = {}, BuildStore(prefix)

    def is_new(id: str) -> bool:
        own = staged[id].installations[-1:] if id in staged else []
        return any(store.published(new.module) != new for new in own)

    for target in targets_of(matrix.cells):
        build = staged.get(target.id)
        own = build and build.installations and _of_build(prefix, target.package, build)
        if own and (why := own.why_not_published()):
            found[target.id] = why
        if build is None and target.requires and _has_any_version(prefix, target.module):
            why = f"users have {target.package.name}, which requires it. Select that package too"
            found.update({other.id: why for other in target.requires if is_new(other.id)})
    return found


@dataclass
class CellHistory:
    prefix: Prefix
    cell: Cell
    staged: StagedBuild

    def __post_init__(self) -> None:
        self._build = _of_build(self.prefix, self.cell.package, self.staged)
        self._earlier, self._files = self._build.failures(self.cell.node.name), ""
        self._key = self.prefix, self.cell.target.module, self.cell.id

    def start(self, spec: CellSpec) -> None:
        """Tell the cell's job which tests must now pass."""
        spec.result.failed_before = list(self._earlier.tests)
        spec.has_new_tests = self._earlier.files not in ("", spec.files)
        self._files = spec.files

    def record_failures(self, result: CellResult) -> None:
        """Record a cell that has ended, or that was interrupted."""
        failing = [test.id for test in result.tests if test.outcome in FAILING]
        # What broke outside any test is settled once the same tests have run to their end.
        arguments, earlier = self.cell.package.table.tests, self._earlier
        is_same = earlier.arguments in ("", line_checksum(shlex.join(arguments)))
        has_run = result.ended and not result.error and result.tests and is_same
        outside = [] if has_run else [id for id in earlier.tests if id.startswith("(")]
        remembered = result.still_failing if result.tests else self._earlier.tests
        tests = list(dict.fromkeys([*failing, *remembered, *outside]))
        files = self._files if failing else self._earlier.files
        self._earlier = Failures(tests=tests, digests=earlier.digests, files=files)
        if outside:
            self._earlier.arguments = earlier.arguments
        elif any(t.id.startswith("(") and t.outcome != "failed" for t in result.tests):
            self._earlier.arguments = line_checksum(shlex.join(arguments))
        self._build.record(self.cell.node.name, self._earlier)

    def note_vanished(self, result: CellResult) -> None:
        if not result.error and any(not test.id.startswith("(") for test in result.tests):
            present = {test.id for test in result.tests}
            earlier = history.last_passing_tests(*self._key)
            result.vanished = [id for id in earlier if id not in present]

    def record_digests(self, result: CellResult, shared: set[str], differing: set[str]) -> None:
        """Record the digests that differ. One that once did must now agree with another cell's."""
        earlier = self._earlier
        own = {name: test.id for test in result.tests for name in result.digests_of(test)}
        outcomes = {test.id: test.outcome for test in result.tests}
        has_new_tests = bool(outcomes) and self._files not in ("", earlier.files)

        def is_settled(name: str, test: str) -> bool:
            if name in own:
                return name in shared
            return outcomes[test] in ("passed", "excluded") if test in outcomes else has_new_tests

        kept = {name: test for name, test in earlier.digests.items() if not is_settled(name, test)}
        result.unconfirmed = [name for name in kept if name not in differing]
        earlier.digests = {**kept, **{name: own[name] for name in own if name in differing}}
        earlier.files = self._files if own.keys() & differing else earlier.files
        self._build.record(self.cell.node.name, self._earlier)

    def record_pass(self, result: CellResult) -> None:
        if result.verdict == "passed":
            history.record_passing_tests(*self._key, [test.id for test in result.tests])
