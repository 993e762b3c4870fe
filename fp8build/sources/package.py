"""The package's source, and the reproducible tars that are made of it."""

from __future__ import annotations

import functools
import hashlib
import io
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fp8build.sources.diff import RecipePatch
from fp8build.sources.tree import SourceTree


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

    @functools.cached_property
    def content(self) -> bytes:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for path, file in sorted(self.files.items()):
                info = tarfile.TarInfo(f"{self.stem}/{path}")
                info.size, info.mode = len(file.content), 0o755 if file.executable else 0o644
                info.mtime = 946684800  # in 2000: a wheel cannot hold a date before 1980
                archive.addfile(info, io.BytesIO(file.content))
        return buffer.getvalue()

    @functools.cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


class RemoteSource(NamedTuple):
    project: str  # its name for pip
    # Given a folder and any locked checksum, puts its sdist there. None if it has only wheels.
    download: Callable[[Path, str | None], Path | None]
    source_url: str  # an expression for the easyconfig's source_urls


@dataclass(frozen=True)
class PackageSource:
    version: str
    description: str
    homepage: str
    files: SourceTree  # as its patches leave them
    tar: SourceTar  # all but the libraries, so that a change in it compiles none of them
    libraries: Mapping[str, SourceTar]
    remote: RemoteSource | None = None  # if its files must be fetched first
    dependency_patches: tuple[RecipePatch, ...] = ()  # for the wheels that it needs, once installed

    @property
    def patches(self) -> list[RecipePatch]:
        tars = [self.tar, *self.libraries.values()]
        return [*(patch for tar in tars for patch in tar.patches), *self.dependency_patches]
