"""A checked matrix: its PyTorch entries, its nodes, and the cells where they meet."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8build.host.cuda import Capability
from fp8build.host.interpreter import Interpreter
from fp8build.host.module import Module, Toolchain
from fp8build.matrix.schema import (
    DRAIN_SECONDS,
    QUEUE_SECONDS,
    ExclusionTable,
    Origin,
    PackageTable,
)
from fp8build.sources.package import PackageSource
from fp8build.util.errors import BadInput
from fp8build.util.toml import Key, mistake
from fp8build.util.versions import parse_range


@dataclass(frozen=True)
class PyTorchEntry:
    """One [[pytorch]] table."""

    index: int
    name: str | None
    version: str
    python: str  # "" for an easyconfig, whose lock tells
    cuda: str | None
    capabilities: tuple[Capability, ...]  # to build for; none without a toolkit
    interpreter: Interpreter | None
    hotfix: bool = False
    build: str | None = None  # the build string of a package from conda-forge
    toolchain: Toolchain | None = None
    easyconfig: Path | None = None  # a bare name is looked for on the robot path
    easybuild: str | None = None
    env: tuple[tuple[str, str], ...] = ()

    @property
    def origin(self) -> Origin:
        if self.interpreter:
            return "interpreter"
        return "easyconfig" if self.easyconfig else "conda" if self.build else "wheel"

    @property
    def id(self) -> str:
        return self.name or self.release

    @property
    def release(self) -> str:
        """The version without a local part such as "+cpu"."""
        return self.version.partition("+")[0]

    @property
    def module(self) -> Module:
        if self.easyconfig and (module := Module.of_easyconfig(self.easyconfig.name)):
            return module
        suffix = self.name or {"interpreter": "env", "conda": "conda"}.get(self.origin, "whl")
        return Module("PyTorch", self.release, f"-{suffix}", self.toolchain)

    @property
    def hotfix_module(self) -> Module:
        return Module("PyTorch-hotfix", self.release, self.module.suffix)

    @property
    def cuda_suffix(self) -> str:
        """An easyconfig's names its toolkit in full, as upstream's recipes do."""
        if self.easyconfig and (match := re.search(r"-CUDA-[\d.]+", self.module.suffix)):
            return match[0]
        return f"-CUDA-{self.cuda}" if self.cuda else ""


@dataclass(frozen=True)
class Node:
    name: str
    capability: Capability | None
    sbatch: tuple[str, ...] | None
    prefix: Path | None = None
    setup: tuple[str, ...] = ()
    queue_timeout: float = QUEUE_SECONDS
    drain_timeout: float = DRAIN_SECONDS


@dataclass(frozen=True)
class Cell:
    entry: PyTorchEntry
    node: Node

    @property
    def id(self) -> str:
        return f"{self.entry.id}@{self.node.name}"


@dataclass(frozen=True)
class Matrix:
    path: Path
    package: PackageTable
    source: PackageSource
    entries: tuple[PyTorchEntry, ...]
    cells: tuple[Cell, ...]
    exclusions: tuple[ExclusionTable, ...] = ()
    site: Path | None = None  # another matrix, from which the nodes are

    @property
    def title(self) -> str:
        return f"{self.package.name} {self.source.version}"

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def mistake(self, key: Key, message: str) -> BadInput:
        return mistake(self.path, key, message)

    def module_of(self, entry: PyTorchEntry) -> Module:
        kind = entry.module.suffix
        kind = kind.replace(entry.cuda_suffix, "") if entry.easyconfig else kind
        suffix = f"-PyTorch-{entry.release}{kind}{entry.cuda_suffix}"
        return Module(self.package.name, self.source.version, suffix, entry.toolchain)

    def select(self, pytorch: Sequence[str] = (), nodes: Sequence[str] = ()) -> list[Cell]:
        """The cells that one of `pytorch` and one of `nodes` match. Each must match a cell."""
        nodes = [spelled_as_in(name, [cell.node.name for cell in self.cells]) for name in nodes]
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


def spelled_as_in(name: str, names: Sequence[str]) -> str:
    """A node is often called after its GPU, which people type in any case."""
    alike = [one for one in names if one.lower() == name.lower()]
    return name if name in alike or not alike else alike[0]


def _matches(entry: PyTorchEntry, spec: str) -> bool:
    if spec in (entry.id, entry.version):
        return True
    with contextlib.suppress(ValueError):
        return entry.release in parse_range(spec)
    return False
