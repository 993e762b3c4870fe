"""The report as one HTML page that needs no other file, and runs no script."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import jinja2

from fp8build.report import summary
from fp8build.results import FAILING, Results

_DETAILED, _LISTED = 100, 2000  # failures of one cell with their message, and by name


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)


def to_html(results: Results) -> Iterator[str]:
    differing = results.differing_digests()
    details = [
        {
            "cell": cell,
            "findings": [text for _, text in cell.findings(differing)],
            "failing": [test for test in cell.tests if test.outcome in FAILING],
            "skips": collections.Counter(
                test.message or "no reason" for test in cell.tests if test.outcome == "skipped"
            ).most_common(10),
        }
        for cell in results.cells
    ]
    return template("page.html.j2").generate(
        results=results,
        summary=summary,
        numbers={cell.id: number for number, cell in enumerate(results.cells)},
        details=details,
        differing=differing,
        DETAILED=_DETAILED,
        LISTED=_LISTED,
    )
