"""A source tree: the files of a folder or an archive, which are streamed and never held whole."""

from __future__ import annotations

import functools
import hashlib
import os
import stat
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from fp8build.sources.selection import select_files
from fp8build.util.errors import BadInput
from fp8build.util.files import BLOCK, TooLarge, blocks_of, naming
from fp8build.util.records import fingerprint

MAX_BYTES, MAX_FILES = 4 * 2**30, 250_000  # of a whole tree
MAX_CONTENT = 64 * 2**20  # of a file that is read into memory
_SPOOLED = 256 * 2**20  # of a folder's small files


class File:
    """A file's content, in memory or on disk, and whether it is executable."""

    __slots__ = ("_read", "executable", "label", "size")

    def __init__(self, content: bytes, executable: bool) -> None:
        self._read: Callable[[], Iterable[bytes]] = lambda: [content]
        self.size, self.executable, self.label = len(content), executable, "a file"

    @classmethod
    def streamed(
        cls, read: Callable[[], Iterable[bytes]], size: int, executable: bool, label: str
    ) -> File:
        """Return a file whose blocks `read` gives. `label` names it in errors."""
        file = cls(b"", executable)
        file._read, file.size, file.label = read, size, label
        return file

    @classmethod
    def at(cls, path: Path) -> File:
        """Return the file on disk. Reading it fails if it has changed since this call."""
        status = path.stat()
        read = functools.partial(_read_unchanged, str(path), status.st_size, status.st_mtime_ns)
        return cls.streamed(read, status.st_size, bool(status.st_mode & stat.S_IXUSR), str(path))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, File) or self.executable != other.executable:
            return False
        return checksum_of(self.blocks()) == checksum_of(other.blocks())

    def blocks(self) -> Iterable[bytes]:
        return self._read()

    @property
    def content(self) -> bytes:
        if self.size > MAX_CONTENT:
            raise TooLarge(self.label, MAX_CONTENT)
        return b"".join(self.blocks())


SourceTree = Mapping[str, File]  # by relative path


def _read_unchanged(path: str, size: int, modified: int) -> Iterator[bytes]:
    def check(status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (size, modified):
            raise BadInput(f"{path} has changed since fp8build started.\nRun the command again.")

    try:
        with open(path, "rb") as stream:
            for block in blocks_of(stream):
                check(os.fstat(stream.fileno()))
                yield block
            check(os.fstat(stream.fileno()))
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.\nMake it readable, or move it away.") from None


class Spool:
    """A nameless temporary file with copies of files, which lives as long as any of them."""

    def __init__(self) -> None:
        self.size, self._lock = 0, threading.Lock()
        self._stream = tempfile.SpooledTemporaryFile(BLOCK)  # noqa: SIM115
        weakref.finalize(self, self._stream.close)

    def add(self, blocks: Iterable[bytes], executable: bool, label: str) -> File:
        start = self.size
        for block in blocks:
            try:
                with self._lock:
                    self._stream.seek(self.size)
                    self.size += self._stream.write(block)
                    self._stream.flush()
            except OSError as error:
                cause = f"{label} cannot be copied to {tempfile.gettempdir()}: {error.strerror}."
                raise BadInput(f"{cause}\nSet TMPDIR to a folder with more room.") from None
        read = functools.partial(self._read, start, self.size)
        return File.streamed(read, self.size - start, executable, label)

    def _read(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, BLOCK):
            with self._lock:
                self._stream.seek(offset)
                block = self._stream.read(min(BLOCK, end - offset))
            yield block


class TreeLimits:
    """Counts a tree's files and bytes, and raises TooLarge once they are past their limits."""

    def __init__(self, source: Path) -> None:
        self._source, self._files, self._bytes, self._largest = source, 0, 0, (0, "")

    def count(self, name: str, size: int) -> None:
        self._files, self._bytes = self._files + 1, self._bytes + size
        self._largest = max(self._largest, (size, name))
        if self._files > MAX_FILES:
            advice = f"Take what is no source out of it, such as the folder of {name}."
            raise TooLarge(self._source, f"{MAX_FILES:,} files", advice)
        if self._bytes > MAX_BYTES:
            size, name = self._largest
            advice = f"Take what is no source out of it, such as {name} ({size / 2**20:,.0f} MiB)."
            raise TooLarge(self._source, MAX_BYTES, advice)


def read_folder(root: Path, *, without: Iterable[Path] = ()) -> SourceTree:
    """Return the folder's source files. Small ones are copied, so they may be edited meanwhile."""
    files, limits, spool = {}, TreeLimits(root), Spool()
    for name in select_files(root, without):
        file = File.at(root / name)
        limits.count(name, file.size)
        is_copied = file.size <= BLOCK and spool.size < _SPOOLED
        files[name] = spool.add(file.blocks(), file.executable, file.label) if is_copied else file
    return files


def write_tree(files: SourceTree, root: Path) -> None:
    for name, file in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with naming(path), path.open("wb") as stream:
            stream.writelines(file.blocks())
        path.chmod(0o755 if file.executable else 0o644)


def checksum_of(blocks: Iterable[bytes]) -> str:
    hashed = hashlib.sha256()
    for block in blocks:
        hashed.update(block)
    return hashed.hexdigest()


def tree_checksum(files: SourceTree) -> str:
    return fingerprint(
        {name: [checksum_of(file.blocks()), file.executable] for name, file in files.items()}
    )
