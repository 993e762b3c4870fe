"""A matrix together with a prefix: what every stage starts from."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from fp8build import data
from fp8build.errors import BadInput, Unavailable
from fp8build.files import write_atomically
from fp8build.host.needs import Lmod, Need, Python, Tool
from fp8build.host.tools import HostTools
from fp8build.matrix import Cell, Entry, Matrix
from fp8build.prefix import Prefix
from fp8build.recipes.stack import Stack
from fp8build.sources import wheels
from fp8build.sources.locks import lock_name, read_lock


class Workspace:
    def __init__(self, matrix: Matrix, prefix: Prefix, *, offline: bool = False) -> None:
        self.matrix = matrix
        self.prefix = prefix
        self.offline = offline
        self.host = HostTools(prefix)
        self._stacks: dict[int, Stack] = {}

    def provide(self, need: Need) -> Tool:
        return self.host.provide(need, offline=self.offline)

    def lmod(self) -> Tool:
        return self.host.require(Lmod())

    def known_stack(self, entry: Entry) -> Stack | None:
        """None if the entry's wheels have no lock yet."""
        if entry.index not in self._stacks:
            lock = None
            if not entry.interpreter:
                path = next((path for path in self._lock_paths(entry) if path.exists()), None)
                if path is None:
                    return None
                lock = read_lock(path)
                if lock.torch is None:
                    raise BadInput(f"{path}: it has no torch.\nDelete the file to lock anew.")
            self._stacks[entry.index] = Stack(self.matrix, entry, lock)
        return self._stacks[entry.index]

    def stack(self, entry: Entry) -> Stack:
        """Makes a lock if there is none, which downloads the wheels. The prefix must be locked."""
        if self.known_stack(entry) is None:
            path = self._lock_paths(entry)[-1]
            if self.offline:
                raise Unavailable(
                    f"There is no lock {path.name}.\nRun fp8build fetch where there is a network."
                )
            python = self.provide(Python(entry.python)).program
            lock = wheels.resolve(entry.version, python, self.prefix.sources / entry.module.folder)
            write_atomically(path, lock.text())
            self._stacks[entry.index] = Stack(self.matrix, entry, lock)
        return self._stacks[entry.index]

    def _lock_paths(self, entry: Entry) -> list[Path]:
        folders = (self.matrix.folder / "locks", data.LOCKS, self.prefix.state / "locks")
        return [folder / lock_name(entry.version, entry.python) for folder in folders]


def entries_of(cells: Iterable[Cell]) -> list[Entry]:
    return list({cell.entry.index: cell.entry for cell in cells}.values())
