"""A validated matrix: its packages, PyTorch entries and nodes, and the cells that they make."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fp8build.host.arch import host_arch
from fp8build.host.cuda import Capability
from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.matrix.entries.base import PyTorchEntry
from fp8build.matrix.packages import Package
from fp8build.matrix.schema import DRAIN_SECONDS, QUEUE_SECONDS, ExclusionTable
from fp8build.patches.catalog import load_catalog
from fp8build.results import CellId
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
    arch: str = field(default_factory=host_arch)

    def prefix_in(self, main: Prefix) -> Prefix:
        return main.for_arch(self.arch).for_node(self.prefix)


@dataclass(frozen=True)
class Target:
    """One build: a package for an entry, on a processor architecture."""

    package: Package
    entry: PyTorchEntry
    arch: str

    @property
    def id(self) -> str:
        """Its name among those of one install prefix."""
        return str(CellId(self.entry.id, package=self.package.label))

    def __str__(self) -> str:
        return self.id + f" for {self.arch}" * (self.arch != host_arch())

    @property
    def module(self) -> Module:
        return self.package.module(self.entry)

    @property
    def requires(self) -> list[Target]:
        return [replace(self, package=package) for package in self.package.requires]


@dataclass(frozen=True)
class Cell:
    package: Package
    entry: PyTorchEntry
    node: Node

    @property
    def id(self) -> CellId:
        return CellId(self.entry.id, self.node.name, self.package.label)

    @property
    def target(self) -> Target:
        return Target(self.package, self.entry, self.node.arch)


@dataclass(frozen=True)
class Matrix:
    path: Path
    packages: tuple[Package, ...]  # in build order, as the cells are
    entries: tuple[PyTorchEntry, ...]
    nodes: tuple[Node, ...]
    cells: tuple[Cell, ...]
    exclusions: tuple[ExclusionTable, ...] = ()
    site: Path | None = None  # the site's matrix, if the nodes come from there
    extra_recipes: tuple[str, ...] = ()

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def key_error(self, key: Key, message: str) -> BadInput:
        return key_error(self.path, key, message)

    def checksum(self) -> str:
        """Return a checksum of the matrix, the sources and all patches."""
        listed = (listed.patch.sha256 for listed in load_catalog(self.folder))
        sums = "".join([*(s for package in self.packages for s in package.checksums), *listed])
        texts = b"".join(path.read_bytes() for path in (self.path, self.site) if path)
        return hashlib.sha256(texts + sums.encode()).hexdigest()

    def select(
        self, pytorch: Sequence[str] = (), nodes: Sequence[str] = (), packages: Sequence[str] = ()
    ) -> list[Cell]:
        """Return the cells that --pytorch, --node and --package select. Each must match a cell."""
        nodes = [canonical_name(name, [cell.node.name for cell in self.cells]) for name in nodes]
        packages = [canonical_name(n, [c.package.name for c in self.cells]) for n in packages]
        named = {cell.package for cell in self.cells if cell.package.name in packages}
        wanted = {needed for package in named for needed in (package, *package.requires)}
        cells = [
            cell
            for cell in self.cells
            if (not pytorch or any(_matches(cell.entry, spec) for spec in pytorch))
            and (not nodes or cell.node.name in nodes)
            and (not packages or cell.package in wanted)
        ]
        unmatched = [
            *(f"--pytorch {s}" for s in pytorch if not any(_matches(c.entry, s) for c in cells)),
            *(f"--node {name}" for name in nodes if all(c.node.name != name for c in cells)),
            *(f"--package {n}" for n in packages if all(c.package.name != n for c in cells)),
        ]
        if unmatched:
            asked, ids = " with ".join(unmatched), ", ".join(str(cell.id) for cell in self.cells)
            raise BadInput(f"{self.path}: no cell for {asked}.\nThe cells are {ids}.")
        return cells


def targets_of(cells: Iterable[Cell]) -> list[Target]:
    return list(dict.fromkeys(cell.target for cell in cells))


def require_secrets(cells: Iterable[Cell]) -> None:
    """Raise BadInput if the caller lacks a variable that the matrix only names."""
    for target in targets_of(cells):
        for name in target.package.environment(target.entry).from_caller:
            if not os.environ.get(name):
                message = f"{name} is not set.\nExport it before you start fp8build."
                raise target.package.key_error(["secrets"], message)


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
