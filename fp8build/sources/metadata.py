"""Reads what a project declares about itself from its files. None of its code is run."""

from __future__ import annotations

import configparser
import contextlib
import email
import fnmatch
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tomli
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from fp8build.sources.package import SourceError
from fp8build.sources.setup_script import SetupScript
from fp8build.sources.tree import File, SourceTree
from fp8build.util.errors import BadInput
from fp8build.util.files import TooLarge

MAX_BYTES = 2**20
# Build requirements that take the version from git, and the variable that gives it to each instead.
_VERSION_PLUGINS = {
    "setuptools-scm": "SETUPTOOLS_SCM_PRETEND_VERSION",
    "hatch-vcs": "SETUPTOOLS_SCM_PRETEND_VERSION",
    "flit-scm": "SETUPTOOLS_SCM_PRETEND_VERSION",
    "pdm-backend": "PDM_BUILD_SCM_VERSION",
    "poetry-dynamic-versioning": "POETRY_DYNAMIC_VERSIONING_BYPASS",
    "pbr": "PBR_VERSION",
}
_VERSION_MODULES = ("__init__.py", "_version.py", "version.py", "__about__.py")
_VERSION_FILES = ("VERSION", "version.txt", "VERSION.txt")
_BUILD_FILES = ("pyproject.toml", "setup.cfg", "setup.py", "PKG-INFO")
_NOT_IMPORTED = ("setup.py", "conftest.py", "test", "tests", "docs", "examples", "benchmarks")


def project_name(folder: Path) -> tuple[str, str | None]:
    """Return the project's name, by default its folder's, and its version if that is stated."""
    modules = (f"{top}*/{name}" for top in ("", "src/") for name in _VERSION_MODULES)
    paths = (
        p for pattern in (*_BUILD_FILES, *_VERSION_FILES, *modules) for p in folder.glob(pattern)
    )
    try:
        metadata = Metadata({str(p.relative_to(folder)): File.at(p) for p in paths if p.is_file()})
    except SourceError as error:
        raise BadInput(f"{folder}: {error}") from None
    name = re.sub(r"[^\w.-]+", "-", metadata.name or folder.name, flags=re.ASCII)
    return name.strip("-_.")[:40] or "package", metadata.version


def import_name(project: str, files: SourceTree) -> str | None:
    """Return the Python package in the source that has the project's name, if there is one."""
    name = re.sub(r"\W", "_", project)
    for path in files:
        if match := re.fullmatch(rf"(?:src/)?({name})(/__init__)?\.py", path, re.IGNORECASE):
            return match[1]
    return None


class Metadata:
    def __init__(self, files: SourceTree) -> None:
        self._files, self._config = files, configparser.ConfigParser(interpolation=None)
        try:
            self._config.read_string(self._text("setup.cfg"), source="setup.cfg")
            self._toml = tomli.loads(self._text("pyproject.toml"))
        except (configparser.Error, ValueError, RecursionError) as error:
            message = f"its setup.cfg or pyproject.toml cannot be read: {error}\nCorrect that file."
            raise SourceError(message, "source") from None
        self._info = email.message_from_string(self._text("PKG-INFO"))
        self._setup = SetupScript(self._text("setup.py"))

    def _text(self, path: str) -> str:
        file = self._files.get(os.path.normpath(path))
        if file and file.size > MAX_BYTES:
            raise TooLarge(file.label, MAX_BYTES)
        return file.content.decode("utf-8-sig", errors="replace") if file else ""

    def _pyproject(self, key: str) -> Any:
        found: Any = self._toml
        for part in key.split("."):
            found = found.get(part) if isinstance(found, dict) else None
        return found

    def _cfg(self, section: str, key: str) -> str | None:
        values = (self._config.get(section, k, fallback=None) for k in (key, key.replace("_", "-")))
        return _first(*values)

    @property
    def name(self) -> str | None:
        stated = self._pyproject("project.name"), self._info["Name"], self._cfg("metadata", "name")
        return _first(*stated, self._setup.value("name"))

    @property
    def description(self) -> str | None:
        stated = self._pyproject("project.description"), self._info["Summary"]
        return _first(*stated, self._cfg("metadata", "description"))

    @property
    def homepage(self) -> str | None:
        urls = self._pyproject("project.urls")
        items = urls.items() if isinstance(urls, dict) else ()
        own = (url for label, url in items if label.lower() == "homepage")
        return _first(*own, self._info["Home-page"], self._cfg("metadata", "url"))

    @property
    def certain_version(self) -> str | None:
        """The version, if it is stated so that the build cannot give another."""
        if stated := self._pyproject("project.version"):
            return _version(stated)
        if self.version_plugins or self._setup.computes("version"):
            return None
        return _version(self._setup.value("version") or self._cfg("metadata", "version"))

    @property
    def version(self) -> str | None:
        stated = [self._pyproject("project.version"), self._info["Version"], self.certain_version]
        stated += [self._cfg("metadata", "version"), self._setup.value("version")]
        return _first(*map(_version, stated)) or _first(*map(_version, self._usual_versions()))

    def _usual_versions(self) -> Iterator[str]:
        """Yield the versions in the files that a build usually computes its own from."""
        if not self.version_plugins:
            yield from (self._text(name).strip() for name in _VERSION_FILES)
            if package := import_name(self.name or "", self._files):
                for path in (f"{t}{package}/{n}" for t in ("", "src/") for n in _VERSION_MODULES):
                    yield from re.findall(
                        r"""(?m)^__version__ *= *["'](.*?)["']""", self._text(path)
                    )

    @functools.cached_property
    def version_plugins(self) -> list[Requirement]:
        """The build requirements without which the version would be 0.0.0."""
        listed = [self._pyproject("build-system.requires"), self._setup.value("setup_requires")]
        listed.append(self._cfg("options", "setup_requires"))
        if self._setup.has("use_scm_version") or self._pyproject("tool.setuptools_scm") is not None:
            listed.append("setuptools-scm")
        found = {canonicalize_name(r.name): r for lines in listed[::-1] for r in _parse(lines)}
        return [requirement for name, requirement in found.items() if name in _VERSION_PLUGINS]

    @property
    def version_variables(self) -> list[str]:
        names = (canonicalize_name(plugin.name) for plugin in self.version_plugins)
        return sorted({_VERSION_PLUGINS[name] for name in names})

    @property
    def takes_data_from_git(self) -> bool:
        """Whether the build asks git for the package's data files, and has no other list."""
        names = {canonicalize_name(plugin.name) for plugin in self.version_plugins}
        return "setuptools-scm" in names and "PKG-INFO" not in self._files

    @functools.cached_property
    def requirements(self) -> list[Requirement]:
        """What it needs at run time, as far as that can be read. Those of extras are left out."""
        for lines in self._requirement_lists():
            if found := [item for item in _parse(lines) if "extra" not in str(item.marker)]:
                return found
        return []

    def _requirement_lists(self) -> Iterator[object]:
        yield self._pyproject("project.dependencies")
        yield self._joined(_lines(self._pyproject("tool.setuptools.dynamic.dependencies.file")))
        if not self._setup.computes("install_requires"):
            yield self._setup.value("install_requires")
        listed = (self._cfg("options", "install_requires") or "").strip()
        yield self._joined(listed[5:].split(",")) if listed.startswith("file:") else listed
        yield self._info.get_all("Requires-Dist")
        eggs = [
            path for path in self._files if re.fullmatch(r"(src/)?[^/]+-info/requires.txt", path)
        ]
        yield self._joined(eggs[:1]).partition("\n[")[0]
        yield self._setup.value("install_requires")
        named = self._setup.strings_behind("install_requires") & self._files.keys()
        lists = [name for name in named if fnmatch.fnmatch(name, "*req*.txt")]
        yield self._joined(lists if len(lists) == 1 else [])

    def _joined(self, paths: Iterable[str]) -> str:
        return "".join(f"\n{self._text(path.strip())}" for path in paths)

    def is_only(self, package: str) -> bool:
        """Return whether it is certain to install this one package, needing only `requirements`."""
        backend = self._pyproject("build-system.build-backend") or "setuptools"
        dynamic = _lines(self._pyproject("project.dynamic"))
        paths = (path.removeprefix("src/") for path in self._files if path.endswith((".py", ".so")))
        tops = {path.partition("/")[0] for path in paths}.difference(_NOT_IMPORTED)
        return (
            str(backend).startswith("setuptools")
            and not ("dependencies" in dynamic or self._setup.computes("install_requires"))
            and not self._pyproject("tool.setuptools.ext-modules")
            and tops in ({package}, {f"{package}.py"})
            and all(str(name).startswith(f"{package}.") for name in self._setup.extensions())
        )


def _first(*values: object) -> str | None:
    return next((str(value) for value in values if value), None)


def _version(value: object) -> str | None:
    return str(value) if re.match(r"v?\d", str(value)) else None


def _lines(value: object) -> list[str]:
    items = value if isinstance(value, (list, tuple)) else [value]
    return [line for item in items if isinstance(item, str) for line in item.splitlines()]


def _parse(lines: object) -> Iterator[Requirement]:
    for line in _lines(lines):
        with contextlib.suppress(InvalidRequirement):  # a comment, or one of pip's options
            yield Requirement(re.split(r"\s+(#|\\$|--hash)", line)[0].strip())
