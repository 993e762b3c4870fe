"""Tests that are known not to work somewhere, each for a reason and for a limited time."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fp8build.host import data
from fp8build.matrix.cells import Cell, Matrix, Node
from fp8build.matrix.globs import matcher
from fp8build.matrix.schema import ExclusionTable
from fp8build.results import FAILING, CaseResult, CellResult, ExclusionResult
from fp8build.util.toml import Table, key, read_toml


class _File(Table):
    format: int = key("format = 1")
    exclusions: list[ExclusionTable] = key("[[exclusions]]", [])


def built_in() -> list[ExclusionTable]:
    return read_toml(_File, data.PATCHES / "exclusions.toml").exclusions


def is_expired(exclusion: ExclusionTable) -> bool:
    return exclusion.expires < datetime.date.today()


def for_source_builds(matrix: Matrix | None) -> list[ExclusionTable]:
    if matrix is None:
        return built_in()
    return of_pytorch(matrix.exclusions, matrix.nodes)


def of_pytorch(tables: Sequence[ExclusionTable], all_nodes: Sequence[Node]) -> list[ExclusionTable]:
    """Return the exclusions of PyTorch's own tests, with each node replaced by its capability."""
    found, nodes = built_in(), {node.name: node for node in all_nodes}
    for table in tables:
        if table.node and table.node not in nodes:
            continue
        own = [nodes[table.node].capability] if table.node else table.capability
        if table.suite == "pytorch" and (not table.capability or set(own) <= set(table.capability)):
            found.append(table.model_copy(update={"capability": own}))
    return found


def may_apply(exclusion: ExclusionTable, cell: Cell) -> bool:
    """Return whether it may apply. A node without a capability reveals its GPU only in the job."""
    capability = cell.node.capability
    return (
        exclusion.node in (None, cell.node.name)
        and exclusion.package in (None, cell.package.name)
        and (exclusion.pytorch is None or cell.entry.release in exclusion.pytorch)
        and (not exclusion.capability or capability is None or capability in exclusion.capability)
    )


def _applies(exclusion: ExclusionTable, cell: Cell, result: CellResult) -> bool:
    capability = result.capability or (result.gpu.capability if result.gpu else None)
    is_same_gpu = not exclusion.capability or capability in [*map(str, exclusion.capability)]
    return is_same_gpu and may_apply(exclusion, cell)


def where(exclusion: ExclusionTable) -> str:
    limits = [
        exclusion.package and f"package {exclusion.package}",
        exclusion.node and f"node {exclusion.node}",
        exclusion.capability and f"capability {' or '.join(map(str, exclusion.capability))}",
        exclusion.pytorch and f"PyTorch {exclusion.pytorch}",
    ]
    return ", ".join(str(limit) for limit in limits if limit) or "everywhere"


_State = Literal["active", "expired", "unmatched", "unused", "hooks"]
_Matches = list[tuple[CellResult, list[CaseResult]]]


def _matches(
    exclusion: ExclusionTable, cells: Sequence[Cell], results: Sequence[CellResult]
) -> _Matches:
    """Return the cells where it applies, each with the tests that it matches."""
    matches = matcher(exclusion.tests)
    return [
        (result, [test for test in result.tests if matches(test.id)])
        for cell, result in zip(cells, results)
        if _applies(exclusion, cell, result)
    ]


def summarize(
    matrix: Matrix, cells: Sequence[Cell], results: Sequence[CellResult]
) -> list[ExclusionResult]:
    gpus = {cell.node.capability for cell in cells}
    relevant = [rule for rule in built_in() if gpus.intersection(rule.capability)]
    summary = []
    for rule in [*matrix.exclusions, *relevant]:
        matched = _matches(rule, cells, results) if rule.suite == "package" else []
        tests = [test for _, found in matched for test in found]
        count = sum(test.outcome == "excluded" or is_expired(rule) for test in tests)
        collected = any(not test.id.startswith("(") for cell, _ in matched for test in cell.tests)
        state: _State = "unused"
        if rule.suite == "pytorch":
            state = "hooks"
        elif count:
            state = "active"
        elif collected or not any(may_apply(rule, cell) for cell in matrix.cells):
            state = "unmatched"
        summary.append(as_result(rule, state, count))
    return summary


def as_result(rule: ExclusionTable, state: _State, matches: int = 0) -> ExclusionResult:
    return ExclusionResult(
        tests=rule.tests,
        suite=rule.suite,
        where=where(rule),
        reason=rule.reason,
        expires=str(rule.expires),
        state="expired" if is_expired(rule) else state,
        matches=matches,
    )


@dataclass(frozen=True)
class AuditResult:
    exclusion: ExclusionTable
    verdict: Literal["needed", "not needed", "unknown", "not audited"]
    why: str


def cells_to_audit(matrix: Matrix, cells: Sequence[Cell]) -> list[Cell]:
    own = [rule for rule in matrix.exclusions if rule.suite == "package"]
    return [cell for cell in cells if any(may_apply(rule, cell) for rule in own)]


def audit(
    matrix: Matrix, cells: Sequence[Cell], results: Sequence[CellResult]
) -> list[AuditResult]:
    """Judge each exclusion by the results of a run of only the excluded tests."""
    return [_audit_one(rule, matrix, cells, results) for rule in matrix.exclusions]


def _audit_one(
    rule: ExclusionTable, matrix: Matrix, cells: Sequence[Cell], results: Sequence[CellResult]
) -> AuditResult:
    if rule.suite == "pytorch":
        return AuditResult(rule, "not audited", "only a source build of PyTorch runs that test")
    matched = _matches(rule, cells, results)
    with_gpu = [(cell, test) for cell, tests in matched if cell.had_its_gpu for test in tests]
    if bad := [f"{t.id}: {t.outcome} in {c.id}" for c, t in with_gpu if t.outcome in FAILING]:
        passing = sum(test.outcome == "passed" for _, test in with_gpu)
        return AuditResult(rule, "needed", bad[0] + (f"; {passing} others pass" if passing else ""))
    for cell, tests in matched:
        if not cell.ended or cell.error or (cell.build and cell.build.verdict != "passed"):
            return AuditResult(rule, "unknown", f"{cell.id} did not run to its end")
        if not cell.had_its_gpu:
            return AuditResult(rule, "unknown", f"{cell.id} did not have its GPU")
        broken = [test for test in cell.tests if test.outcome in FAILING and "::" not in test.id]
        for test in [*broken, *tests]:
            if test.outcome not in ("passed", "xfailed"):
                return AuditResult(rule, "unknown", f"{test.id}: {test.outcome} in {cell.id}")
    for other in matrix.cells:
        if may_apply(rule, other) and other not in cells:
            return AuditResult(rule, "unknown", f"{other.id} was not selected")
    if not matched and any(may_apply(rule, cell) for cell in cells):
        return AuditResult(rule, "unknown", "no cell had such a GPU")
    count = sum(len(tests) for _, tests in matched)
    why = f"its tests pass in {', '.join(str(cell.id) for cell, tests in matched if tests)}"
    return AuditResult(rule, "not needed", why if count else "it matches no test")


def audit_exit_code(audited: Sequence[AuditResult]) -> int:
    verdicts = {rule.verdict for rule in audited}
    return 1 if "not needed" in verdicts else 3 if "unknown" in verdicts else 0
