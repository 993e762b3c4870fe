"""Finds the published modules that load another, whoever installed them."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from fp8build.host.module import Module
from fp8build.host.naming import hierarchy_levels
from fp8build.host.prefix import Prefix
from fp8build.store.defaults import version_of
from fp8build.util.files import read_text

_LOAD = re.compile(
    r"^\s*(?:(?:\w*load|depends_on|prereq)\((.*)\)|(?:module load|depends-on|prereq) (.*))",
    re.MULTILINE,
)


def loaded_by(file: Path) -> set[str]:
    """Return the names that a module file in Lua or Tcl loads."""
    calls = (lua or tcl for lua, tcl in _LOAD.findall(read_text(file)))
    return {name for call in calls for name in re.findall(r"[\w./+-]+", call)}


def name_of(file: Path) -> str:
    return f"{file.parent.name}/{version_of(file)}"


class Dependents:
    def __init__(self, prefix: Prefix) -> None:
        self._prefix = prefix

    @functools.cached_property
    def _loads(self) -> dict[Path, set[str]]:
        top, naming = self._prefix.module_path, self._prefix.naming
        folders = [naming.entry(top), *(hierarchy_levels(top) if naming.hierarchical else ())]
        files = sorted(file for folder in folders for file in folder.glob("*/[!.]*"))
        return {f: loaded_by(f) for f in files if f.is_file() and f.name != "default"}

    def of(self, module: Module, *, by_bare_name: bool = False) -> list[Path]:
        """Return their files. In a hierarchy, other toolchains' modules mean their own."""
        name, own = self._prefix.naming.name(module), self._prefix.module_file(module)
        files = [
            file
            for file, names in self._loads.items()
            if name in names or (by_bare_name and module.name in names)
        ]
        return [f for f in files if f.parent.parent == own.parent.parent or not _has_own(f, own)]


def _has_own(file: Path, dependency: Path) -> bool:
    return (file.parent.parent / dependency.parent.name / dependency.name).exists()
