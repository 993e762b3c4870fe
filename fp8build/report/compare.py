"""What changed from one run to another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fp8build.report import summary
from fp8build.results import FAILING, CellResult, Results, worst

_ABSENT = "absent"


class Change(NamedTuple):
    cell: str
    what: str
    before: str
    after: str
    worse: bool = False


def compare(before: Results, after: Results) -> list[Change]:
    """Return the changes, those for the worse first."""
    old, new = ({str(cell.id): cell for cell in run.cells} for run in (before, after))
    changes = []
    if before.verdict != after.verdict:
        worse = worst([before.verdict, after.verdict]) == after.verdict
        changes.append(Change("(run)", "verdict", before.verdict, after.verdict, worse))
    for id in {**old, **new}:
        if id not in new:
            changes.append(Change(id, "verdict", old[id].verdict, _ABSENT, worse=True))
        elif id not in old:
            verdict = new[id].verdict
            changes.append(Change(id, "verdict", _ABSENT, verdict, worse=verdict != "passed"))
        else:
            changes += _within(old[id], new[id])
    return sorted(changes, key=lambda change: not change.worse)


def _facts(cell: CellResult) -> dict[str, str]:
    return {"Module": cell.module or _ABSENT, **dict(summary.hardware(cell))}


def _differences(old: dict[str, str], new: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    for key in {**old, **new} if old != new else ():
        if old.get(key) != new.get(key):
            yield key, old.get(key, _ABSENT), new.get(key, _ABSENT)


def _within(old: CellResult, new: CellResult) -> Iterator[Change]:
    name = str(new.id)
    if old.verdict != new.verdict:
        worse = worst([old.verdict, new.verdict]) == new.verdict
        yield Change(name, "verdict", old.verdict, new.verdict, worse)
    for key, was, now in _differences(_facts(old), _facts(new)):
        yield Change(name, key, was, now)
    outcomes = ({test.id: str(test.outcome) for test in cell.tests} for cell in (old, new))
    for id, was, now in _differences(*outcomes):
        # A test that no longer runs counts as worse, since it can hide a failure.
        yield Change(name, id, was, now, was == "passed" or (now in FAILING and was not in FAILING))
    digests = ({k: v for t in cell.tests for k, v in t.digests.items()} for cell in (old, new))
    for key, was, now in _differences(*digests):
        yield Change(name, f"digest {key}", was, now, _ABSENT not in (was, now))
