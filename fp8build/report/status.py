"""What users have, and how it came about: as tables, and as a page that a site can publish."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from fp8build.host.module import Module
from fp8build.report.html import template
from fp8build.store.ledger import Change, Publication
from fp8build.store.status import UNKNOWN, ModuleStatus
from fp8build.store.tested import CellRecord, RunRecord

STATUS_COLUMNS = ("Module", "Default", "Revision", "Node", "Verdict", "Tested", "Run", "Changed")
HISTORY_COLUMNS = ("Date", "Event", "Module", "Node", "Result", "Revision", "Detail")
_SHOWN = 30  # runs of one cell on the page


def short(revision: str | None) -> str:
    return re.sub(r"([0-9a-f]{12})[0-9a-f]+", r"\1", revision or "-")


def _local(date: str) -> str:
    return f"{datetime.datetime.fromisoformat(date).astimezone():%Y-%m-%d %H:%M}"


def status_rows(modules: Iterable[ModuleStatus]) -> Iterator[tuple[str, ...]]:
    for each in modules:
        default = UNKNOWN if each.default == UNKNOWN else "yes" * bool(each.default)
        marks = default, "rolled back" * each.rolled_back
        start = each.module, ", ".join(filter(None, marks)), short(each.revision)
        if not each.nodes:
            never = UNKNOWN if each.verdict == UNKNOWN else "-"
            yield *start, "-", each.verdict or "-", never, never, ""
        for test in each.nodes:
            tested = test.node, test.verdict, _local(test.date), test.run
            yield *start, *tested, ", ".join(test.changed)


def describe(change: Change, action: str) -> str:
    if change.after is None:
        return "taken away"
    if change.before == change.after:
        return "no longer the default" if action == "rollback" else "given back"
    return "another build" if change.before else "added"


def history_rows(events: Iterable[RunRecord | Publication]) -> Iterator[tuple[str, ...]]:
    for event in events:
        if isinstance(event, RunRecord):
            for cell in event.cells:
                what = f"run {event.id}", str(cell.module), cell.node, cell.verdict
                detail = cell.tests + "; held back" * bool(cell.held_back)
                yield _local(event.date), *what, short(cell.revision), detail
            continue
        after = f", after run {event.run}" if event.run else ""
        for change in event.changes:
            done = event.action, str(change.module), "-", describe(change, event.action)
            yield _local(event.date), *done, short(change.revision), f"by {event.user}{after}"


@dataclass
class Trend:
    """The runs of a package for one PyTorch on one node, of any version, the oldest first."""

    runs: list[tuple[str, CellRecord]] = field(default_factory=list)  # each with its date

    @property
    def ratios(self) -> dict[str, list[float]]:
        series: dict[str, list[float]] = {}
        for _, cell in self.runs:
            for name, ratio in cell.ratios.items():
                series.setdefault(name, []).append(ratio)
        return series


def _polyline(values: Sequence[float]) -> str:
    """Return its points in a box of 100 x 24. The axis starts at 0, so that noise looks small."""
    values = [*values, *values] if len(values) == 1 else values
    step, top = 100 / (len(values) - 1), max(values)
    return " ".join(f"{n * step:.1f},{23 - 22 * value / top:.1f}" for n, value in enumerate(values))


def to_page(modules: Sequence[ModuleStatus], runs: Iterable[RunRecord], date: str) -> Iterator[str]:
    """Return the page for users, with no path or host name. `runs` come newest first."""

    def key(module: Module, node: str) -> tuple[Module, str]:
        return replace(module, version=""), node

    trends: dict[tuple[Module, str], Trend] = {}
    for run in runs:
        for cell in run.cells:
            trend = trends.setdefault(key(cell.module, cell.node), Trend())
            trend.runs[:0] = [(run.date, cell)] * (len(trend.runs) < _SHOWN)
    packages: dict[str, list[ModuleStatus]] = {}
    for each in (each for each in modules if each.parts.is_package):
        packages.setdefault(each.parts.name, []).append(each)
    return template("status.html.j2").generate(
        packages=packages,
        date=date,
        trend=lambda each, node: trends.get(key(each.parts, node), Trend()),
        short=short,
        polyline=_polyline,
    )
