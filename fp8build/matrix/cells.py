"""A validated matrix: its PyTorch entries, its nodes, and a cell for each pair that runs."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8build.host.cuda import Capability
from fp8build.host.module import Module
from fp8build.matrix.entries.base import PyTorchEntry
from fp8build.matrix.environment import Environment
from fp8build.matrix.schema import DRAIN_SECONDS, QUEUE_SECONDS, ExclusionTable, PackageTable
from fp8build.patches.catalog import load_catalog
from fp8build.results import CellId
from fp8build.sources.package import PackageSource
from fp8build.util.errors import BadInput
from fp8build.util.toml import Key, key_error
from fp8build.util.versions import parse_range


@dataclass(frozen=True)
class Node:
    name: str
    capability: Capability | None = None
    scheduler: str | None = None  # the key that holds its `options`; None for this host
    options: tuple[str, ...] = ()
    prefix: Path | None = None
    setup: tuple[str, ...] = ()
    queue_timeout: float = QUEUE_SECONDS
    drain_timeout: float = DRAIN_SECONDS


@dataclass(frozen=True)
class Cell:
    entry: PyTorchEntry
    node: Node

    @property
    def id(self) -> CellId:
        return CellId(self.entry.id, self.node.name)


@dataclass(frozen=True)
class Matrix:
    path: Path
    package: PackageTable
    source: PackageSource
    entries: tuple[PyTorchEntry, ...]
    cells: tuple[Cell, ...]
    exclusions: tuple[ExclusionTable, ...] = ()
    site: Path | None = None  # the site's matrix, if the nodes come from there
    extra_recipes: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return f"{self.package.name} {self.source.version}"

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def key_error(self, key: Key, message: str) -> BadInput:
        return key_error(self.path, key, message)

    def module_of(self, entry: PyTorchEntry) -> Module:
        return Module(self.package.name, self.source.version, entry.package_suffix, entry.toolchain)

    def environment(self, entry: PyTorchEntry) -> Environment:
        return Environment(self.package, dict(entry.env))

    def require_secrets(self, cells: Iterable[Cell]) -> None:
        """Raise BadInput if the caller lacks a variable that the matrix only names."""
        for environment in map(self.environment, entries_of(cells)):
            for name in (name for name in environment.from_caller if not os.environ.get(name)):
                message = f"{name} is not set.\nExport it before you start fp8build."
                raise self.key_error(["package", "secrets"], message)

    def checksum(self) -> str:
        """Return a checksum of the matrix, the source and all patches."""
        tars = [self.source.tar, *self.source.libraries.values()]
        patches = [patch for patch, _ in self.source.patches]
        patches += [listed.patch for listed in load_catalog(self.folder)]
        sums = "".join([*(tar.sha256 for tar in tars), *(patch.sha256 for patch in patches)])
        texts = b"".join(path.read_bytes() for path in (self.path, self.site) if path)
        return hashlib.sha256(texts + sums.encode()).hexdigest()

    def select(self, pytorch: Sequence[str] = (), nodes: Sequence[str] = ()) -> list[Cell]:
        """Return the cells that --pytorch and --node select. Each value must match a cell."""
        nodes = [canonical_name(name, [cell.node.name for cell in self.cells]) for name in nodes]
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
            wanted, ids = " with ".join(unmatched), ", ".join(str(cell.id) for cell in self.cells)
            raise BadInput(f"{self.path}: no cell for {wanted}.\nThe cells are {ids}.")
        return cells


def entries_of(cells: Iterable[Cell]) -> list[PyTorchEntry]:
    return list(dict.fromkeys(cell.entry for cell in cells))


def canonical_name(name: str, names: Sequence[str]) -> str:
    """Return the spelling in `names`, since nodes are named after GPUs and typed in any case."""
    alike = [other for other in names if other.lower() == name.lower()]
    return name if name in alike or not alike else alike[0]


def _matches(entry: PyTorchEntry, spec: str) -> bool:
    if spec in (entry.id, entry.version):
        return True
    with contextlib.suppress(ValueError):
        return entry.release in parse_range(spec)
    return False
