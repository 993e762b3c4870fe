"""The report in Markdown. Whatever came from a user or a test stays text."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable

from fp8build.report import summary
from fp8build.results import FAILING, CellResult, Results

_DETAILED = 20  # failures of one cell that are shown with their message


def to_markdown(results: Results) -> str:
    table = [summary.COLUMNS, *map(summary.row, results.cells)]
    lines = [f"| {' | '.join(map(_text, row))} |" for row in table]
    lines.insert(1, "|---" * len(summary.COLUMNS) + "|")
    blocks = [f"# {_text(summary.headline(results))}", "\n".join(lines)]
    blocks += map(_text, summary.remarks(results))
    differing = results.differing_digests()
    for name, values in differing.items():
        blocks.append(f"Digest {_code(name)} differs:")
        blocks.append(_list(f"{_code(value)} from {_some(by)}" for value, by in values.items()))
    for cell in results.cells:
        blocks += _section(cell, differing)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _section(cell: CellResult, differing: Iterable[str]) -> list[str]:
    blocks = [f"## {_text(cell.id)}: {cell.verdict}"]
    for _, reason in cell.findings(differing):
        blocks.append(_fenced(reason) if "\n" in reason else _text(reason))
    log = (cell.build and cell.build.log) or (cell.log if cell.verdict != "passed" else None)
    skips = collections.Counter(test.message for test in cell.tests if test.outcome == "skipped")
    facts = [
        cell.module and f"Module: {_code(cell.module)}",
        cell.processor and f"Processor: {_text(cell.processor)}",
        (ran := summary.backends(cell)) and f"Back ends that ran: {_text(', '.join(ran))}",
        *(f"{count} skipped: {_text(why or 'no reason')}" for why, count in skips.most_common(10)),
        log and f"Log: {_code(log)}",
    ]
    blocks.append(_list(str(fact) for fact in facts if fact))
    failing = [test for test in cell.tests if test.outcome in FAILING]
    for test in failing[:_DETAILED]:
        blocks += [f"{test.outcome}: {_code(test.id)}", _fenced(test.message or "")]
    return [*blocks, _list(f"{test.outcome}: {_code(test.id)}" for test in failing[_DETAILED:])]


def _some(names: list[str]) -> str:
    return _code(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _text(text: str) -> str:
    # An underscore or an @ inside a word is plain already.
    special = r"[\\`*\[\]<>|&#~$!]|(?<![^\W_])[_@]|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )"
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = " ".join(text.split())
    ticks, pad = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{pad}{text}{pad}{ticks}"


def _fenced(text: str) -> str:
    ticks = _ticks(text, 3)
    return f"{ticks}text\n{text}\n{ticks}" if text else ""
