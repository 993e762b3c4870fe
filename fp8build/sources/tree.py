"""A source tree in memory, from a folder or an archive."""

from __future__ import annotations

import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fp8build.util.records import fingerprint


class File(NamedTuple):
    content: bytes
    executable: bool


SourceTree = Mapping[str, File]  # by relative path

# Editor and build leftovers, which must not change the source's checksum.
_IGNORED = (".*", "*~", "*.egg-info", "*.o", "*.pyc", "*.so", "__pycache__")
_IGNORED_AT_TOP = ("build", "dist")
# A folder with one of these is an environment, an install prefix or a run folder.
_NOT_SOURCE = ("pyvenv.cfg", "conda-meta", ".fp8build")


def read_folder(root: Path, *, without: Iterable[Path] = ()) -> SourceTree:
    left_out = {os.path.realpath(path) for path in without}
    files = {}

    def visit(folder: Path, above: tuple[Path, ...]) -> None:
        if folder.resolve() in above:
            raise ValueError(f"{folder} is a link to a folder that contains it.")
        names = os.listdir(folder)
        ignore = shutil.ignore_patterns(*_IGNORED, *(() if above else _IGNORED_AT_TOP))
        for path in map(folder.joinpath, set(names) - ignore(folder, names)):
            if os.path.realpath(path) in left_out:
                continue
            if path.is_dir():
                if not any((path / mark).exists() for mark in _NOT_SOURCE):
                    visit(path, (*above, folder.resolve()))
            elif path.is_file() or not path.exists():  # a dead link is an error
                executable = bool(path.stat().st_mode & 0o100)
                files[path.relative_to(root).as_posix()] = File(path.read_bytes(), executable)

    visit(root, ())
    return files


def read_archive(path: Path) -> SourceTree:
    """Return the files of a tar or zip archive, without its single top folder if it has one."""
    try:
        members = _tar_members(path) if tarfile.is_tarfile(path) else _zip_members(path)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, KeyError):
        raise ValueError(f"{path} is not a whole tar or zip archive.") from None
    files = {PurePosixPath(os.path.normpath(name)): file for name, file in members.items()}
    for name in files:
        if name.is_absolute() or ".." in name.parts:
            raise ValueError(f"{path} holds {name}, which lies outside it.")
    wrapped = len({name.parts[0] for name in files}) == 1 and all(n.parent.name for n in files)
    return {"/".join(name.parts[wrapped:]): file for name, file in files.items()}


def _tar_members(path: Path) -> dict[str, File]:
    with tarfile.open(path) as archive:
        return {
            member.name: File(stream.read(), bool(member.mode & 0o100))
            for member in archive.getmembers()
            if (stream := archive.extractfile(member))
        }


def _zip_members(path: Path) -> dict[str, File]:
    with zipfile.ZipFile(path) as archive:
        return {
            member.filename: File(archive.read(member), bool(member.external_attr >> 16 & 0o100))
            for member in archive.infolist()
            if not member.is_dir()
        }


def write_tree(files: SourceTree, root: Path) -> None:
    for name, file in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.content)
        path.chmod(0o755 if file.executable else 0o644)


def tree_checksum(files: SourceTree) -> str:
    return fingerprint(
        {name: [sha256(file.content).hexdigest(), file.executable] for name, file in files.items()}
    )
