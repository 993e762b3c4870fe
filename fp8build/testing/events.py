"""A cell's events.jsonl, to which each test event is appended as it happens."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fp8build.results import FAILING, CaseResult
from fp8build.util.files import naming

FILENAME = "events.jsonl"


class EventLog:
    """The results that follow from the file, the same during a run and after a crash."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILENAME
        self.collected: dict[str, None] = {}
        self.deselected: dict[str, None] = {}  # by the project's settings or by `tests`
        self.results: dict[str, CaseResult] = {}
        self.tries: dict[str, int] = {}
        self.running: str | None = None
        self.collecting: str | None = None  # the file that is being imported
        self.code: int | None = None  # the exit code that pytest reported
        self._read = 0

    @property
    def tests(self) -> list[CaseResult]:
        names = {**self.collected, **self.results}
        return [self.results.get(name) or CaseResult(id=name, outcome="not-run") for name in names]

    def read(self) -> bool:
        """Read the new events, and return whether there were any."""
        try:
            with self.path.open("rb") as file:
                file.seek(self._read)
                new = file.read()
        except FileNotFoundError:
            return False
        complete = new[: new.rfind(b"\n") + 1]  # the last line may still be being written
        self._read += len(complete)
        for line in complete.splitlines():
            try:
                event = json.loads(line)
            except ValueError:  # cut short by a kill or a full disk
                continue
            self._handle(event)
        return bool(complete)

    def record(self, results: Iterable[CaseResult]) -> None:
        """Append results that pytest cannot report itself, such as a crash."""
        lines = [json.dumps({"event": "result", **result.model_dump()}) for result in results]
        with naming(self.path), self.path.open("a") as file:
            file.write("".join(f"\n{line}" for line in lines) + "\n")
        self.read()

    def _handle(self, event: dict[str, Any]) -> None:
        kind = event.pop("event")
        if kind == "collected":
            self.collected.update(dict.fromkeys(event["ids"]))
        elif kind == "deselected":
            self.deselected.update(dict.fromkeys(event["ids"]))
        elif kind == "collecting":
            self.collecting = event["id"]
        elif kind == "start":
            self.running = event["id"]
        elif kind == "result":
            self._add_result(CaseResult(**event))
            self.running = None
        else:
            self.code = event["code"]

    def _add_result(self, result: CaseResult) -> None:
        first = self.results.get(result.id)
        self.tries[result.id] = self.tries.get(result.id, 0) + 1
        if first is None or first.outcome not in FAILING:
            self.results[result.id] = result
        elif result.outcome == "passed" and first.outcome != "flaky":
            message = f"It passed at try {self.tries[result.id]}. At first it was {first.outcome}:"
            first.outcome, first.message = "flaky", f"{message}\n{first.message}"
