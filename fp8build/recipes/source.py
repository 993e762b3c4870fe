"""A package's source as its lock pins it, wherever it comes from."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

from fp8build.host.module import Module
from fp8build.host.tools import HostTools
from fp8build.matrix.packages import Package
from fp8build.recipes.locks import LockFolders, LockSpec
from fp8build.sources import address, git
from fp8build.sources.locks import PackageLock, SourceLock
from fp8build.sources.package import RemoteSource
from fp8build.util.errors import Failed
from fp8build.util.records import fingerprint


@dataclass
class PinnedSource:
    package: Package
    module: Module
    locks: LockFolders

    @functools.cached_property
    def spec(self) -> LockSpec[SourceLock] | None:
        """Its lock, if it is at an address."""
        origin, stem = self.package.source.origin, self.package.source.tar.stem
        if origin is None:
            return None

        def resolve(tools: HostTools) -> SourceLock:
            return address.pin(origin, stem, tools.prefix.sources / self.module.folder)

        text = str(origin)
        name = f"{stem}-source-{fingerprint(text)[:8]}.json"  # two matrices may share a prefix
        return LockSpec(name, SourceLock, resolve, True, lambda lock: lock.source == text)

    @property
    def lock(self) -> SourceLock | None:
        return self.locks.get(self.spec) if self.spec else None

    @property
    def project(self) -> str:
        """The package's name for pip."""
        return (self.lock and self.lock.project) or self.package.project

    @property
    def remote(self) -> RemoteSource | None:
        """How the package's archive is fetched, unless its files are on this host."""
        origin, lock = self.package.source.origin, self.lock
        if origin and lock:
            return RemoteSource(self.project, lambda to, _: address.provide(origin, lock, to))
        return self.package.source.remote

    def check_origin(self) -> str | None:
        """Ask the server. Raise Failed if the tag has moved, and return a warning for a branch."""
        origin, spec = self.package.source.origin, self.spec
        if not (origin and spec and (lock := self.locks.find(spec))):
            return None
        if (moved := origin.moved(lock)) is None:
            return None
        (cause, is_expected), files = moved, " and ".join(map(str, self.locks.paths(spec)))
        message = f"{cause}\nTo take the new commit, delete {files}."
        if not is_expected:
            raise Failed(message)
        return message

    def revision(self, fetched: PackageLock | None) -> str:
        """Return its commit, or else a checksum of it."""
        if self.lock and self.lock.commit:
            return self.lock.commit
        if archive := fetched and fetched.archive:
            return f"sha256:{archive.sha256}"
        folder = self.package.folder / os.path.expanduser(self.package.table.source)
        return git.revision_of(folder) or f"files:{fingerprint(self.package.checksums)}"
