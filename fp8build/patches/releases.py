"""Reads files of any PyTorch release, with the smallest download that has them."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.torch_releases import KNOWN
from fp8build.patches import debian, remote
from fp8build.patches.snapshot import Archive, Folder, Snapshot, is_python, open_source
from fp8build.util.errors import BadInput, Unavailable
from fp8build.util.files import is_writable, write_atomically
from fp8build.util.versions import parse_range


def to_try(range: SpecifierSet, more: Iterable[str] = ()) -> list[str]:
    """Return the last of each minor release and of `more` in `range`, and its neighbours."""
    more = set(more)
    releases = sorted({*KNOWN, *more}, key=Version)
    inside = [release for release in releases if release in range]
    chosen = {*{_minor(release): release for release in inside}.values(), *(more & set(inside))}
    for pair in zip(releases, releases[1:]):
        if (pair[0] in range) != (pair[1] in range):
            chosen.update(release for release in pair if release not in range)
    return sorted(chosen, key=Version)


def matching(specs: Sequence[str], entries: Mapping[str, str]) -> list[str]:
    """Return the releases for --pytorch: an entry's, an exact one, or the last of each minor."""
    found = set()
    for spec in specs:
        if spec in entries or re.fullmatch(r"\d+\.\d+\.\d+", spec):
            found.add(entries.get(spec, spec))
            continue
        try:
            range = parse_range(spec)
        except ValueError as error:
            raise BadInput(f"--pytorch: {error}\nWrite, for example: --pytorch 1.13") from None
        inside = [release for release in to_try(range, entries.values()) if release in range]
        if not inside:
            advice = "Give one in full, such as 2.7.1."
            raise BadInput(f"--pytorch {spec} matches no release.\n{advice}")
        found.update(inside)
    return list(found)


def of_same_minor(release: str) -> list[str]:
    """Return it and the others of its minor release. A build of 1.13.1 may report 1.13.0."""
    others = [known for known in reversed(KNOWN) if _minor(known) == _minor(release)]
    return list(dict.fromkeys([release, *others]))


def _minor(release: str) -> tuple[int, ...]:
    return Version(release).release[:2]


class Releases:
    def __init__(self, prefix: Prefix, *, offline: bool, sources: Sequence[Path] = ()) -> None:
        """Read releases from the prefix's source path or the network, after trying `sources`."""
        self.folder = prefix.sources / Module("PyTorch", "").folder
        self._top = prefix.sources
        self._offline = offline
        self._sources = list(map(open_source, sources))
        self._index = remote.TorchIndex()
        self._lock = threading.Lock()

    def read(self, releases: Sequence[str], paths: Collection[str]) -> Snapshot:
        """Read `paths` from any of `releases`. Raise Unavailable, listing what was tried."""
        for source in self._sources:
            if (snapshot := source.read(paths)).version in (*releases, None):
                return snapshot
        for release in releases:
            if found := self._read_local(release, paths):
                return found
        causes = ["--offline is set"] if self._offline else []
        for download in () if self._offline else self._downloads(releases, paths):
            try:
                return download()
            except Unavailable as error:
                causes.append(str(error))
        tried = "; ".join(dict.fromkeys(causes))
        advice = f"Put pytorch-v{releases[0]}.tar.gz into {self.folder}."
        raise Unavailable(f"There is no source of PyTorch {releases[0]}: {tried}.\n{advice}")

    def _read_local(self, release: str, paths: Collection[str]) -> Snapshot | None:
        version = re.escape(release)
        patterns = [rf"pytorch[-_]v?{version}([+-].*)?(\.orig)?\.(tar(\.\w+)?|tgz|zip)"]
        if all(map(is_python, paths)):
            patterns.insert(0, rf"torch-{version}[+-].*\.whl")
        folders = (self.folder, self._top / "PyTorch", self._top)
        there = [path for folder in folders for path in sorted(folder.glob("*torch*"))]
        for pattern in patterns:
            for path in there:
                if re.fullmatch(pattern, path.name, re.IGNORECASE):
                    return Archive(path).read(paths)
        cache = self._cache_folder(release)
        is_cached = all((cache / path).is_file() for path in paths)
        return Folder(cache).read(paths) if is_cached else None

    def _cache_folder(self, release: str) -> Path:
        return self.folder / "files" / release

    def _downloads(
        self, releases: Sequence[str], paths: Collection[str]
    ) -> Iterator[Callable[[], Snapshot]]:
        if all(map(is_python, paths)):
            yield lambda: self._index.read_wheel(releases[0], paths)
        yield lambda: self._from_repository(releases[0], paths)
        if release := next((known for known in releases if known in debian.SUITES), None):
            yield lambda: self._from_debian(release, paths)

    def _from_repository(self, release: str, paths: Collection[str]) -> Snapshot:
        snapshot = remote.read_repository(release, paths)
        with self._lock:
            for path, file in snapshot.files.items() if is_writable(self.folder) else ():
                write_atomically(self._cache_folder(release) / path, file.content)
        return snapshot

    def _from_debian(self, release: str, paths: Collection[str]) -> Snapshot:
        with self._lock:
            local = self._read_local(release, paths)
            return local or Archive(debian.fetch(release, self.folder)).read(paths)
