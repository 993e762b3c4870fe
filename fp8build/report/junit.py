"""The report as JUnit XML. It has a failure or an error wherever a verdict is not "passed"."""

from __future__ import annotations

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, tostring

from fp8build.report import summary
from fp8build.results import CaseResult, CellId, CellResult, Results

_ELEMENTS = {
    **dict.fromkeys(["skipped", "xfailed", "excluded"], "skipped"),
    **dict.fromkeys(["failed", "flaky"], "failure"),
    **dict.fromkeys(["timeout", "crashed", "not-run"], "error"),
}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def to_junit(results: Results) -> Iterator[str]:
    root = Element("testsuites", name=results.package or "")
    differing = results.differing_digests()
    for cell in results.cells:
        unexplained = cell.verdict != "passed" and not cell.findings(differing)
        problems = [f"It is {cell.verdict}."] if unexplained else cell.problems(differing)
        _add_suite(root, cell, problems)
    if results.verdict != "passed" and all(cell.verdict == "passed" for cell in results.cells):
        remarks = [summary.headline(results), *summary.remarks(results)]
        _add_suite(root, CellResult(id=CellId("(run)")), remarks)
    for suite in root if results.started else ():
        suite.set("timestamp", str(results.started)[:19])  # JUnit has no time zone
    xml = tostring(root, "unicode")
    yield _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], xml) + "\n"


def _add_suite(root: Element, cell: CellResult, problems: list[str]) -> None:
    """Add the cell's tests, and one more in error for any problem that no test shows."""
    own = CaseResult(id="(cell)", outcome="crashed", message="\n".join(problems))
    tests, name = [*cell.tests, *([own] if problems else [])], str(cell.id)
    if gone := summary.vanished(cell):
        tests.append(CaseResult(id="(vanished)", outcome="skipped", message=gone))
    kinds = [_ELEMENTS.get(test.outcome) for test in tests]
    suite = SubElement(root, "testsuite", name=name, tests=str(len(tests)))
    for key, kind in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(key, str(kinds.count(kind)))
    suite.set("time", f"{sum(test.seconds for test in tests):.3f}")
    properties = SubElement(suite, "properties")
    for key, value in [
        ("Verdict", cell.verdict),
        ("Tests", summary.tally(cell)),
        *summary.hardware(cell),
    ]:
        SubElement(properties, "property", name=key, value=value)
    for test, tag in zip(tests, kinds):
        case = SubElement(suite, "testcase", classname=name, name=test.id, time=str(test.seconds))
        if tag:
            message = test.message or test.outcome
            outcome = SubElement(case, tag, type=cell.verdict if test is own else test.outcome)
            outcome.set("message", message.strip().partition("\n")[0][:200])
            outcome.text = None if tag == "skipped" else message
