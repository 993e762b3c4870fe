"""results.json, and the verdicts that follow from it."""

from __future__ import annotations

import collections
import contextlib
import gc
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Optional

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, ValidationError

from fp8build.util.errors import BadInput
from fp8build.util.files import write_atomically
from fp8build.util.records import describe, read_json

FORMAT = 1
FILENAME = "results.json"

Verdict = Literal["passed", "incomplete", "failed"]
Outcome = Literal[
    "passed", "skipped", "xfailed", "excluded", "not-run", "failed", "timeout", "crashed", "flaky"
]
Ratio = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
FAILING: tuple[Outcome, ...] = ("failed", "timeout", "crashed", "flaky")
# Keys that are left out of the file when they are empty.
_IF_SET = {
    *("audit", "prebuilt", "exclusions", "host", "job", "driver", "threads", "backends"),
    *("module_file", "module_root", "held_back", "failed_before", "log_tail"),
    *("commit", "dirty", "pull", "site", "left_out", "bench"),
    *("deselected", "vanished", "unexpected_skips", "unconfirmed", "reused"),
}
EXIT_CODES: dict[Verdict, int] = {"passed": 0, "failed": 1, "incomplete": 3}


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst verdict, or "incomplete" if there is none."""
    order: list[Verdict] = ["passed", "incomplete", "failed"]
    return max(verdicts, key=order.index, default=order[1])


def first_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


@dataclass(frozen=True)
class CellId:
    entry: str
    node: Optional[str] = None  # None for a result that belongs to the run as a whole
    package: Optional[str] = None  # None if the matrix has only one

    def __str__(self) -> str:
        start = self.entry if self.package is None else f"{self.package}:{self.entry}"
        return start if self.node is None else f"{start}@{self.node}"

    @property
    def filename(self) -> str:
        """The id without a colon, which would split a path in variables such as PYTHONPATH."""
        return str(self).replace(":", "+")


def _read_id(stored: object) -> CellId:
    """Parse a cell's id, which format 1 stores as text. Nothing else parses one."""
    if not isinstance(stored, (str, CellId)):
        raise ValueError("it must be a string")
    start, at, node = str(stored).rpartition("@")
    package, _, entry = (start if at else node).rpartition(":")
    return CellId(entry, node if at else None, package or None)


_StoredId = Annotated[CellId, PlainValidator(_read_id), PlainSerializer(str, str)]


class _Record(BaseModel):
    model_config = ConfigDict(extra="allow")  # keep the keys that a later release adds


class CaseResult(_Record):
    id: str
    outcome: Outcome
    seconds: float = 0
    message: Optional[str] = None
    backend: Optional[str] = None
    digests: dict[str, str] = {}


class BuildResult(_Record):
    status: Literal["built", "current", "failed", "not-run"]
    seconds: float = 0
    architectures: list[str] = []
    prebuilt: bool = False  # the package came as a wheel, so nothing was compiled
    error: Optional[str] = None
    log: Optional[str] = None
    log_tail: Optional[str] = None

    @property
    def verdict(self) -> Verdict:
        if self.status == "failed":
            return "failed"
        return "incomplete" if self.status == "not-run" else "passed"


class Gpu(_Record):
    name: str
    capability: str
    tests_passed: int = 0  # of those that gpu_tests names


class BenchResult(_Record):
    ratios: dict[str, Ratio] = {}
    error: Optional[str] = None


class CellResult(_Record):
    id: _StoredId
    verdict: Verdict = "incomplete"
    module: Optional[str] = None
    capability: Optional[str] = None  # that the node declares
    build: Optional[BuildResult] = None
    ended: bool = True
    processor: Optional[str] = None
    gpu: Optional[Gpu] = None
    no_gpu: Optional[str] = None  # why there is none
    error: Optional[str] = None  # why the tests did not start, or not end
    log: Optional[str] = None
    log_tail: Optional[str] = None
    host: Optional[str] = None
    job: Optional[str] = None  # its id in the scheduler
    driver: Optional[str] = None
    threads: Optional[int] = None
    backends: list[str] = []  # on which a test passed
    module_file: Optional[str] = None  # that the module tool loaded
    module_root: Optional[str] = None
    held_back: Optional[str] = None  # why the tested build was not published
    failed_before: list[str] = []  # tests that failed in an earlier run of this build
    unconfirmed: list[str] = []  # digests that differed then, and that no other cell has now
    vanished: list[str] = []  # tests that the last passing run had
    unexpected_skips: dict[str, int] = {}  # on a declared GPU, counted by reason
    deselected: int = 0
    reused: bool = False  # --rerun-failed took it whole from the earlier run
    bench: Optional[BenchResult] = None  # if --bench asked for it
    tests: list[CaseResult] = []

    @property
    def counts(self) -> collections.Counter[Outcome]:
        return collections.Counter(test.outcome for test in self.tests)

    @property
    def passing_backends(self) -> list[str]:
        return sorted({t.backend for t in self.tests if t.backend and t.outcome == "passed"})

    def digests_of(self, test: CaseResult) -> dict[str, str]:
        """Return a test's digests, under names that no other package of the run has."""
        start = f"{self.id.package}:" if self.id.package else ""
        return {start + name: value for name, value in test.digests.items()}

    @property
    def digest_names(self) -> set[str]:
        return {name for test in self.tests if test.digests for name in self.digests_of(test)}

    @property
    def still_failing(self) -> list[str]:
        """The tests, or whole files, that failed before and have now neither passed nor failed."""
        tests = self.tests if self.failed_before else ()
        settled = {test.id for test in tests if test.outcome in ("passed", "excluded", *FAILING)}
        settled |= {id[: end.start()] for id in settled for end in re.finditer("::|/", id)}
        return [id for id in self.failed_before if id not in settled and not id.startswith("(")]

    @property
    def gpu_ran(self) -> bool:
        return bool(self.gpu and self.gpu.tests_passed)

    @property
    def had_its_gpu(self) -> bool:
        """Whether the GPU that the node declares, if any, was there."""
        return self.capability is None or bool(self.gpu and self.gpu.capability == self.capability)

    def findings(self, differing_digests: Iterable[str] = ()) -> list[tuple[Verdict, str]]:
        """Return each reason why the cell has not passed, with the verdict that it gives."""
        if self.build and self.build.verdict != "passed":
            return [(self.build.verdict, self.build.error or "The build did not end well.")]
        found: list[tuple[Verdict, str]] = []
        counts = self.counts
        if failing := sum(counts[outcome] for outcome in FAILING):
            found.append(("failed", self._tally(failing)))
        own = self.digest_names
        if differing := own.intersection(differing_digests):
            found.append(("failed", f"{len(differing)} of its {len(own)} digests differ."))
        if self.error or not self.ended:
            return [*found, ("incomplete", self.error or "Its tests have not run to the end.")]
        if counts["not-run"]:
            found.append(("incomplete", f"{counts['not-run']} of its tests did not run."))
        if not counts["passed"] and not failing:
            found.append(("incomplete", "No test passed." if self.tests else "No test was found."))
        if unsettled := [*self.still_failing, *(f"digest {name}" for name in self.unconfirmed)]:
            cause = f"{first_of(unsettled)} failed earlier in this build, with no pass since."
            advice = "Run that again, with every cell that it needs, or add an exclusion."
            found.append(("incomplete", f"{cause}\n{advice}"))
        if self.bench and not self.bench.ratios:  # their values never change a verdict
            why = self.bench.error or "it did not start"
            found.append(("incomplete", f"The benchmark gave no ratios: {why}"))
        if self.capability and (unused := self._why_gpu_unused()):
            text = f"The node declares capability {self.capability}, {unused}"
            found.append(("incomplete", text))
        return found

    def problems(self, differing_digests: Iterable[str] = ()) -> list[str]:
        """Return the findings, except the count of failing tests."""
        tally = self._tally(sum(test.outcome in FAILING for test in self.tests))
        return [text for _, text in self.findings(differing_digests) if text != tally]

    def scrub(self, clean: Callable[[str], str]) -> None:
        """Pass all text that may hold a secret through `clean`."""
        for record in (self, self.build, self.bench):
            for key in ("error", "no_gpu", "log_tail"):
                if text := getattr(record, key, None):
                    setattr(record, key, clean(text))
        if self.bench:
            self.bench.ratios = {clean(name): ratio for name, ratio in self.bench.ratios.items()}
        self.failed_before = list(map(clean, self.failed_before))
        self.vanished = list(map(clean, self.vanished))
        self.unexpected_skips = {clean(why): count for why, count in self.unexpected_skips.items()}
        for test in self.tests:  # setattr would take most of the time
            vars(test).update(id=clean(test.id), message=test.message and clean(test.message))

    def _tally(self, failing: int) -> str:
        return f"{failing} of {len(self.tests)} tests did not pass."

    def _why_gpu_unused(self) -> str | None:
        if self.gpu is None:
            return f"but no GPU ran: {self.no_gpu or 'there was none'}."
        if self.gpu.capability != self.capability:
            return f"but its {self.gpu.name} has {self.gpu.capability}."
        if not self.gpu_ran:
            return "but none of the tests that gpu_tests names passed."
        if skips := self.unexpected_skips:
            rule = f"expected_skips = {json.dumps(list(skips)[:5], ensure_ascii=False)}"
            advice = f"Remove the causes, or if they are meant, write under [package]:\n{rule}"
            return f"but {sum(skips.values())} tests skipped there unexpectedly.\n{advice}"
        return None


class ExclusionResult(_Record):
    tests: str
    suite: str = "package"
    where: str = "everywhere"
    reason: str
    expires: str
    state: Literal["active", "expired", "unmatched", "unused", "hooks"]
    matches: int = 0


class Results(_Record):
    format: Literal[1]
    verdict: Verdict = "incomplete"
    package: Optional[str] = None
    started: Optional[str] = None
    ended: bool = True
    commit: Optional[Annotated[str, Field(pattern="^[0-9a-f]{7,64}$")]] = None
    dirty: bool = False  # what was tested differs from the commit
    pull: Optional[str] = None  # that --from-pr named
    site: Optional[Annotated[str, Field(pattern=r"^[\w.\[\]-]+$")]] = None
    left_out: list[_StoredId] = []  # cells of the matrix that were not selected
    audit: bool = False  # only the excluded tests ran
    exclusions: list[ExclusionResult] = []
    cells: list[CellResult]

    def digests(self) -> dict[str, dict[str, list[str]]]:
        """Map each digest's name and value to the tests that gave that value."""
        seen: dict[str, dict[str, list[str]]] = {}
        for cell in self.cells:
            for test in cell.tests:
                for name, value in cell.digests_of(test).items() if test.digests else ():
                    seen.setdefault(name, {}).setdefault(value, []).append(f"{cell.id} {test.id}")
        return seen

    def shared_digests(self) -> set[str]:
        """Return the names of the digests that more than one cell has."""
        counts = collections.Counter(name for cell in self.cells for name in cell.digest_names)
        return {name for name, count in counts.items() if count > 1}

    def differing_digests(self) -> dict[str, dict[str, list[str]]]:
        return {name: values for name, values in self.digests().items() if len(values) > 1}

    def judge(self) -> None:
        """Compute the verdicts of the cells and of the run."""
        differing = self.differing_digests()
        for cell in self.cells:
            cell.verdict = worst(["passed", *(verdict for verdict, _ in cell.findings(differing))])
        verdict = worst(cell.verdict for cell in self.cells)
        self.verdict = verdict if self.ended and not self.audit else worst([verdict, "incomplete"])

    def scrub(self, clean: Callable[[str], str]) -> None:
        for cell in self.cells:
            cell.scrub(clean)
        for exclusion in self.exclusions:
            exclusion.reason = clean(exclusion.reason)

    def to_json(self) -> Iterator[str]:
        yield json.dumps(self, default=_stored_keys) + "\n"

    def save(self, run_dir: Path) -> None:
        self.judge()
        write_atomically(run_dir / FILENAME, "".join(self.to_json()))


def _stored_keys(record: _Record | CellId) -> dict[str, Any] | str:
    if isinstance(record, CellId):
        return str(record)
    keys = {**vars(record), **(record.model_extra or {})}
    return {key: value for key, value in keys.items() if value or key not in _IF_SET}


def _compacted(cell: CellResult) -> CellResult:
    """Save memory by sharing test ids, and pydantic's sets of field names, between tests."""
    fields = set(CaseResult.model_fields)
    for test in cell.tests:
        vars(test)["id"] = sys.intern(test.id)
        if not test.model_extra:
            object.__setattr__(test, "__pydantic_fields_set__", fields)
    return cell


def _validated(document: Any) -> Results:
    """Validate cell by cell, so that a large run is never in memory twice."""
    cells: Any = document.get("cells") if isinstance(document, dict) else None
    gc.disable()  # it would walk the growing heap again and again, and find nothing
    try:
        for index, cell in enumerate(cells) if isinstance(cells, list) else ():
            with contextlib.suppress(ValidationError):  # validating the whole file reports it
                cells[index] = _compacted(CellResult.model_validate(cell))
        return Results.model_validate(document)
    finally:
        gc.enable()


def load_results(run_dir: Path) -> Results:
    """Read a run's results. A verdict is the worse of the stored and the recomputed one."""
    path = run_dir if run_dir.is_file() else run_dir / FILENAME
    advice = "Name the folder of a run."
    try:
        document = read_json(path)
        if isinstance(document, dict) and document.get("format", FORMAT) != FORMAT:
            found = document["format"]
            raise BadInput(f"{path}: format: {found!r} is not {FORMAT}.\nUpgrade fp8build.")
        results = _validated(document)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.\n{advice}") from None
    except ValueError as error:
        raise BadInput(f"{path}: {describe(error)}.\n{advice}") from None
    overall, stored = results.verdict, [cell.verdict for cell in results.cells]
    results.judge()
    for cell, verdict in zip(results.cells, stored):
        cell.verdict = worst([cell.verdict, verdict])
    results.verdict = worst([results.verdict, overall, *stored])
    return results
