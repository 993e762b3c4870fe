"""The content that all report formats share, as plain text."""

from __future__ import annotations

from dataclasses import replace

from fp8build.results import CellResult, ExclusionResult, Results, first_of

COLUMNS = ("Cell", "Verdict", "Tests", "GPU", "Built for")


def row(cell: CellResult) -> tuple[str, ...]:
    gpu = f"{cell.gpu.name} ({cell.gpu.capability})" if cell.gpu and cell.gpu_ran else "none"
    if cell.build is None:
        code = "-"
    elif cell.build.verdict == "passed" and cell.build.prebuilt:
        code = "not compiled"
    elif cell.build.verdict == "passed":
        code = " ".join(cell.build.architectures) or "CPU"
    else:
        code = "build failed" if cell.build.status == "failed" else "not built"
    return str(cell.id), cell.verdict, _counted(cell) or "none", gpu, code


def _counted(cell: CellResult) -> str:
    counts = sorted(cell.counts.items(), key=lambda item: item[0] != "passed")
    absent = [("deselected", cell.deselected), ("vanished", len(cell.vanished))]
    return ", ".join(f"{count} {outcome}" for outcome, count in [*counts, *absent] if count)


def tally(cell: CellResult) -> str:
    if cell.build and cell.build.verdict != "passed":
        return "not built"
    return _counted(cell) or "no tests"


def grid(results: Results) -> tuple[list[str], dict[str, list[CellResult | None]]]:
    """Return the nodes, and for each build its cell on each of them."""
    cells = {(str(replace(c.id, node=None)), c.id.node or "-"): c for c in results.cells}
    nodes = list(dict.fromkeys(node for _, node in cells))
    return nodes, {entry: [cells.get((entry, node)) for node in nodes] for entry, _ in cells}


def row_title(results: Results) -> str:
    is_mixed = any(cell.id.package or (results.pull and not cell.module) for cell in results.cells)
    return "Tested" if is_mixed else "PyTorch"


def headline(results: Results) -> str:
    passed = sum(cell.verdict == "passed" for cell in results.cells)
    counted = f"{passed} of {len(results.cells)} cells passed"
    return f"{results.package or 'Run'}: {results.verdict} ({counted})"


def remarks(results: Results) -> list[str]:
    """Return what a reader must know about the run as a whole, whatever its verdict."""
    notes = [] if results.ended else ["The run has not ended."]
    if results.left_out:
        notes.append(f"{len(results.left_out)} more cells of the matrix were not selected.")
    if results.audit:
        notes.append("This is an audit: only the excluded tests ran.")
    held = {cell.module: cell.held_back for cell in results.cells if cell.held_back}
    notes += [f"Users do not get this build of {module}: {why}." for module, why in held.items()]
    for cell in filter(lambda cell: cell.failed_before, results.cells):
        passed = {test.id for test in cell.tests if test.outcome == "passed"}
        if count := len(passed.intersection(cell.failed_before)):
            notes.append(f"{count} tests of {cell.id} passed only when the run was repeated.")
    notes += filter(None, map(vanished, results.cells))
    without = [cell for cell in results.cells if not cell.gpu_ran]
    unproven = "a GPU was there, but no test that gpu_tests names passed"
    reasons = dict.fromkeys(unproven if cell.gpu else cell.no_gpu for cell in without)
    why = "; ".join(filter(None, reasons))
    if without:
        everywhere = len(without) == len(results.cells)
        where = "" if everywhere else f" in {', '.join(str(cell.id) for cell in without)}"
        notes.append(f"No GPU ran{where}" + (f": {why}." if why else "."))
    digests, differing = results.digests(), results.differing_digests()
    if differing:
        notes.append(f"{len(differing)} of {len(digests)} digests differ.")
    elif digests:
        compared = results.shared_digests()
        cells = sum(bool(cell.digest_names & compared) for cell in results.cells)
        alone = len(digests) - len(compared)
        if compared:
            start = "" if alone else "All "
            notes.append(f"{start}{len(compared)} digests agree across {cells} cells.")
        if alone:
            notes.append(f"{alone} digests come from one cell each, so no other confirms them.")
    return notes


def vanished(cell: CellResult) -> str | None:
    if not cell.vanished:
        return None
    cause = f"{len(cell.vanished)} tests that {cell.id} had in its last passing run have vanished"
    return f"{cause}: {first_of(cell.vanished)}."


EXCLUSION_COLUMNS = ("Excluded", "Where", "Reason", "Expires", "Effect")


def exclusion_row(rule: ExclusionResult) -> tuple[str, ...]:
    effect = {
        "active": f"{rule.matches} excluded",
        "expired": "expired, so its tests run again",
        "unmatched": "matches nothing",
        "unused": "no cell of this run met it",
        "hooks": "for source builds of PyTorch",
    }
    return rule.tests, rule.where, rule.reason, rule.expires, effect[rule.state]


def hardware(cell: CellResult) -> list[tuple[str, str]]:
    gpu = cell.gpu and f"{cell.gpu.name} ({cell.gpu.capability})"
    threads = f" ({cell.threads} of its threads)" if cell.threads else ""
    facts = {
        "Processor": cell.processor and cell.processor + threads,
        "GPU": gpu,
        "Driver": cell.driver,
        "Back ends that ran": ", ".join(cell.passing_backends),
    }
    return [(name, value) for name, value in facts.items() if value]


HARDWARE_COLUMNS = ("Node", "Processor", "GPU", "Driver", "Back ends")


def hardware_rows(results: Results) -> list[tuple[str, ...]]:
    """Return a row for each kind of hardware that a node turned out to have."""
    ran: dict[tuple[str, ...], set[str]] = {}
    for cell in results.cells:
        if cell.processor:
            gpu = dict(hardware(cell)).get("GPU", "none")
            row = cell.id.node or "-", cell.processor, gpu, cell.driver or "none"
            ran.setdefault(row, set()).update(cell.passing_backends)
    return [(*row, ", ".join(sorted(names))) for row, names in ran.items()]


def ratio_table(results: Results) -> tuple[list[str], list[list[str]]]:
    """Return the columns and rows for the benchmark's ratios, by cell."""
    ratios = {str(cell.id): cell.bench.ratios for cell in results.cells if cell.bench}
    rows = [
        [name, *(f"{own[name]:.2f}" if name in own else "" for own in ratios.values())]
        for name in dict.fromkeys(name for own in ratios.values() for name in own)
    ]
    return ["Benchmark", *ratios], rows
