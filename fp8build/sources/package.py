"""The package's source: its files, its metadata, and the reproducible tars made of them."""

from __future__ import annotations

import ast
import configparser
import email
import functools
import hashlib
import io
import os
import re
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import tomli
from packaging.version import InvalidVersion, Version

from fp8build.sources.diff import RecipePatch
from fp8build.sources.tree import File, SourceTree, read_archive, read_folder
from fp8build.util import data
from fp8build.util.errors import BadInput


class SourceError(ValueError):
    """A mistake at `key` in the [package] table."""

    def __init__(self, message: str, *key: str | int) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True, eq=False)
class SourceTar:
    """Uncompressed, since compressors do not give the same bytes everywhere."""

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


@dataclass(frozen=True)
class PackageSource:
    version: str
    description: str
    homepage: str
    files: SourceTree  # as its patches leave them
    tar: SourceTar  # all but the libraries, so that a change in it compiles none of them
    libraries: Mapping[str, SourceTar]
    project: str | None = None  # its name on pip's index. Then only a fetch brings its files.
    dependency_patches: tuple[RecipePatch, ...] = ()  # for the wheels that it needs, once installed

    @property
    def patches(self) -> list[RecipePatch]:
        tars = [self.tar, *self.libraries.values()]
        return [*(one for tar in tars for one in tar.patches), *self.dependency_patches]


def open_source(
    name: str, source: str, version: str | None, libraries: Mapping[str, str], matrix: Path
) -> PackageSource:
    if source.lower().startswith("pypi:"):
        return _from_index(name, source, version, libraries)
    files = _read(source, matrix)
    if "setup.py" not in files and "pyproject.toml" not in files:
        message = f"{source} has no setup.py or pyproject.toml.\nName the top of a Python project."
        raise SourceError(message, "source")
    metadata = _metadata(files)
    try:
        version = str(Version(version or metadata.get("version", "")))
    except InvalidVersion:
        message = f'{source} does not state its version.\nWrite, for example: version = "1.0"'
        raise SourceError(message, "version") from None

    rest, tars = dict(files), {}
    for index, (library, folder) in enumerate(libraries.items()):
        start = f"{PurePosixPath(os.path.normpath(folder))}/"
        own = {path[len(start) :]: rest.pop(path) for path in list(rest) if path.startswith(start)}
        if "CMakeLists.txt" not in own:
            message = (
                f"{source} has no {start}CMakeLists.txt.\n"
                "Name a folder inside the package's source that CMake can build."
            )
            raise SourceError(message, "libraries", index, "source")
        tars[library] = SourceTar(f"{library}-{version}", own)
    return PackageSource(
        version=version,
        description=metadata.get("description") or f"{name}, an extension for PyTorch",
        homepage=metadata.get("homepage") or "(none)",
        files=files,
        tar=SourceTar(f"{name}-{version}", rest),
        libraries=tars,
    )


def _from_index(
    name: str, source: str, version: str | None, libraries: Mapping[str, str]
) -> PackageSource:
    match = re.fullmatch(r"\s*([A-Za-z0-9][\w.-]*)\s*==\s*([\w.+!]+)\s*", source[5:], re.ASCII)
    try:
        exact = str(Version(match[2] if match else ""))
    except InvalidVersion:
        way_out = 'Write, for example: source = "pypi:torch-scatter==2.1.2"'
        raise SourceError(f"{source!r} names no exact version.\n{way_out}", "source") from None
    assert match
    if version not in (None, exact):
        raise SourceError(f"the source is {exact}.\nRemove this key.", "version")
    if libraries:
        message = "a package from an index is built whole.\nRemove them, or name a folder."
        raise SourceError(message, "libraries")
    description, tar = f"{name}, an extension for PyTorch", SourceTar(f"{name}-{exact}", {})
    return PackageSource(exact, description, "(none)", {}, tar, {}, match[1])


def project_name(folder: Path) -> tuple[str, str | None]:
    """And its version, if that is stated. Without a stated name, it is called as its folder."""
    paths = (folder / name for name in ("pyproject.toml", "setup.cfg", "setup.py", "PKG-INFO"))
    try:
        metadata = _metadata({p.name: File(p.read_bytes(), False) for p in paths if p.is_file()})
    except SourceError as error:
        raise BadInput(f"{folder}: {error}") from None
    name = re.sub(r"[^\w.-]+", "-", metadata.get("name") or folder.name, flags=re.ASCII)
    version = metadata.get("version", "")
    return name.strip("-_.")[:40] or "package", version if version[:1].isdigit() else None


def import_name(project: str, files: SourceTree) -> str | None:
    """The Python package in the source that has the project's name, if there is one."""
    name = re.sub(r"\W", "_", project)
    for path in files:
        if match := re.fullmatch(rf"(?:src/)?({name})(/__init__)?\.py", path, re.IGNORECASE):
            return match[1]
    return None


def _read(source: str, matrix: Path) -> SourceTree:
    way_out = (
        'Name a folder or an archive, starting from this file, "pypi:NAME==VERSION" or '
        '"builtin:fp8ext".'
    )
    kind, _, builtin = source.partition(":")
    folder = matrix.absolute().parent
    path = folder / os.path.expanduser(source)
    if kind == "builtin" and builtin in data.BUILTIN_SOURCES:
        path = data.BUILTIN_SOURCES[builtin]
    try:
        if path.is_dir():
            # These may lie in the source, but a change in them must not change its checksum.
            return read_folder(path, without=[matrix, folder / "easyconfigs", folder / "locks"])
        return read_archive(path)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}.\n{way_out}"
        raise SourceError(message, "source") from None
    except ValueError as error:
        raise SourceError(f"{error}\n{way_out}", "source") from None


def _metadata(files: SourceTree) -> dict[str, str]:
    """What the project's files state plainly. None of its code is run."""

    def text(path: str) -> str:
        return files[path].content.decode("utf-8-sig", errors="replace") if path in files else ""

    config = configparser.ConfigParser(interpolation=None)
    try:
        config.read_string(text("setup.cfg"), source="setup.cfg")
        project = tomli.loads(text("pyproject.toml")).get("project", {})
        urls = {key.lower(): url for key, url in project.get("urls", {}).items()}
    except (configparser.Error, tomli.TOMLDecodeError, AttributeError) as error:
        message = f"its setup.cfg or pyproject.toml cannot be read: {error}\nCorrect that file."
        raise SourceError(message, "source") from None
    cfg = dict(config["metadata"]) if "metadata" in config else {}
    info = email.message_from_string(text("PKG-INFO"))
    found = {
        "name": [project.get("name"), info["Name"], cfg.get("name")],
        "version": [project.get("version"), info["Version"], cfg.get("version")],
        "description": [project.get("description"), info["Summary"], cfg.get("description")],
        "homepage": [urls.get("homepage"), info["Home-page"], cfg.get("url")],
    }
    for key in ("name", "version"):
        found[key].append(_stated_in_setup(text("setup.py"), key))
    return {key: str(next(filter(None, values))) for key, values in found.items() if any(values)}


def _stated_in_setup(source: str, key: str) -> str | None:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return None  # the build will say more
    calls = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func).endswith("setup")]
    values = [word.value for call in calls for word in call.keywords if word.arg == key]
    return next((str(value.value) for value in values if isinstance(value, ast.Constant)), None)
