"""Render the tables of docs/support.md from the sweep's findings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from fp8build.recipes.stacks.base import Stack
from fp8build.results import CellResult, Results
from sweep.ledger import Finding
from sweep.processors import PROCESSORS

START, END = "<!-- make sweep writes from here -->\n", "<!-- to here -->\n"
_RELEASES = ("PyTorch", "From", "Python", "Kernels", "Built", "Suite", "Run on a GPU")
_PROCESSORS = ("Processor", "Paths", "Under qemu, against this host")
Findings = Mapping[str, Finding]


def digests(findings: Findings) -> tuple[int, list[str]]:
    """Return the number of digests that all tested releases have, and the names that differ."""
    cells = [finding.cell for finding in findings.values() if finding.cell and finding.cell.tests]
    names = [{name for test in cell.tests for name in test.digests} for cell in cells]
    shared = set.intersection(*names) if names else set()
    return len(shared), sorted(Results(format=1, cells=cells).differing_digests())


def agreement(findings: Findings) -> str:
    shared, differing = digests(findings)
    tested = sum(bool(finding.cell and finding.cell.tests) for finding in findings.values())
    if tested < 2:
        return "No digests were compared, which takes two releases"
    if differing:
        return f"{len(differing)} digests differ between them"
    return f"The {shared} digests that all {tested} tested releases give agree"


def tables(sweep: Sequence[Stack], findings: Findings) -> str:
    cells = [finding.cell for finding in findings.values() if finding.cell]
    processors = ", ".join(sorted({cell.processor for cell in cells if cell.processor})) or "none"
    passed = sum(cell.verdict == "passed" for cell in cells)
    dates = [finding.date for finding in findings.values()]
    parts = [
        f"Swept on {max(dates, default='no day')}; processor: {processors}. {passed} of "
        f"{len(sweep)} releases passed.\n{agreement(findings)}.\n",
        "## Releases\n",
        _table(_RELEASES, _releases(sweep, findings)),
        "## Other processors\n",
        _table(_PROCESSORS, _processors(findings)),
    ]
    return "\n".join(parts)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (head, *rows)]
    return "".join([lines[0], "|---" * len(head) + "|\n", *lines[1:]])


def _outcome(finding: Finding | None) -> str:
    return "not run" if finding is None else "**failed**" if finding.error else finding.detail


def _built(cell: CellResult | None) -> str:
    return "yes" if cell and cell.build and cell.build.verdict == "passed" else "no"


def _gpu(cell: CellResult | None) -> str:
    ran = cell and cell.verdict == "passed" and cell.gpu_ran and cell.gpu
    return ran.name if ran else "no"


def _processors(findings: Findings) -> Iterator[Sequence[str]]:
    for processor in PROCESSORS:
        paths = ", ".join(f"`{path}`" for path in processor.paths)
        yield processor.name, paths, _outcome(findings.get(processor.name))


def _releases(sweep: Sequence[Stack], findings: Findings) -> Iterator[Sequence[str]]:
    for stack in sweep:
        entry = stack.entry
        finding = findings.get(entry.id)
        cell, suite = finding.cell if finding else None, _outcome(finding)
        if cell and finding and not finding.error:
            suite = f"{cell.counts['passed']} passed, {cell.counts['skipped']} skipped"
        cuda = stack.is_locked and stack.torch.cuda
        origin = f"{entry.origin}, {f'CUDA {cuda}' if cuda else 'CPU'}"
        kernels = f"CUDA {entry.cuda}" if entry.cuda else "CPU"
        yield entry.release, origin, entry.python, kernels, _built(cell), suite, _gpu(cell)
