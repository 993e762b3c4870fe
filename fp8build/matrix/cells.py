"""A checked matrix: its PyTorch entries, its nodes, and the cells where they meet."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8build.cuda import Capability
from fp8build.errors import BadInput
from fp8build.host.interpreter import Interpreter
from fp8build.matrix.parse import Key, mistake
from fp8build.matrix.schema import PackageTable, parse_range
from fp8build.module import Module
from fp8build.sources.package import PackageSource


@dataclass(frozen=True)
class Entry:
    """One [[pytorch]] table."""

    index: int
    name: str | None
    version: str
    python: str
    cuda: str | None
    capabilities: tuple[Capability, ...]  # to build for; none without a toolkit
    interpreter: Interpreter | None  # None for wheels

    @property
    def id(self) -> str:
        return self.name or self.release

    @property
    def release(self) -> str:
        """The version without a local part such as "+cpu"."""
        return self.version.partition("+")[0]

    @property
    def module(self) -> Module:
        suffix = self.name or ("env" if self.interpreter else "whl")
        return Module("PyTorch", self.release, f"-{suffix}")

    @property
    def cuda_suffix(self) -> str:
        return f"-CUDA-{self.cuda}" if self.cuda else ""


@dataclass(frozen=True)
class Node:
    name: str
    capability: Capability | None
    sbatch: tuple[str, ...] | None


@dataclass(frozen=True)
class Cell:
    entry: Entry
    node: Node

    @property
    def id(self) -> str:
        return f"{self.entry.id}@{self.node.name}"


@dataclass(frozen=True)
class Matrix:
    path: Path
    package: PackageTable
    source: PackageSource
    entries: tuple[Entry, ...]
    cells: tuple[Cell, ...]

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def mistake(self, key: Key, message: str) -> BadInput:
        return mistake(self.path, key, message)

    def module_of(self, entry: Entry) -> Module:
        suffix = f"-PyTorch-{entry.module.full_version}{entry.cuda_suffix}"
        return Module(self.package.name, self.source.version, suffix)

    def select(self, pytorch: Sequence[str] = (), nodes: Sequence[str] = ()) -> list[Cell]:
        """The cells that one of `pytorch` and one of `nodes` match. Each must match a cell."""
        cells = [
            cell
            for cell in self.cells
            if (not pytorch or any(_matches(cell.entry, spec) for spec in pytorch))
            and (not nodes or cell.node.name in nodes)
        ]
        unmatched = [
            *(f"--pytorch {s}" for s in pytorch if not any(_matches(c.entry, s) for c in cells)),
            *(f"--node {name}" for name in nodes if all(c.node.name != name for c in cells)),
        ]
        if unmatched:
            raise BadInput(
                f"{self.path}: no cell for {' with '.join(unmatched)}.\n"
                f"The cells are {', '.join(cell.id for cell in self.cells)}."
            )
        return cells


def _matches(entry: Entry, spec: str) -> bool:
    if spec in (entry.id, entry.version):
        return True
    with contextlib.suppress(ValueError):
        return entry.release in parse_range(spec)
    return False
