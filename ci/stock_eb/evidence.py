"""What has been shown of each committed easyconfig. It holds while the easyconfig's text does."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from fp8build.recipes.generate import committed_recipes
from fp8build.recipes.stacks.base import Stack
from fp8build.store.sanity import checksum_of
from fp8build.util.files import write_atomically
from fp8build.util.records import fingerprint

PATH = Path(__file__).with_name("evidence.json")
Stage = Literal["resolved", "built", "tested"]


class Finding(BaseModel):
    recipes: str  # a checksum of the easyconfigs that it is about
    date: str
    detail: str


class Evidence(BaseModel):
    format: Literal[1] = 1
    findings: dict[str, dict[Stage, Finding]] = {}  # by the package's module

    @classmethod
    def read(cls) -> Evidence:
        return cls.model_validate_json(PATH.read_text())

    def save(self) -> None:
        write_atomically(PATH, self.model_dump_json(indent=1) + "\n")

    def of(self, stack: Stack, stage: Stage) -> Finding | None:
        finding = self.findings.get(str(stack.module), {}).get(stage)
        return finding if finding and finding.recipes == _checksum(stack) else None


def record(stack: Stack, stage: Stage, detail: str) -> None:
    evidence = Evidence.read()
    finding = Finding(recipes=_checksum(stack), date=str(datetime.date.today()), detail=detail)
    evidence.findings.setdefault(str(stack.module), {})[stage] = finding
    evidence.save()


def forget(stack: Stack, stages: Sequence[Stage]) -> None:
    """Call this before a check, so that its failure leaves no earlier success standing."""
    evidence = Evidence.read()
    for stage in stages:
        evidence.findings.get(str(stack.module), {}).pop(stage, None)
    evidence.save()


def _checksum(stack: Stack) -> str:
    return fingerprint([checksum_of(recipe.text) for recipe in committed_recipes(stack)])[:16]
