"""Finds the lock files of an entry, and makes those that are missing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from fp8build.host import data
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix.cells import Matrix
from fp8build.sources.locks import LockFile, read_lock
from fp8build.util.errors import FETCH_FIRST, Unavailable
from fp8build.util.files import write_atomically

Lock = TypeVar("Lock", bound=LockFile)


@dataclass(frozen=True)
class LockSpec(Generic[Lock]):
    filename: str
    model: type[Lock]
    resolve: Callable[[HostTools], Lock]
    needs_network: bool = True
    # For a lock that depends on the matrix: whether a stored one still matches it.
    is_current: Callable[[Lock], bool] | None = None


class LockFolders:
    """The places of lock files: beside the matrix, in fp8build, and in the install prefix."""

    def __init__(self, matrix: Matrix, prefix: Prefix) -> None:
        made = [(p.shared_state or p.state) / "locks" for p in (prefix.parent, prefix) if p]
        self._folders = [matrix.folder / "locks", data.LOCKS, *made]
        self._read: dict[str, Any] = {}

    def paths(self, spec: LockSpec[Lock]) -> list[Path]:
        return list(filter(Path.exists, (folder / spec.filename for folder in self._folders)))

    def find(self, spec: LockSpec[Lock]) -> Lock | None:
        if self._read.get(spec.filename) is None:
            locks = (read_lock(spec.model, path) for path in self.paths(spec))
            self._read[spec.filename] = next(filter(spec.is_current, locks), None)
        found: Lock | None = self._read[spec.filename]
        return found

    def get(self, spec: LockSpec[Lock]) -> Lock:
        if lock := self.find(spec):
            return lock
        raise Unavailable(f"There is no lock {spec.filename}.\n{FETCH_FIRST}")

    def provide(self, spec: LockSpec[Lock], tools: HostTools) -> Lock:
        if not self.find(spec) and not (tools.offline and spec.needs_network):
            write_atomically(self._folders[-1] / spec.filename, spec.resolve(tools).text())
        return self.get(spec)
