"""Tests that are known not to work somewhere, each for a reason and for a limited time."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fp8build.matrix.cells import Cell, Matrix, Node
from fp8build.matrix.globs import matcher
from fp8build.matrix.schema import ExclusionTable
from fp8build.results import FAILING, CaseResult, CellResult, ExclusionResult
from fp8build.util import data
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
    return of_pytorch(matrix.exclusions, [cell.node for cell in matrix.cells])


def of_pytorch(tables: Sequence[ExclusionTable], all_nodes: Sequence[Node]) -> list[ExclusionTable]:
    """Those of PyTorch's own tests, with the built-in ones. A node stands for its capability."""
    found, nodes = built_in(), {node.name: node for node in all_nodes}
    for one in tables:
        if one.node and one.node not in nodes:
            continue
        own = [nodes[one.node].capability] if one.node else one.capability
        if one.suite == "pytorch" and (not one.capability or set(own) <= set(one.capability)):
            found.append(one.model_copy(update={"capability": own}))
    return found


def may_apply(exclusion: ExclusionTable, cell: Cell) -> bool:
    """A node that declares no capability shows its GPU only in the job."""
    capability = cell.node.capability
    return (
        exclusion.node in (None, cell.node.name)
        and (exclusion.pytorch is None or cell.entry.release in exclusion.pytorch)
        and (not exclusion.capability or capability is None or capability in exclusion.capability)
    )


def _applies(exclusion: ExclusionTable, cell: Cell, result: CellResult) -> bool:
    capability = result.capability or (result.gpu.capability if result.gpu else None)
    fits = not exclusion.capability or capability in [*map(str, exclusion.capability)]
    return fits and may_apply(exclusion, cell)


def where(exclusion: ExclusionTable) -> str:
    limits = [
        exclusion.node and f"node {exclusion.node}",
        exclusion.capability and f"capability {' or '.join(map(str, exclusion.capability))}",
        exclusion.pytorch and f"PyTorch {exclusion.pytorch}",
    ]
    return ", ".join(str(limit) for limit in limits if limit) or "everywhere"


_State = Literal["active", "expired", "unmatched", "unused", "hooks"]
_Met = list[tuple[CellResult, list[CaseResult]]]


def _met(exclusion: ExclusionTable, cells: Sequence[Cell], results: Sequence[CellResult]) -> _Met:
    """The cells where it applies, each with the tests that it matches."""
    matches = matcher(exclusion.tests)
    return [
        (result, [test for test in result.tests if matches(test.id)])
        for cell, result in zip(cells, results)
        if _applies(exclusion, cell, result)
    ]


def summarize(
    matrix: Matrix, cells: Sequence[Cell], results: Sequence[CellResult]
) -> list[ExclusionResult]:
    relevant = [
        one for one in built_in() if any(c.node.capability in one.capability for c in cells)
    ]
    summary = []
    for one in [*matrix.exclusions, *relevant]:
        met = _met(one, cells, results) if one.suite == "package" else []
        matched = [test for _, tests in met for test in tests]
        count = sum(test.outcome == "excluded" or is_expired(one) for test in matched)
        collected = any(not test.id.startswith("(") for cell, _ in met for test in cell.tests)
        state: _State = "unused"
        if one.suite == "pytorch":
            state = "hooks"
        elif count:
            state = "active"
        elif collected or not any(may_apply(one, cell) for cell in matrix.cells):
            state = "unmatched"
        summary.append(as_result(one, state, count))
    return summary


def as_result(one: ExclusionTable, state: _State, matches: int = 0) -> ExclusionResult:
    return ExclusionResult(
        tests=one.tests,
        suite=one.suite,
        where=where(one),
        reason=one.reason,
        expires=str(one.expires),
        state="expired" if is_expired(one) else state,
        matches=matches,
    )


@dataclass(frozen=True)
class Audited:
    exclusion: ExclusionTable
    verdict: Literal["needed", "not needed", "unknown", "not audited"]
    why: str


def cells_to_audit(matrix: Matrix, cells: Sequence[Cell]) -> list[Cell]:
    own = [one for one in matrix.exclusions if one.suite == "package"]
    return [cell for cell in cells if any(may_apply(one, cell) for one in own)]


def audit(matrix: Matrix, cells: Sequence[Cell], results: Sequence[CellResult]) -> list[Audited]:
    """From a run of only the excluded tests."""
    return [_audited(one, matrix, cells, results) for one in matrix.exclusions]


def _audited(
    one: ExclusionTable, matrix: Matrix, cells: Sequence[Cell], results: Sequence[CellResult]
) -> Audited:
    if one.suite == "pytorch":
        return Audited(one, "not audited", "only a source build of PyTorch runs that test")
    met = _met(one, cells, results)
    with_gpu = [(cell, tests) for cell, tests in met if _had_its_gpu(cell)]
    bad = [
        f"{t.id}: {t.outcome} in {c.id}" for c, ts in with_gpu for t in ts if t.outcome in FAILING
    ]
    if bad:
        passing = sum(test.outcome == "passed" for _, tests in with_gpu for test in tests)
        return Audited(one, "needed", bad[0] + (f"; {passing} others pass" if passing else ""))
    for cell, tests in met:
        if not cell.ended or cell.error or (cell.build and cell.build.verdict != "passed"):
            return Audited(one, "unknown", f"{cell.id} did not run to its end")
        if not _had_its_gpu(cell):
            return Audited(one, "unknown", f"{cell.id} did not have its GPU")
        broken = [test for test in cell.tests if test.outcome in FAILING and "::" not in test.id]
        for test in [*broken, *tests]:
            if test.outcome not in ("passed", "xfailed"):
                return Audited(one, "unknown", f"{test.id}: {test.outcome} in {cell.id}")
    for other in matrix.cells:
        if may_apply(one, other) and other not in cells:
            return Audited(one, "unknown", f"{other.id} was not selected")
    if not met and any(may_apply(one, cell) for cell in cells):
        return Audited(one, "unknown", "no cell had such a GPU")
    count = sum(len(tests) for _, tests in met)
    why = f"its tests pass in {', '.join(str(cell.id) for cell, tests in met if tests)}"
    return Audited(one, "not needed", why if count else "it matches no test")


def _had_its_gpu(cell: CellResult) -> bool:
    return cell.capability is None or bool(cell.gpu and cell.gpu.capability == cell.capability)


def audit_exit_code(audited: Sequence[Audited]) -> int:
    verdicts = {one.verdict for one in audited}
    return 1 if "not needed" in verdicts else 3 if "unknown" in verdicts else 0
