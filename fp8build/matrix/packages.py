"""The packages of a matrix, each with its source and the others that it requires."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fp8build.host.module import Module
from fp8build.matrix.entries.base import PyTorchEntry
from fp8build.matrix.environment import Environment
from fp8build.matrix.schema import MatrixFile, PackageTable
from fp8build.patches.package import patched, with_dependency_patches
from fp8build.sources.kinds import open_source
from fp8build.sources.metadata import Metadata
from fp8build.sources.package import PackageSource, SourceError, SourceRequest
from fp8build.util.errors import BadInput
from fp8build.util.toml import Key, key_error

# Modules that fp8build makes besides the packages' own.
_RESERVED = {"cmake", "cuda", "fp8build-tools", "gcc", "python", "pytorch", "pytorch-hotfix"}


@dataclass(frozen=True)
class Package:
    name: str
    index: int | None  # among several [[package]] tables
    path: Path = field(compare=False)  # of its matrix
    table: PackageTable = field(compare=False)
    source: PackageSource = field(compare=False, repr=False)
    metadata: Metadata = field(compare=False, repr=False)
    # All that it needs, also through others, in build order.
    requires: tuple[Package, ...] = field(compare=False, repr=False)

    @property
    def folder(self) -> Path:
        """The folder that its paths start from."""
        return self.path.absolute().parent

    @property
    def label(self) -> str | None:
        """Its part of a cell's id, which the only package of a matrix has none of."""
        return None if self.index is None else self.name

    @property
    def project(self) -> str:
        """Its canonical name for pip."""
        remote = self.source.remote
        return canonicalize_name((remote.project if remote else self.metadata.name) or self.name)

    @property
    def checksums(self) -> list[str]:
        """Those of its tars and patches."""
        tars = [self.source.tar, *self.source.libraries.values()]
        return [*(tar.sha256 for tar in tars), *(patch.sha256 for patch, _ in self.source.patches)]

    def key_error(self, key: Key, message: str) -> BadInput:
        return _key_error(self.path, self.index, key, message)

    def module(self, entry: PyTorchEntry) -> Module:
        return Module(self.name, self.source.version, entry.package_suffix, entry.toolchain)

    def environment(self, entry: PyTorchEntry) -> Environment:
        return Environment(self.table, dict(entry.env))


def load_packages(path: Path, file: MatrixFile) -> tuple[Package, ...]:
    """Return the packages in build order."""
    indexes: Sequence[int | None] = range(len(file.packages)) if file.packages[1:] else [None]
    tables = dict(zip(indexes, file.packages))
    _check_names(path, tables)
    needs = {index: _required(path, index, tables) for index in tables}
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        first, *others = (tables[index].name for index in circle)
        cause = f"{first} requires {', which requires '.join(others)}."
        advice = "Packages in a circle cannot be built. Remove one of these."
        raise _key_error(path, circle[0], ["requires"], f"{cause}\n{advice}") from None
    loaded: dict[int | None, Package] = {}
    for index in order:
        table, direct = tables[index], [loaded[other] for other in needs[index]]
        requires = dict.fromkeys(p for other in direct for p in (*other.requires, other))
        try:
            source, metadata = _open(path, table)
        except SourceError as error:
            raise _key_error(path, index, error.key, str(error)) from None
        loaded[index] = Package(table.name, index, path, table, source, metadata, tuple(requires))
    packages = tuple(loaded.values())
    for package in packages:
        needed = [*package.metadata.requirements, *map(Requirement, package.table.dependencies)]
        refuse_private_copies(package, packages, (requirement.name for requirement in needed))
    return packages


def _key_error(path: Path, index: int | None, key: Key, message: str) -> BadInput:
    return key_error(path, ["package", *([] if index is None else [index]), *key], message)


def _check_names(path: Path, tables: dict[int | None, PackageTable]) -> None:
    taken = {*_RESERVED, *(f"{table.name}-tests".lower() for table in tables.values())}
    for index, table in tables.items():
        named: list[tuple[Key, str]] = [(["name"], table.name)]
        named += [(["libraries", n, "name"], part.name) for n, part in enumerate(table.libraries)]
        for key, name in named:
            if name.lower() in taken:
                message = f"another module is called {name}.\nChoose another name."
                raise _key_error(path, index, key, message)
            taken.add(name.lower())


def _required(
    path: Path, index: int | None, tables: dict[int | None, PackageTable]
) -> list[int | None]:
    by_name = {table.name.lower(): other for other, table in tables.items()}
    for name in (name for name in tables[index].requires if name.lower() not in by_name):
        advice = "Give it a [[package]] table, or list a wheel under dependencies."
        raise _key_error(path, index, ["requires"], f"the matrix has no package {name}.\n{advice}")
    return [by_name[name.lower()] for name in tables[index].requires]


def _open(path: Path, table: PackageTable) -> tuple[PackageSource, Metadata]:
    libraries = {library.name: library.source for library in table.libraries}
    source = open_source(SourceRequest(table.name, table.source, table.version, libraries, path))
    source = patched(source, libraries, [path.parent / name for name in table.patches])
    metadata = Metadata(source.files)
    has_any = metadata.requirements or table.dependencies or source.is_remote
    if table.dependency_patches and not has_any:
        message = "the package has no dependencies.\nList them, or use the key patches."
        raise SourceError(message, "dependency_patches")
    paths = [path.parent / name for name in table.dependency_patches]
    return with_dependency_patches(source, paths), metadata


def refuse_private_copies(
    package: Package, packages: Sequence[Package], needed: Iterable[str]
) -> None:
    """Refuse to take another package of the matrix from the index, where it would shadow that."""
    names = set(map(canonicalize_name, needed))
    for other in packages:
        if other.project in names and other != package and other not in package.requires:
            cause = f"{package.name} needs {other.project}, which this matrix builds."
            raise package.key_error(["requires"], f'{cause}\nWrite requires = ["{other.name}"].')
