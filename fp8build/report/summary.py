"""What every form of the report says, as plain text."""

from __future__ import annotations

from fp8build.results import CellResult, Results

COLUMNS = ("Cell", "Verdict", "Tests", "GPU", "Built for")


def row(cell: CellResult) -> tuple[str, ...]:
    counts = sorted(cell.counts.items(), key=lambda item: item[0] != "passed")
    tests = ", ".join(f"{count} {outcome}" for outcome, count in counts) or "none"
    gpu = f"{cell.gpu.name} ({cell.gpu.capability})" if cell.gpu and cell.gpu_ran else "none"
    if cell.build is None:
        code = "-"
    elif cell.build.verdict == "passed":
        code = " ".join(cell.build.architectures) or "CPU"
    else:
        code = "build failed" if cell.build.status == "failed" else "not built"
    return cell.id, cell.verdict, tests, gpu, code


def headline(results: Results) -> str:
    passed = sum(cell.verdict == "passed" for cell in results.cells)
    counted = f"{passed} of {len(results.cells)} cells passed"
    return f"{results.package or 'Run'}: {results.verdict} ({counted})"


def remarks(results: Results) -> list[str]:
    """What a reader must know about the run as a whole, green or not."""
    said = [] if results.ended else ["The run has not ended."]
    without = [cell for cell in results.cells if not cell.gpu_ran]
    unproven = "a GPU was there, but no test that gpu_tests names passed"
    reasons = dict.fromkeys(unproven if cell.gpu else cell.no_gpu for cell in without)
    why = "; ".join(filter(None, reasons))
    if without:
        everywhere = len(without) == len(results.cells)
        where = "" if everywhere else f" in {', '.join(cell.id for cell in without)}"
        said.append(f"No GPU ran{where}" + (f": {why}." if why else "."))
    digests, differing = results.digests(), results.differing_digests()
    if differing:
        said.append(f"{len(differing)} of {len(digests)} digests differ.")
    elif digests:
        per_cell = [{name for test in c.tests for name in test.digests} for c in results.cells]
        compared = {name for name in digests if sum(name in own for own in per_cell) > 1}
        cells, alone = sum(bool(own & compared) for own in per_cell), len(digests) - len(compared)
        if compared:
            said.append(
                f"{'' if alone else 'All '}{len(compared)} digests agree across {cells} cells."
            )
        if alone:
            said.append(f"{alone} digests come from one cell each, so no other confirms them.")
    return said


def backends(cell: CellResult) -> list[str]:
    """Those on which a test passed."""
    return sorted({t.backend for t in cell.tests if t.backend and t.outcome == "passed"})
