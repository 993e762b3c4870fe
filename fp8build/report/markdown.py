"""The report in Markdown. Whatever came from a user or a test stays text."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Sequence

from fp8build.report import summary
from fp8build.results import FAILING, CellResult, Results

_DETAILED = 20  # failures of one cell that are shown with their message


def to_markdown(results: Results) -> str:
    blocks = [f"# {_text(summary.headline(results))}"]
    blocks.append(_table(summary.COLUMNS, list(map(summary.row, results.cells))))
    blocks.append(f"Started {code(results.started)}." if results.started else "")
    if results.commit:
        dirty = ", with uncommitted changes" if results.dirty else ""
        blocks.append(f"Commit {code(results.commit)}{dirty}.")
    blocks += map(_text, summary.remarks(results))
    excluded = list(map(summary.exclusion_row, results.exclusions))
    blocks.append(_table(summary.EXCLUSION_COLUMNS, excluded) if excluded else "")
    if (ratios := summary.ratio_table(results))[1]:
        blocks.append(_table(*ratios))
    differing = results.differing_digests()
    for name, values in differing.items():
        blocks.append(f"Digest {code(name)} differs:")
        blocks.append(_list(f"{code(value)} from {_some(by)}" for value, by in values.items()))
    for cell in results.cells:
        blocks += _section(cell, differing)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _section(cell: CellResult, differing: Iterable[str]) -> list[str]:
    blocks = [f"## {_text(str(cell.id))}: {cell.verdict}"]
    for _, reason in cell.findings(differing):
        blocks.append(fenced(reason) if "\n" in reason else _text(reason))
    log = (cell.build and cell.build.log) or (cell.log if cell.verdict != "passed" else None)
    skips = collections.Counter(test.message for test in cell.tests if test.outcome == "skipped")
    job = f", job {_text(cell.job)}" if cell.job else ""
    facts = [
        cell.module and f"Module: {code(cell.module)}",
        cell.module_file and f"Loaded from: {code(cell.module_file)}",
        cell.host and f"Host: {_text(cell.host)}{job}",
        *(f"{name}: {_text(value)}" for name, value in summary.hardware(cell)),
        *(f"{count} skipped: {_text(why or 'no reason')}" for why, count in skips.most_common(10)),
        log and f"Log: {code(log)}",
    ]
    blocks.append(_list(str(fact) for fact in facts if fact))
    failing = [test for test in cell.tests if test.outcome in FAILING]
    for test in failing[:_DETAILED]:
        blocks += [f"{test.outcome}: {code(test.id)}", fenced(test.message or "")]
    return [*blocks, _list(f"{test.outcome}: {code(test.id)}" for test in failing[_DETAILED:])]


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in [columns, *rows]]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])


def _some(names: list[str]) -> str:
    return code(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _text(text: str) -> str:
    # An underscore or an @ inside a word is plain already.
    special = r"[\\`*\[\]<>|&#~$!]|(?<![^\W_])[_@]|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )"
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str) -> str:
    text = " ".join(text.split())
    ticks, pad = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{pad}{text}{pad}{ticks}"


def fenced(text: str) -> str:
    ticks = _ticks(text, 3)
    return f"{ticks}text\n{text}\n{ticks}" if text else ""
