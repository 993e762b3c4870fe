"""Small file operations."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import hashlib
import lzma
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, cast

from fp8build.util.errors import BadInput

BLOCK = 2**20
_PARTIAL = ".partial"


class TooLarge(BadInput):
    """A file is past a limit, which is a number of bytes or a text."""

    def __init__(self, what: Path | str, limit: int | str, advice: str = "") -> None:
        if isinstance(limit, int):
            limit = f"{limit // 2**30} GiB" if limit >= 2**30 else f"{limit // 2**20} MiB"
        advice = advice or "Check that it is the right file, or make it smaller."
        super().__init__(f"{what} is larger than the limit of {limit}.\n{advice}")


def blocks_of(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(BLOCK), b"")


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Make the block's OSErrors name `path`, if they name no file or only a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and _PARTIAL in str(error.filename or _PARTIAL):
            error.filename = str(path)
        raise


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block raises nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming(path), tempfile.TemporaryDirectory(dir=path.parent, prefix=_PARTIAL) as scratch:
        shutil.copymode(path.parent, scratch)  # after a kill, the group must be able to remove it
        yield Path(scratch, path.name)  # unlike a temporary file, it obeys the site's umask
        Path(scratch, path.name).replace(path)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the file in one step, unless it has this content already."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if not (path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data):
        write_blocks(path, [data])


def write_blocks(path: Path, blocks: Iterable[bytes]) -> None:
    """Replace the file in one step."""
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.writelines(blocks)


def read_text(path: Path) -> str:
    """Return the text of a log or a generated file, or "" if it does not exist."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""


def tail(path: Path, size: int = 32_000) -> str:
    """Return the last whole lines of a log, or "" if there is none."""
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, 2) - size))
            text = file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
    return text.partition("\n")[2] if start else text


def read_stream(stream: IO[bytes], limit: int, what: Path | str) -> bytes:
    """Return the rest of the stream. Raise TooLarge if that is more than `limit` bytes."""
    content = bytearray()
    for block in blocks_of(stream):
        content += block
        if len(content) > limit:
            raise TooLarge(what, limit)
    return bytes(content)


def read_bytes(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        return read_stream(file, limit, path)


def open_unpacked(path: Path) -> IO[bytes]:
    """Open a file for reading, and unpack it on the way if it ends with .gz, .bz2 or .xz."""
    packer = {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(path.suffix)
    return cast(IO[bytes], packer.open(path)) if packer else path.open("rb")


def contains_all(stream: IO[bytes], texts: Iterable[bytes]) -> bool:
    missing, end = set(texts), b""
    for block in blocks_of(stream):
        window = end + block
        if not (missing := {text for text in missing if text not in window}):
            break
        end = window[-max(map(len, missing)) :]
    return not missing


def sha256(path: Path) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        for block in blocks_of(file):
            hashed.update(block)
    return hashed.hexdigest()


def remove_tree(path: Path) -> None:
    """Remove a folder if it is there, also one that EasyBuild has made read-only."""
    if path.exists():
        for folder, _, _ in os.walk(path):
            if not os.access(folder, os.W_OK):
                os.chmod(folder, 0o700)
        shutil.rmtree(path)


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def is_writable(folder: Path) -> bool:
    """Return whether files can be made in `folder`, which may have to be made first."""
    existing = nearest_existing(folder)
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)
