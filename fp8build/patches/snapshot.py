"""The few files that patches touch, read from a source that is never unpacked or changed."""

from __future__ import annotations

import abc
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from fp8build.sources.diff import decode
from fp8build.sources.tree import File, SourceTree
from fp8build.util.errors import BadInput

_VERSION_FILES = ("version.txt", "torch/version.py")
_TORCH = "torch/__init__.py"
_TELLING = (*_VERSION_FILES, _TORCH, ".gitmodules")  # of what kind of source it is


@dataclass
class Snapshot:
    """Those of the wanted files that a source has."""

    files: dict[str, File]
    folders: set[str] = field(default_factory=set)  # at least those above the wanted files
    hollow: set[str] = field(default_factory=set)  # submodules that the source comes without
    installed: bool = False  # a wheel or an installation, which has only the Python files
    version: str | None = None  # of the PyTorch that it is

    def within(self, folder: str) -> Snapshot:
        if not folder:
            return self
        top = f"{folder}/"
        files = {p.removeprefix(top): file for p, file in self.files.items() if p.startswith(top)}
        folders, hollow = (
            {path.removeprefix(top) for path in paths if path.startswith(top)}
            for paths in (self.folders, self.hollow)
        )
        return Snapshot(files, folders, hollow)

    def cannot_tell(self, path: str) -> str | None:
        """Why the absence of `path` says nothing about the release."""
        if self.installed and not is_python(path):
            return f"an installed PyTorch has no {path}"
        above = list(map(str, PurePosixPath(path).parents))
        lacking = [name for name in above if name in self.hollow]
        if self.version and path.startswith("third_party/"):  # Debian leaves no trace of them
            lacking += [name for name in above[-3:-2] if name not in self.folders]
        return f"it comes without {lacking[0]}/" if lacking else None


def is_python(path: str) -> bool:
    """Whether wheels hold this file of PyTorch's source, and run it as it is."""
    return path.startswith("torch/") and path.endswith(".py")


class Source(abc.ABC):
    def __init__(self, label: str) -> None:
        self.label = label

    @abc.abstractmethod
    def read(self, paths: Collection[str]) -> Snapshot: ...


def open_source(path: Path) -> Source:
    if not path.exists():
        raise BadInput(f"{path}: there is no such file or folder.\nName a folder or an archive.")
    return Folder(path) if path.is_dir() else Archive(path)


def of_tree(files: SourceTree) -> Snapshot:
    return Snapshot(dict(files), _parents(files))


def _parents(paths: Iterable[str]) -> set[str]:
    folders = {"."}
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders


def _described(snapshot: Snapshot, label: str) -> Snapshot:
    files = snapshot.files
    snapshot.installed = "torch/version.py" in files and "version.txt" not in files
    if ".gitmodules" in files:
        listed = re.findall(r"^\s*path *= *(\S+)", decode(files[".gitmodules"].content), re.M)
        snapshot.hollow |= set(listed) - snapshot.folders
    stated = b"".join(files[name].content for name in _VERSION_FILES if name in files)
    if _TORCH in files and (found := re.search(rb"(\d+\.\d+)\.\d+", stated)):
        # The tag v1.13.1 calls itself 1.13.0a0, so a name may know better.
        named = re.search(rf"(?<![\d.]){re.escape(found[1].decode())}\.\d+", label)
        snapshot.version = named[0] if named else found[0].decode()
    return snapshot


class Folder(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path

    def read(self, paths: Collection[str]) -> Snapshot:
        snapshot = Snapshot({})
        for name in {*paths, *_TELLING}:
            if os.path.isfile(path := self.path / name):
                snapshot.files[name] = File(path.read_bytes(), bool(path.stat().st_mode & 0o100))
        snapshot.folders = {name for name in _parents(paths) if os.path.isdir(self.path / name)}
        snapshot.hollow = {n for n in snapshot.folders - {"."} if not os.listdir(self.path / n)}
        return _described(snapshot, self.path.resolve().name)


class Archive(Source):
    """A tar file, a zip file or a wheel. It is read in one pass."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path

    def read(self, paths: Collection[str]) -> Snapshot:
        try:
            if not tarfile.is_tarfile(self.path):
                with zipfile.ZipFile(self.path) as wheel:
                    return read_zip(wheel, paths, self.path.name)
            members = _Members(paths)
            with tarfile.open(self.path) as archive:
                for member in archive:
                    wanted = members.note(member.name, member.isdir())
                    if wanted and not member.issym() and (stream := archive.extractfile(member)):
                        members.files[wanted] = File(stream.read(), bool(member.mode & 0o100))
        except (
            tarfile.TarError,
            zipfile.BadZipFile,
            zlib.error,
            lzma.LZMAError,
            EOFError,
            OSError,
        ):
            message = f"{self.path} is not a whole tar or zip archive.\nFetch it again."
            raise BadInput(message) from None
        return members.snapshot(self.path.name)


def read_zip(archive: zipfile.ZipFile, paths: Collection[str], label: str) -> Snapshot:
    members = _Members(paths)
    for member in archive.infolist():
        if wanted := members.note(member.filename, member.is_dir()):
            executable = bool(member.external_attr >> 16 & 0o100)
            members.files[wanted] = File(archive.read(member), executable)
    return members.snapshot(label)


class _Members:
    """Whether one folder holds them all shows only after the last."""

    def __init__(self, paths: Collection[str]) -> None:
        self.files: dict[str, File] = {}
        self._wanted = {*paths, *_TELLING}
        self._names: dict[str, bool] = {}

    def note(self, name: str, is_folder: bool) -> str | None:
        """The member's plain name, if its content is wanted."""
        name = os.path.normpath(name)
        if name != ".":
            self._names[name] = is_folder
        return name if not is_folder and {name, name.partition("/")[2]} & self._wanted else None

    def snapshot(self, label: str) -> Snapshot:
        tops = {name.partition("/")[0] for name in self._names}
        top = f"{min(tops)}/" if len(tops) == 1 and self._names.get(min(tops), True) else ""
        if any(name in self._wanted for name in self.files if name.startswith(top)):
            inner = any(name.removeprefix(top) in self._wanted for name in self.files)
            top = top if inner else ""  # that folder is a part of the source, such as aten/
        names = {n.removeprefix(top): kind for n, kind in self._names.items() if n.startswith(top)}
        filled = _parents(names)
        hollow = {name for name, is_folder in names.items() if is_folder} - filled
        files = {name.removeprefix(top): file for name, file in self.files.items()}
        return _described(Snapshot(files, filled | hollow, hollow), label)
