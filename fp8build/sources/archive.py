"""Reads tar and zip archives in one pass, with bounded memory."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import lzma
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from fp8build.sources.tree import MAX_CONTENT, MAX_FILES, File, SourceTree, Spool, TreeLimits
from fp8build.util.errors import BadInput
from fp8build.util.files import BLOCK, TooLarge, blocks_of

_COMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}
_DAMAGED = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)
_DAMAGED_OR_ODD = (*_DAMAGED, ValueError, RuntimeError)  # such as a zip with a password
_MAX_LINKS, _MAX_PATH = 40, 4096  # as in Linux
_MAX_UNSTREAMED = 8 * 2**20


class DamagedArchive(BadInput):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is not a whole tar or zip archive.\nFetch or make it again.")


class Member(NamedTuple):
    name: str
    kind: Literal["file", "folder", "link", "hard link", "special"]
    file: File  # readable until the next member. A link's content is its target.


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Iterator[Member]]:
    """Yield the members of a tar or zip archive. Raise BadInput if it is damaged or too large."""
    with path.open("rb") as raw:
        start = raw.peek(8)
        packer = next((m for magic, m in _COMPRESSORS.items() if start.startswith(magic)), None)
        try:
            if start.startswith(b"PK") and zipfile.is_zipfile(raw):
                with zipfile.ZipFile(raw) as archive:
                    yield zip_members(archive, path)
            else:
                with packer.open(raw) if packer else raw as stream:
                    yield _tar_members(stream, path)
        except _DAMAGED_OR_ODD:
            raise DamagedArchive(path) from None


class _SmallReads:
    """A stream for tarfile, which reads a header whole however large it claims to be."""

    def __init__(self, stream: IO[bytes], path: Path) -> None:
        self._stream, self._path = stream, path
        self.seek, self.tell, self.seekable = stream.seek, stream.tell, stream.seekable

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 4 * BLOCK:
            raise TooLarge(f"{self._path}: a header", 4 * BLOCK)
        return self._stream.read(size)


def _tar_members(stream: IO[bytes], path: Path) -> Iterator[Member]:
    reader: Any = _SmallReads(stream, path)
    archive: Any = tarfile.TarFile(fileobj=reader)
    for number, info in enumerate(iter(archive.next, None)):
        archive.members.clear()  # or it keeps every header
        _check(path, number, info.name + info.linkname)
        if info.issym() or info.islnk():
            target = File(os.fsencode(info.linkname), False)
            yield Member(info.name, "link" if info.issym() else "hard link", target)
        elif info.isfile():
            read, label = partial(_read, archive.extractfile, info), f"{path}: {info.name}"
            yield Member(info.name, "file", File.streamed(read, info.size, _runs(info.mode), label))
        else:
            yield Member(info.name, "folder" if info.isdir() else "special", File(b"", False))


def zip_members(archive: zipfile.ZipFile, path: Path) -> Iterator[Member]:
    for number, info in enumerate(archive.infolist()):
        _check(path, number, info.filename)
        mode, label = info.external_attr >> 16, f"{path}: {info.filename}"
        # zipfile unpacks bzip2 and LZMA in one piece.
        if info.compress_type > zipfile.ZIP_DEFLATED and info.file_size > _MAX_UNSTREAMED:
            raise TooLarge(label, _MAX_UNSTREAMED, "Compress it with deflate, or use a tar.")
        file = File.streamed(partial(_read, archive.open, info), info.file_size, _runs(mode), label)
        if info.is_dir():
            yield Member(info.filename, "folder", file)
        else:
            yield Member(info.filename, "link" if stat.S_ISLNK(mode) else "file", file)


def _check(path: Path, number: int, name: str) -> None:
    if number >= MAX_FILES:
        raise TooLarge(path, f"{MAX_FILES:,} files")
    if len(name) > _MAX_PATH:
        raise TooLarge(f"{path}: the name {name[:40]}...", f"{_MAX_PATH} characters")


def _runs(mode: int) -> bool:
    return bool(mode & stat.S_IXUSR)


def _read(open_member: Callable[[Any], IO[bytes]], info: object) -> Iterator[bytes]:
    with open_member(info) as stream:
        yield from blocks_of(stream)


def in_memory(member: Member, so_far: Iterable[File]) -> File:
    """Return a copy of the member's file, if it fits into memory beside those `so_far`."""
    if member.file.size + sum(file.size for file in so_far) > MAX_CONTENT:
        raise TooLarge(member.file.label, MAX_CONTENT)
    return File(member.file.content, member.file.executable)


def read_archive(path: Path) -> SourceTree:
    """Return an archive's files, with links followed, and without its single top folder."""
    layout, limits, spool = _Layout(path), TreeLimits(path), Spool()
    with open_archive(path) as members:
        for name, kind, file in members:
            limits.count(name, file.size)
            if kind == "file":
                layout.add(name, spool.add(file.blocks(), file.executable, file.label))
            elif kind == "folder":
                layout.add(name, {})
            elif kind != "special":
                layout.add_link(name, file, from_top=kind == "hard link")
    files = layout.files()
    tops = {name.partition("/")[0] for name in files}
    is_wrapped = len(tops) == 1 and min(tops) not in files
    return {name.partition("/")[2]: file for name, file in files.items()} if is_wrapped else files


class _Link(NamedTuple):
    name: str
    target: str
    from_top: bool


_Folder = dict[str, Any]  # each value is a File, a _Link or a _Folder


class _Layout:
    """The folders, files and links of an archive, as they would be unpacked."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._top: _Folder = {}

    def _error(self, cause: str) -> BadInput:
        return BadInput(f"{self._path} holds {cause}.\nCorrect that, and make the archive again.")

    def add_link(self, name: str, target: File, *, from_top: bool) -> None:
        if target.size > _MAX_PATH:
            raise TooLarge(target.label, f"{_MAX_PATH} characters for a link")
        self.add(name, _Link(name, os.fsdecode(target.content), from_top))

    def add(self, name: str, node: File | _Link | _Folder) -> None:
        *above, last = parts = os.path.normpath(name).split("/")
        if parts[0] in ("", ".."):
            raise self._error(f"{name}, which lies outside it")
        if last == "." or ".git" in parts:  # a repository's settings may hold a token
            return
        folder = self._top
        for part in above:
            folder = folder.setdefault(part, {})
            if not isinstance(folder, dict):
                raise self._error(f"{name} inside {part}, which is no folder")
        if isinstance(folder.setdefault(last, node), dict) != isinstance(node, dict):
            raise self._error(f"{name} both as a folder and as a file")
        if not isinstance(node, dict):
            folder[last] = node  # the last of one name wins

    def files(self) -> dict[str, File]:
        files, limits = {}, TreeLimits(self._path)
        # Each item has a name, the folders that it lies in, and those that were visited on the way.
        todo: list[tuple[str, list[Any], tuple[int, ...]]] = [("", [self._top], ())]
        while todo:
            name, (*folders, node), visited = todo.pop()
            if isinstance(node, _Link):
                *folders, node = self._follow(node, folders, [])
            limits.count(name, node.size if isinstance(node, File) else 0)
            if isinstance(node, File):
                files[name] = node
            elif id(node) in visited:
                raise self._error(f"{name}, a link to a folder that contains it")
            else:
                start, visited = f"{name}/" if name else "", (*visited, id(node))
                todo += [(start + n, [*folders, node, inner], visited) for n, inner in node.items()]
        return files

    def _follow(self, link: _Link, folders: list[Any], followed: list[_Link]) -> list[Any]:
        """Return the file or folder that the link leads to, after the folders that it lies in."""
        described = f"{link.name}, a link to {link.target}, which"
        followed.append(link)
        if len(followed) > _MAX_LINKS:
            raise self._error(f"{described} leads in a circle")
        if link.target.startswith("/"):
            raise self._error(f"{described} lies outside it")
        trail = folders[:1] if link.from_top else list(folders)
        for part in link.target.split("/"):
            if not (isinstance(trail[-1], dict) and (part in trail[-1] or part in ("", ".", ".."))):
                raise self._error(f"{described} leads to no file in it")
            if part == "..":
                trail.pop()
                if not trail:
                    raise self._error(f"{described} lies outside it")
            elif isinstance(node := trail[-1].get(part), _Link):
                trail = self._follow(node, trail, followed)
            elif node is not None:
                trail.append(node)
        return trail
