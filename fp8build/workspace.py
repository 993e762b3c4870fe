"""A matrix together with a prefix: what every stage starts from."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from fp8build.build.site_modules import Base
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import Python, Tool, ToolRequirement, module_tool
from fp8build.host.tools import HostTools
from fp8build.matrix.cells import Cell, Matrix, Node, PyTorchEntry
from fp8build.patches.package import require_fit
from fp8build.patches.releases import Releases
from fp8build.recipes.stack import Stack
from fp8build.sources import conda, pypi, wheels
from fp8build.sources.locks import (
    CondaLock,
    LockFile,
    PackageLock,
    ToolchainLock,
    WheelLock,
    lock_name,
    read_lock,
)
from fp8build.sources.tree import SourceTree
from fp8build.util import data
from fp8build.util.errors import BadInput, Unavailable
from fp8build.util.files import write_atomically


@dataclass(frozen=True)
class Wanted:
    """A lock that an entry needs."""

    field: Literal["base", "lock", "conda", "package"]  # of its Stack
    name: str
    model: type[LockFile]


class Workspace:
    def __init__(self, matrix: Matrix, prefix: Prefix, *, offline: bool = False) -> None:
        self.matrix = matrix
        self.prefix = prefix
        self.offline = offline
        self.host = HostTools(prefix)
        self.releases = Releases(prefix, offline=offline)
        self._stacks: dict[int, Stack] = {}
        self._bases: dict[int, Base] = {}

    def for_node(self, node: Node) -> Workspace:
        prefix = self.prefix.for_node(node.prefix) if node.prefix else self.prefix
        return (
            self if prefix is self.prefix else Workspace(self.matrix, prefix, offline=self.offline)
        )

    def provide(self, need: ToolRequirement) -> Tool:
        return self.host.provide(need, offline=self.offline)

    def lmod(self) -> Tool:
        """Or Environment Modules, if that is the prefix's tool."""
        return self.host.require(module_tool(self.prefix.naming))

    def base(self, entry: PyTorchEntry) -> Base:
        if entry.index not in self._bases:
            base = Base(self.matrix, entry, self.prefix, self.host, offline=self.offline)
            self._bases[entry.index] = base
        return self._bases[entry.index]

    def known_stack(self, entry: PyTorchEntry) -> Stack | None:
        """None if one of the entry's locks is not made yet."""
        return (
            None if entry.index not in self._stacks and self.unlocked(entry) else self.stack(entry)
        )

    def stack(self, entry: PyTorchEntry) -> Stack:
        """Makes the locks that are missing, which downloads. Then the prefix must be locked."""
        if entry.index not in self._stacks:
            stack = Stack(self.matrix, entry, None, self.releases)
            for wanted in self.locks_of(entry):
                lock = self._find(wanted) or self._make(wanted, stack)
                stack = replace(stack, **{wanted.field: lock})  # type: ignore[arg-type]
            self._stacks[entry.index] = stack
        return self._stacks[entry.index]

    def package_files(self, entry: PyTorchEntry) -> SourceTree | None:
        """Those of a package from an index, once it is fetched, as its patches leave them."""
        stack = self.stack(entry)
        archive = stack.package and stack.package.archive
        if not archive:
            return None
        files = pypi.files_of(archive, self.prefix.sources / stack.module.folder)
        return files and require_fit(self.matrix.source.tar.patches, files, archive.filename)

    def locks_of(self, entry: PyTorchEntry) -> Iterator[Wanted]:
        """Each after those that its making needs."""
        matrix, name = self.matrix, lock_name(entry.version, entry.python)
        if entry.easyconfig:
            yield Wanted("base", f"{entry.module.stem}.json", ToolchainLock)
        elif entry.toolchain:
            yield Wanted("base", f"{entry.toolchain}-Python-{entry.python}.json", ToolchainLock)
        if entry.origin == "wheel":
            yield Wanted("lock", name, WheelLock)
        if entry.build:
            build = re.sub(r"\*", "-", entry.build.rstrip("*"))
            yield Wanted("conda", f"conda-{build}-{name}", CondaLock)
        if matrix.source.project or matrix.package.dependencies:
            python = f"-cp{entry.python.replace('.', '')}" if entry.python else ""
            stem = matrix.module_of(entry).stem
            yield Wanted("package", f"{stem}{python}-{platform.machine()}.json", PackageLock)

    def unlocked(self, entry: PyTorchEntry) -> list[str]:
        """The names of the locks that the entry lacks."""
        return [wanted.name for wanted in self.locks_of(entry) if self._find(wanted) is None]

    def _find(self, wanted: Wanted) -> LockFile | None:
        for path in filter(Path.exists, self._lock_paths(wanted.name)):
            lock = read_lock(wanted.model, path)
            if isinstance(lock, WheelLock) and lock.torch is None:
                raise BadInput(f"{path}: it has no torch.\nDelete the file to lock anew.")
            asked = tuple(self.matrix.package.dependencies)
            if not isinstance(lock, PackageLock) or lock.dependencies == asked:
                return lock
        return None

    def _make(self, wanted: Wanted, stack: Stack) -> LockFile:
        entry, path, sources = stack.entry, self._lock_paths(wanted.name)[-1], self.prefix.sources
        lock: LockFile
        if wanted.field == "base":
            lock = self.base(entry).survey()
        elif self.offline:
            raise Unavailable(
                f"There is no lock {path.name}.\nRun fp8build fetch where there is a network."
            )
        elif entry.build and wanted.field == "conda":
            folders = sources / entry.module.folder, self.prefix.state / "host/.cache/index"
            lock = conda.resolve(entry.version, entry.python, entry.build, *folders)
        else:
            python = (entry.interpreter or self.provide(Python(stack.python_minor))).program
            if wanted.field == "lock":
                lock = wheels.resolve(entry.version, python, sources / entry.module.folder)
            else:
                asked = self.matrix.source, self.matrix.package.dependencies, stack.provided
                lock = pypi.resolve(*asked, python, sources / stack.module.folder)
        write_atomically(path, lock.text())
        return lock

    def _lock_paths(self, name: str) -> list[Path]:
        trees = filter(None, [self.prefix.parent, self.prefix])
        made = [(tree.shared_state or tree.state) / "locks" for tree in trees]
        return [folder / name for folder in (self.matrix.folder / "locks", data.LOCKS, *made)]


def entries_of(cells: Iterable[Cell]) -> list[PyTorchEntry]:
    return list({cell.entry.index: cell.entry for cell in cells}.values())
