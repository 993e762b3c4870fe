"""A cell's events.jsonl: each thing that happened, appended as it happened."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fp8build.results import FAILING, CaseResult

FILENAME = "events.jsonl"


class EventLog:
    """Whoever reads the file comes to the same results, during the run or after a crash."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILENAME
        self.collected: dict[str, None] = {}
        self.results: dict[str, CaseResult] = {}
        self.tries: dict[str, int] = {}
        self.running: str | None = None
        self.code: int | None = None  # with which pytest said that it would end
        self._read = 0

    @property
    def tests(self) -> list[CaseResult]:
        names = {**self.collected, **self.results}
        return [self.results.get(name) or CaseResult(id=name, outcome="not-run") for name in names]

    def read(self) -> bool:
        """Takes in what is new, and says if there was any."""
        try:
            with self.path.open("rb") as file:
                file.seek(self._read)
                new = file.read()
        except FileNotFoundError:
            return False
        whole = new[: new.rfind(b"\n") + 1]  # the last line may still be being written
        self._read += len(whole)
        for line in whole.splitlines():
            try:
                event = json.loads(line)
            except ValueError:  # cut short by a kill or a full disk
                continue
            self._take(event)
        return bool(whole)

    def record(self, results: Iterable[CaseResult]) -> None:
        """For what pytest cannot say itself."""
        lines = [json.dumps({"event": "result", **result.model_dump()}) for result in results]
        with self.path.open("a") as file:
            file.write("".join(f"\n{line}" for line in lines) + "\n")
        self.read()

    def _take(self, event: dict[str, Any]) -> None:
        kind = event.pop("event")
        if kind == "collected":
            self.collected.update(dict.fromkeys(event["ids"]))
        elif kind == "start":
            self.running = event["id"]
        elif kind == "result":
            self._note(CaseResult(**event))
            self.running = None
        else:
            self.code = event["code"]

    def _note(self, result: CaseResult) -> None:
        first = self.results.get(result.id)
        self.tries[result.id] = self.tries.get(result.id, 0) + 1
        if first is None or first.outcome not in FAILING:
            self.results[result.id] = result
        elif result.outcome == "passed" and first.outcome != "flaky":
            message = f"It passed at try {self.tries[result.id]}. At first it was {first.outcome}:"
            first.outcome, first.message = "flaky", f"{message}\n{first.message}"
