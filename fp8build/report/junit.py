"""The report as JUnit XML. A reader of it goes red wherever fp8build does not go green."""

from __future__ import annotations

import functools
import html
import re
from collections.abc import Iterator

from fp8build.report import summary
from fp8build.results import CaseResult, CellResult, Results

_ELEMENTS = {
    **dict.fromkeys(["skipped", "xfailed", "excluded"], "skipped"),
    **dict.fromkeys(["failed", "flaky"], "failure"),
    **dict.fromkeys(["timeout", "crashed", "not-run"], "error"),
}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@functools.lru_cache(maxsize=2**17)
def _text(text: str) -> str:
    return html.escape(_NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text))


def to_junit(results: Results) -> Iterator[str]:
    """In pieces, since it can be large."""
    yield '<?xml version="1.0" encoding="utf-8"?>\n'
    yield f'<testsuites name="{_text(results.package or "")}">\n'
    differing = results.differing_digests()
    for cell in results.cells:
        reasons = cell.problems(differing)
        unexplained = cell.verdict != "passed" and not cell.findings(differing)
        yield _suite(cell, [*reasons, *([f"It is {cell.verdict}."] if unexplained else [])])
    if results.verdict != "passed" and all(cell.verdict == "passed" for cell in results.cells):
        yield _suite(CellResult(id="(run)"), [summary.headline(results), *summary.remarks(results)])
    yield "</testsuites>\n"


def _suite(cell: CellResult, reasons: list[str]) -> str:
    own = (
        [CaseResult(id="(cell)", outcome="crashed", message="\n".join(reasons))] if reasons else []
    )
    tests, name = [*cell.tests, *own], _text(cell.id)
    kinds = [_ELEMENTS.get(test.outcome) for test in tests]
    counts = f'failures="{kinds.count("failure")}" errors="{kinds.count("error")}"'
    counts += f' skipped="{kinds.count("skipped")}" time="{sum(t.seconds for t in tests):.3f}"'
    lines = [f'<testsuite name="{name}" tests="{len(tests)}" {counts}>', "<properties>"]
    facts = [("Verdict", cell.verdict), *summary.hardware(cell)]
    lines += [f'<property name="{key}" value="{_text(value)}"/>' for key, value in facts]
    lines.append("</properties>")
    for test, kind in zip(tests, kinds):
        start = f'<testcase classname="{name}" name="{_text(test.id)}" time="{test.seconds}"'
        if kind is None:
            lines.append(f"{start}/>")
            continue
        message, outcome = (
            test.message or test.outcome,
            cell.verdict if test.id == "(cell)" else test.outcome,
        )
        first = _text(message.strip().partition("\n")[0][:200])
        body = "" if kind == "skipped" else _text(message)
        lines.append(
            f'{start}><{kind} type="{outcome}" message="{first}">{body}</{kind}></testcase>'
        )
    return "\n".join([*lines, "</testsuite>\n"])
