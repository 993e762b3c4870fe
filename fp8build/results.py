"""results.json, and the verdicts that follow from it."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Optional

from pydantic import BaseModel, ConfigDict, ValidationError

from fp8build.errors import BadInput
from fp8build.files import write_atomically

FORMAT = 1
FILENAME = "results.json"

Verdict = Literal["passed", "incomplete", "failed"]
Outcome = Literal[
    "passed", "skipped", "xfailed", "excluded", "not-run", "failed", "timeout", "crashed", "flaky"
]
FAILING: tuple[Outcome, ...] = ("failed", "timeout", "crashed", "flaky")
EXIT_CODES: dict[Verdict, int] = {"passed": 0, "failed": 1, "incomplete": 3}


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Of none, "incomplete": nothing has passed."""
    order: list[Verdict] = ["passed", "incomplete", "failed"]
    return max(verdicts, key=order.index, default=order[1])


class _Record(BaseModel):
    model_config = ConfigDict(extra="allow")  # what a later release adds is kept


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
    error: Optional[str] = None
    log: Optional[str] = None

    @property
    def verdict(self) -> Verdict:
        if self.status == "failed":
            return "failed"
        return "incomplete" if self.status == "not-run" else "passed"


class Gpu(_Record):
    name: str
    capability: str
    tests_passed: int = 0  # of those that gpu_tests names


class CellResult(_Record):
    id: str
    verdict: Verdict = "incomplete"
    module: Optional[str] = None
    capability: Optional[str] = None  # that the node declares
    build: Optional[BuildResult] = None
    ended: bool = True
    processor: Optional[str] = None
    gpu: Optional[Gpu] = None
    no_gpu: Optional[str] = None  # why there is none
    error: Optional[str] = None  # why the tests did not start
    log: Optional[str] = None
    tests: list[CaseResult] = []

    @property
    def counts(self) -> collections.Counter[Outcome]:
        return collections.Counter(test.outcome for test in self.tests)

    @property
    def gpu_ran(self) -> bool:
        return bool(self.gpu and self.gpu.tests_passed)

    def findings(self, differing_digests: Iterable[str] = ()) -> list[tuple[Verdict, str]]:
        """Each reason why the cell has not passed."""
        if self.build and self.build.verdict != "passed":
            return [(self.build.verdict, self.build.error or "The build did not end well.")]
        found: list[tuple[Verdict, str]] = []
        counts = self.counts
        if failing := sum(counts[outcome] for outcome in FAILING):
            found.append(("failed", f"{failing} of {len(self.tests)} tests did not pass."))
        own = {name for test in self.tests for name in test.digests}
        if differing := own.intersection(differing_digests):
            found.append(("failed", f"{len(differing)} of its {len(own)} digests differ."))
        if self.error or not self.ended:
            return [*found, ("incomplete", self.error or "Its tests have not run to the end.")]
        if counts["not-run"]:
            found.append(("incomplete", f"{counts['not-run']} of its tests did not run."))
        if not counts["passed"] and not failing:
            found.append(("incomplete", "No test passed." if self.tests else "No test was found."))
        if self.capability and (unused := self._why_gpu_unused()):
            found.append(
                ("incomplete", f"The node declares capability {self.capability}, {unused}")
            )
        return found

    def _why_gpu_unused(self) -> str | None:
        if self.gpu is None:
            return f"but no GPU ran: {self.no_gpu or 'there was none'}."
        if self.gpu.capability != self.capability:
            return f"but its {self.gpu.name} has {self.gpu.capability}."
        return None if self.gpu_ran else "but none of the tests that gpu_tests names passed."


class Results(_Record):
    format: Literal[1]
    verdict: Verdict = "incomplete"
    package: Optional[str] = None
    started: Optional[str] = None
    ended: bool = True
    cells: list[CellResult]

    def digests(self) -> dict[str, dict[str, list[str]]]:
        """For each digest's name and each value that it had, the tests that gave that value."""
        seen: dict[str, dict[str, list[str]]] = {}
        for cell in self.cells:
            for test in cell.tests:
                for name, value in test.digests.items():
                    seen.setdefault(name, {}).setdefault(value, []).append(f"{cell.id} {test.id}")
        return seen

    def differing_digests(self) -> dict[str, dict[str, list[str]]]:
        return {name: values for name, values in self.digests().items() if len(values) > 1}

    def judge(self) -> None:
        """Sets the verdicts from the facts."""
        differing = self.differing_digests()
        for cell in self.cells:
            cell.verdict = worst(["passed", *(verdict for verdict, _ in cell.findings(differing))])
        verdict = worst(cell.verdict for cell in self.cells)
        self.verdict = verdict if self.ended else worst([verdict, "incomplete"])

    def text(self) -> str:
        return json.dumps(self.model_dump(), indent=1) + "\n"

    def save(self, run_dir: Path) -> None:
        self.judge()
        write_atomically(run_dir / FILENAME, self.text())


def load_results(run_dir: Path) -> Results:
    """A verdict is never better than the stored one, nor than the stored facts allow."""
    path = run_dir if run_dir.is_file() else run_dir / FILENAME
    way_out = "Name the folder of a run."
    try:
        document = json.loads(path.read_bytes())
        if isinstance(document, dict) and document.get("format", FORMAT) != FORMAT:
            found = document["format"]
            raise BadInput(f"{path}: format: {found!r} is not {FORMAT}.\nUpgrade fp8build.")
        results = Results.model_validate(document)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.\n{way_out}") from None
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"])) or "not results"
        raise BadInput(f"{path}: {key}: {detail['msg']}.\n{way_out}") from None
    except ValueError as error:
        raise BadInput(f"{path}: not JSON: {error}.\n{way_out}") from None
    overall, stored = results.verdict, [cell.verdict for cell in results.cells]
    results.judge()
    for cell, verdict in zip(results.cells, stored):
        cell.verdict = worst([cell.verdict, verdict])
    results.verdict = worst([results.verdict, overall, *stored])
    return results
