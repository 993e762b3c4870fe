"""Tables on standard output."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fp8build.report import summary
from fp8build.results import FAILING, Results

_STYLES = {"passed": "green", "incomplete": "yellow", "failed": "red"}
_LISTED = 10  # failures of one cell


def _console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # a row of a log file stays one line
    return console


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(value, style=_STYLES.get(value, "")) for value in row))
    _console().print(table)


def print_results(results: Results) -> None:
    console, differing = _console(), results.differing_digests()
    for cell in results.cells:
        lines = [reason for _, reason in cell.findings(differing)]
        failing = [test for test in cell.tests if test.outcome in FAILING]
        lines += [f"  {test.outcome}: {test.id}" for test in failing[:_LISTED]]
        if lines:
            log = (cell.build and cell.build.log) or cell.log
            text = f"{cell.id}: " + "\n".join([*lines, *([f"Log: {log}"] if log else [])])
            console.print(text + "\n", soft_wrap=True)
    console.print(summary.headline(results), style=_STYLES[results.verdict], soft_wrap=True)
    for remark in summary.remarks(results):
        console.print(remark, soft_wrap=True)
    console.print()
    print_table(summary.COLUMNS, map(summary.row, results.cells))
