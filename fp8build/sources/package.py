"""The package's source, and the reproducible tars that are made of it."""

from __future__ import annotations

import abc
import functools
import itertools
import tarfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fp8build.sources.diff import RecipePatch
from fp8build.sources.locks import SourceLock
from fp8build.sources.tree import SourceTree, checksum_of
from fp8build.util.files import sha256, write_blocks


class SourceError(ValueError):
    """An error at `key` in the [package] table."""

    def __init__(self, message: str, *key: str | int) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class SourceRequest:
    """What the [package] table says of the source."""

    name: str
    source: str
    version: str | None
    libraries: Mapping[str, str]  # the folder of each, by name
    matrix: Path


@dataclass(frozen=True, eq=False)
class SourceTar:
    """An uncompressed tar, since compressors do not give the same bytes everywhere."""

    stem: str
    files: SourceTree
    patches: tuple[RecipePatch, ...] = ()  # for the recipe to apply

    @property
    def filename(self) -> str:
        return f"{self.stem}.tar"

    def blocks(self) -> Iterator[bytes]:
        size = 0
        for path, file in sorted(self.files.items()):
            info = tarfile.TarInfo(f"{self.stem}/{path}")
            info.size, info.mode = file.size, 0o755 if file.executable else 0o644
            info.mtime = 946684800  # in 2000: a wheel cannot hold a date before 1980
            header, padding = info.tobuf(tarfile.GNU_FORMAT), -file.size % tarfile.BLOCKSIZE
            yield from itertools.chain([header], file.blocks(), [bytes(padding)])
            size += len(header) + file.size + padding
        end = 2 * tarfile.BLOCKSIZE
        yield bytes(end + -(size + end) % tarfile.RECORDSIZE)

    @functools.cached_property
    def sha256(self) -> str:
        return checksum_of(self.blocks())

    def write(self, folder: Path) -> None:
        path = folder / self.filename
        if not (path.is_file() and sha256(path) == self.sha256):
            write_blocks(path, self.blocks())


class RemoteSource(NamedTuple):
    project: str  # its name for pip
    # Given a folder and any locked checksum, puts its sdist there. None if it has only wheels.
    download: Callable[[Path, str | None], Path | None]


class Origin(abc.ABC):
    """A source at an address. sources/address.py pins and fetches it."""

    secrets: frozenset[str]  # of its address

    @abc.abstractmethod
    def __str__(self) -> str:
        """Return the source as the matrix has it, without a login."""

    @abc.abstractmethod
    def download(self, scratch: Path, lock: SourceLock | None) -> tuple[Path, dict[str, Any]]:
        """Put the archive into `scratch`, and return it with the keys that pin it."""

    @abc.abstractmethod
    def for_eb(self, lock: SourceLock) -> dict[str, Any]:
        """Return the keys that an easyconfig's source needs besides its file name."""

    def moved(self, lock: SourceLock) -> tuple[str, bool] | None:
        """Say how the address has moved since the lock, and whether that is to be expected."""
        return None


@dataclass(frozen=True)
class PackageSource:
    version: str
    description: str
    homepage: str
    files: SourceTree  # as its patches leave them
    tar: SourceTar  # all but the libraries, so that a change in it compiles none of them
    libraries: Mapping[str, SourceTar]
    remote: RemoteSource | None = None  # if it is on pip's index
    dependency_patches: tuple[RecipePatch, ...] = ()  # for the wheels that it needs, once installed
    origin: Origin | None = None  # if it is at an address

    @property
    def is_remote(self) -> bool:
        """Whether its files must be fetched first."""
        return bool(self.remote or self.origin)

    @property
    def patches(self) -> list[RecipePatch]:
        tars = [self.tar, *self.libraries.values()]
        return [*(patch for tar in tars for patch in tar.patches), *self.dependency_patches]
