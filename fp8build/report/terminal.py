"""Tables on standard output."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

from packaging.version import InvalidVersion, Version
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fp8build.patches.check import APPLYING
from fp8build.patches.overview import CheckRow
from fp8build.report import summary
from fp8build.results import FAILING, Results

_STYLES = {
    **dict.fromkeys(["passed", "proved", "applies", "offset"], "green"),
    **dict.fromkeys(
        ["incomplete", "untested", "unknown", "not-run", "fuzz", "no-source"], "yellow"
    ),
    **dict.fromkeys(["failed", "fails", "upstream"], "red"),
}
_LISTED = 10  # failures of one cell


def _console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # a row of a log file stays one line
    return console


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\x1b", "\\x1b")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_printable(value), style=_STYLES.get(value, "")) for value in row))
    _console().print(table)


def print_checks(rows: Sequence[CheckRow]) -> None:
    """Print a table of patches by source, and the details of those that need attention."""
    sources = list(dict.fromkeys(row.source for row in rows))
    with contextlib.suppress(InvalidVersion):
        sources = sorted(sources, key=Version)
    table: list[tuple[str, dict[str, str]]] = []
    for row in rows:
        line = next((c for name, c in table if name == row.patch and row.source not in c), None)
        if line is None:
            table.append((row.patch, line := {}))
        line[row.source] = row.result.status if row.in_range else f"({row.result.status})"
    cells = [[name, *(line.get(source, "") for source in sources)] for name, line in table]
    print_table(["Patch", *sources], cells)
    console = _console()
    if not all(row.in_range for row in rows):
        console.print("\nIn brackets: outside the patch's range.")
    for row in rows:
        if row.exit_code or row.result.status == "fuzz":
            details = "\n  ".join(row.details)
            console.print(_printable(f"\n{row.patch} on {row.source}: {details}"), soft_wrap=True)
    applying = sum(row.result.status in APPLYING for row in rows if row.in_range)
    console.print(f"\n{applying} of {sum(row.in_range for row in rows)} apply.")


def print_results(results: Results) -> None:
    console, differing = _console(), results.differing_digests()
    for cell in results.cells:
        lines = [reason for _, reason in cell.findings(differing)]
        failing = [test for test in cell.tests if test.outcome in FAILING]
        lines += [f"  {test.outcome}: {test.id}" for test in failing[:_LISTED]]
        if lines:
            log = (cell.build and cell.build.log) or cell.log
            text = f"{cell.id}: " + "\n".join([*lines, *([f"Log: {log}"] if log else [])])
            console.print(_printable(text) + "\n", soft_wrap=True)
    console.print(summary.headline(results), style=_STYLES[results.verdict], soft_wrap=True)
    started = [f"Started {_printable(results.started)}."] if results.started else []
    for remark in [*started, *summary.remarks(results)]:
        console.print(remark, soft_wrap=True)
    console.print()
    if (ratios := summary.ratio_table(results))[1]:
        print_table(*ratios)
        console.print()
    if results.exclusions:
        print_table(summary.EXCLUSION_COLUMNS, map(summary.exclusion_row, results.exclusions))
        console.print()
    print_table(summary.COLUMNS, map(summary.row, results.cells))
