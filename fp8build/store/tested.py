"""The runs of a prefix in brief, and the last test of each build on each node."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Optional

from pydantic import BaseModel

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.results import Verdict
from fp8build.store.builds import BuildStore, Installation
from fp8build.store.ledger import folder_of
from fp8build.util.records import read_record, write_record


class CellRecord(BaseModel):
    module: Module
    node: str
    verdict: Verdict
    tests: str  # the counts of their outcomes
    revision: Optional[str] = None
    gpu: Optional[str] = None  # if one ran
    driver: Optional[str] = None
    held_back: Optional[str] = None
    ratios: dict[str, float] = {}


class RunRecord(BaseModel):
    """The cells of a run that belong to one prefix."""

    id: str  # sorts by time
    date: str
    folder: Path
    verdict: Verdict
    cells: list[CellRecord]


class LastTest(BaseModel):
    run: str
    date: str
    host: Optional[str]
    cell: CellRecord
    installations: list[Installation]  # as they were loaded, the package last
    torch_files: dict[str, Optional[str]] = {}  # a stamp of each that may change under its module


def stamp(path: str) -> str | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return f"{status.st_size} {int(status.st_mtime)}"
    return None


def record(prefix: Prefix, run: RunRecord, tests: Iterable[LastTest]) -> None:
    for test in tests:
        node, installed = test.cell.node, test.installations[-1]
        paths = [folder_of(prefix, installed) / f"{node}.json"]
        paths += [prefix.history / "nodes" / f"{node}.json"] * bool(test.cell.driver)
        for path in paths:
            if (known := read_record(path, LastTest)) is None or known.run <= test.run:
                write_record(path, test)
    write_record(prefix.history / "runs" / f"{run.id}.json", run)


def runs(prefix: Prefix) -> Iterator[RunRecord]:
    """Yield them, the newest first."""
    paths = sorted((prefix.history / "runs").glob("*.json"), reverse=True)
    return filter(None, (read_record(path, RunRecord) for path in paths))


def last_tests(prefix: Prefix, installed: Installation) -> list[LastTest]:
    paths = sorted(folder_of(prefix, installed).glob("*.json"))
    return list(filter(None, (read_record(path, LastTest) for path in paths)))


def last_on_node(prefix: Prefix, node: str) -> LastTest | None:
    """Return the latest test of any build that has seen the node's driver."""
    return read_record(prefix.history / "nodes" / f"{node}.json", LastTest)


def known_modules(prefix: Prefix) -> set[Module]:
    """Return those that fp8build has built or tested here."""
    modules = {build.record.module for build in BuildStore(prefix).builds()}
    names = set(map(str, modules))
    for folder in (prefix.history / "builds").glob("*/*"):
        files = () if f"{folder.parent.name}/{folder.name}" in names else folder.glob("*/*.json")
        tests = (read_record(file, LastTest) for file in itertools.islice(files, 1))
        modules.update(test.cell.module for test in tests if test)
    return modules
