"""A site's module tool, module syntax and module naming scheme."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fp8build.host.module import Module
from fp8build.util.files import read_text

FLAT, HIERARCHICAL = "EasyBuildMNS", "HierarchicalMNS"
_LEVELS = ("Compiler/*/*", "MPI/*/*/*/*")  # of the hierarchy, above Core
# As Lmod stores `module use --priority 100`. eb gives the module under test a higher one.
_STAGED_PRIORITY = -100


def root_in(module_file: Path) -> Path | None:
    pattern = r'^local root = "(.*)"$|^set root "?(.*?)"?$'
    match = re.search(pattern, read_text(module_file), re.MULTILINE)
    return Path(match[1] or match[2]) if match else None


def module_root_of(folder: Path) -> Path:
    """Return the root of the module hierarchy that a MODULEPATH entry belongs to."""
    return Path(re.sub(r"/(Core|Compiler(/[^/]+){2}|MPI(/[^/]+){4})$", "", str(folder)))


def current_module_path() -> list[Path]:
    folders = os.environ.get("MODULEPATH", "").split(os.pathsep)
    return [Path(folder) for folder in folders if os.path.isabs(folder)]


def hierarchy_levels(top: Path, name: str = "") -> Iterator[Path]:
    """Yield the Compiler and MPI folders of a hierarchy, or their subfolders called `name`."""
    for level in _LEVELS:
        yield from sorted(top.glob(f"{level}/{name}".rstrip("/")))


@dataclass(frozen=True)
class ModuleNaming:
    """The settings modules-tool, module-syntax and module-naming-scheme of EasyBuild."""

    tool: Literal["Lmod", "EnvironmentModules"] = "Lmod"
    syntax: Literal["Lua", "Tcl"] = "Lua"
    hierarchical: bool = False

    @classmethod
    def of_site(cls, config: Mapping[str, str], *, lmod: bool = True) -> ModuleNaming:
        """Read EasyBuild's configuration. `lmod` decides if that names no module tool."""
        hierarchical = config.get("module-naming-scheme") == HIERARCHICAL
        if config.get("modules-tool", "Lmod" if lmod else "") != "Lmod":
            return cls("EnvironmentModules", "Tcl", hierarchical)
        return cls("Lmod", "Tcl" if config.get("module-syntax") == "Tcl" else "Lua", hierarchical)

    @property
    def settings(self) -> dict[str, str]:
        scheme = HIERARCHICAL if self.hierarchical else FLAT
        return {
            "modules-tool": self.tool,
            "module-syntax": self.syntax,
            "module-naming-scheme": scheme,
        }

    @property
    def command_variable(self) -> str:
        return "LMOD_CMD" if self.tool == "Lmod" else "MODULES_CMD"

    def name(self, module: Module) -> str:
        """Return the name that `module load` takes."""
        short_name = f"{module.name}/{module.version}{module.suffix}"
        return short_name if self.hierarchical else str(module)

    def entry(self, top: Path) -> Path:
        """Return the folder under `top` that users have on MODULEPATH from the start."""
        return top / "Core" if self.hierarchical else top

    def file(self, top: Path, module: Module) -> Path:
        """Return the module's file under `top`. If it has none, the path does not exist."""
        version = self.name(module).partition("/")[2]
        names = [version, *([f".{version}"] if module.of_site else [])]  # a site may hide it
        endings = (".lua", "") if self.tool == "Lmod" else ("",)
        above_core = self.hierarchical and module.toolchain
        core = self.entry(top) / module.name
        folders = hierarchy_levels(top, module.name) if above_core else [core]
        for file in (f / f"{name}{end}" for f in folders for name in names for end in endings):
            # In a hierarchy, each toolchain may have a module of this name.
            if file.is_file() and (not above_core or _is_file_of(file, module)):
                return file
        return self.entry(top) / f"{module}{'.lua' if self.syntax == 'Lua' else ''}"

    def folder(self, top: Path, module: Module) -> Path:
        """Return the folder under `top` with the module's file and its other versions'."""
        file, toolchain = self.file(top, module), module.toolchain
        if file.exists() or not (self.hierarchical and toolchain):
            return file.parent
        on_it = (f for folder in hierarchy_levels(top, module.name) for f in folder.iterdir())
        return next((f.parent for f in on_it if f"-{toolchain}" in str(root_in(f))), file.parent)

    def variables(self, command: Path, module_path: Sequence[Path]) -> dict[str, str]:
        """Return the variables that make the module tool search `module_path` in this order."""
        env = {self.command_variable: str(command), "LMOD_IGNORE_CACHE": "1"}
        env["MODULEPATH"] = os.pathsep.join(map(str, module_path))
        if self.tool != "Lmod":
            env.update(MODULES_IGNORE_CACHE="1", MODULES_EXTENDED_DEFAULT="0")
        elif self.hierarchical:  # loading a toolchain would put the published modules first
            staged = [folder for folder in module_path if "/fp8build/builds/" in str(folder)]
            env["__LMOD_Priority_MODULEPATH"] = ";".join(f"{p}:{_STAGED_PRIORITY}" for p in staged)
        return {name: value for name, value in env.items() if value}


def _is_file_of(file: Path, module: Module) -> bool:
    root = root_in(file)
    archived = f"easybuild/{module.stem}.eb"
    return root is not None and (root.match(str(module)) or (root / archived).exists())
