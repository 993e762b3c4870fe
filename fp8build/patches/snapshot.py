"""The few files that patches touch, read from a source that is never unpacked or changed."""

from __future__ import annotations

import abc
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from fp8build.sources.archive import Member, in_memory, open_archive
from fp8build.sources.diff import decode
from fp8build.sources.tree import File, SourceTree
from fp8build.util.errors import BadInput

_VERSION_FILES = ("version.txt", "torch/version.py")
_TORCH = "torch/__init__.py"
_MARKER_FILES = (*_VERSION_FILES, _TORCH, ".gitmodules")  # they tell the kind of source


@dataclass
class Snapshot:
    """The wanted files of a source, as far as it has them."""

    files: dict[str, File]
    folders: set[str] = field(default_factory=set)  # at least those above the wanted files
    empty_submodules: set[str] = field(default_factory=set)
    installed: bool = False  # a wheel or an installation, which has only the Python files
    version: str | None = None  # if it is PyTorch

    def within(self, folder: str) -> Snapshot:
        if not folder:
            return self
        top = f"{folder}/"

        def inside(paths: Iterable[str]) -> set[str]:
            return {path.removeprefix(top) for path in paths if path.startswith(top)}

        files = {path: self.files[top + path] for path in inside(self.files)}
        return Snapshot(files, inside(self.folders), inside(self.empty_submodules))

    def why_absent(self, path: str) -> str | None:
        """Return why this source may lack `path` although the release has it."""
        if self.installed and not is_python(path):
            return f"an installed PyTorch has no {path}"
        above = list(map(str, PurePosixPath(path).parents))
        lacking = [name for name in above if name in self.empty_submodules]
        if self.version and path.startswith("third_party/"):  # Debian leaves no trace of them
            lacking += [name for name in above[-3:-2] if name not in self.folders]
        return f"it comes without {lacking[0]}/" if lacking else None


def is_python(path: str) -> bool:
    """Return whether wheels hold this file of PyTorch's source, and run it as it is."""
    return path.startswith("torch/") and path.endswith(".py")


@dataclass
class Source(abc.ABC):
    path: Path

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


def _identified(snapshot: Snapshot, label: str) -> Snapshot:
    files = snapshot.files
    snapshot.installed = "torch/version.py" in files and "version.txt" not in files
    if ".gitmodules" in files:
        listed = re.findall(r"^\s*path *= *(\S+)", decode(files[".gitmodules"].content), re.M)
        snapshot.empty_submodules |= set(listed) - snapshot.folders
    stated = b"".join(files[name].content for name in _VERSION_FILES if name in files)
    if _TORCH in files and (found := re.search(rb"(\d+\.\d+)\.\d+", stated)):
        # The tag v1.13.1 says 1.13.0a0, so the file's or folder's name is preferred.
        named = re.search(rf"(?<![\d.]){re.escape(found[1].decode())}\.\d+", label)
        snapshot.version = named[0] if named else found[0].decode()
    return snapshot


class Folder(Source):
    def read(self, paths: Collection[str]) -> Snapshot:
        snapshot = Snapshot({})
        for name in {*paths, *_MARKER_FILES}:
            if os.path.isfile(path := self.path / name):
                snapshot.files[name] = File.at(path)
        snapshot.folders = {name for name in _parents(paths) if os.path.isdir(self.path / name)}
        folders = snapshot.folders - {"."}
        snapshot.empty_submodules = {name for name in folders if not os.listdir(self.path / name)}
        return _identified(snapshot, self.path.resolve().name)


class Archive(Source):
    """A tar file, a zip file or a wheel. It is read in one pass."""

    def read(self, paths: Collection[str]) -> Snapshot:
        with open_archive(self.path) as members:
            return of_members(members, paths, self.path.name)


def of_members(members: Iterable[Member], paths: Collection[str], label: str) -> Snapshot:
    seen = _Members(paths)
    for member in members:
        wanted = seen.add(member.name, member.kind == "folder")
        if wanted and member.kind == "file":
            seen.files[wanted] = in_memory(member, seen.files.values())
        elif wanted and member.kind == "hard link":
            target = os.path.normpath(os.fsdecode(member.file.content))
            if target in seen.files:
                seen.files[wanted] = seen.files[target]
    return seen.snapshot(label)


class _Members:
    """An archive's members. Whether they share one top folder is known only after the last."""

    def __init__(self, paths: Collection[str]) -> None:
        self.files: dict[str, File] = {}
        self._wanted = {*paths, *_MARKER_FILES}
        self._names: dict[str, bool] = {}

    def add(self, name: str, is_folder: bool) -> str | None:
        """Record a member, and return its normalized name if its content is wanted."""
        name = os.path.normpath(name)
        if name != ".":
            self._names[name] = is_folder
        return name if not is_folder and {name, name.partition("/")[2]} & self._wanted else None

    def snapshot(self, label: str) -> Snapshot:
        tops = {name.partition("/")[0] for name in self._names}
        top = f"{min(tops)}/" if len(tops) == 1 and self._names.get(min(tops), True) else ""
        if any(name in self._wanted for name in self.files if name.startswith(top)):
            inner = any(name.removeprefix(top) in self._wanted for name in self.files)
            top = top if inner else ""  # that folder is part of the source, such as aten/
        names = {n.removeprefix(top): kind for n, kind in self._names.items() if n.startswith(top)}
        filled = _parents(names)
        empty_submodules = {name for name, is_folder in names.items() if is_folder} - filled
        files = {name.removeprefix(top): file for name, file in self.files.items()}
        return _identified(Snapshot(files, filled | empty_submodules, empty_submodules), label)
