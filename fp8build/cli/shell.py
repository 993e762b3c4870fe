"""Shell lines that make the modules, or stock eb, usable."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from fp8build.build import hooks
from fp8build.host import easybuild
from fp8build.host.cuda import DEFAULT_CAPABILITIES, Capability
from fp8build.host.naming import hierarchy_levels
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import Tool
from fp8build.recipes.layout import is_generated
from fp8build.sources.upstream import downloaded_easyconfigs
from fp8build.util.files import read_text


def _module_command(prefix: Prefix, tool: Tool) -> list[str]:
    start = f". {quote(f'{tool.root}/init/bash')}"
    if prefix.naming.tool != "Lmod":
        start = f'eval "$({quote(str(tool.program))} bash autoinit)"'
    variable = prefix.naming.command_variable
    return [f'if [ -z "${{{variable}:-}}" ] || ! type module >/dev/null 2>&1; then {start}; fi']


def for_modules(prefix: Prefix, tool: Tool) -> list[str]:
    entry = prefix.naming.entry(prefix.module_path)
    lines = [*_module_command(prefix, tool), f"module use {quote(str(entry))}"]
    # Loading a toolchain from another prefix adds only that prefix's level of the hierarchy.
    for level in hierarchy_levels(prefix.module_path) if prefix.naming.hierarchical else ():
        opened = quote(f"/{level.relative_to(prefix.module_path)}:")
        lines.append(f'case "$MODULEPATH:" in *{opened}*) module use {quote(str(level))};; esac')
    return lines


def _capabilities_in(folders: Sequence[Path]) -> set[Capability]:
    """Return those that the generated easyconfigs are built for, and so their PyTorch must be."""
    recipes = filter(is_generated, (path for folder in folders for path in folder.glob("*/*/*.eb")))
    lines = re.findall(r"(?m)^cuda_compute_capabilities = .*", "".join(map(read_text, recipes)))
    return set(map(Capability.parse, re.findall(r"\d+\.\d", "".join(lines))))


def for_stock_eb(prefix: Prefix, tool: Tool, recipes: Sequence[Path]) -> list[str]:
    """Return lines for `eb --robot` into any prefix, with the sources and wrappers fetched here."""
    upstream = downloaded_easyconfigs(prefix, easybuild.version())
    # The wrappers of the tools that fp8build has chosen come before those that look for any.
    robot = [prefix.host_recipes, *recipes, *([upstream] if upstream else [])]
    robot += easybuild.robot_paths()
    variables = {
        "EASYBUILD_SOURCEPATH": str(prefix.sources),
        "EASYBUILD_ROBOT_PATHS": ":".join(map(str, dict.fromkeys(robot))),
        **easybuild.settings(prefix.naming, "of site"),
        **hooks.for_stock_eb(_capabilities_in(recipes) or DEFAULT_CAPABILITIES),
    }
    lines = _module_command(prefix, tool)
    # eb builds no module that it can see.
    lines.append(f"module unuse {quote(str(prefix.naming.entry(prefix.module_path)))}")
    lines.append("unset EASYBUILD_INSTALLPATH_SOFTWARE EASYBUILD_INSTALLPATH_MODULES")
    if easybuild.command()[0] == sys.executable:
        variables["EB_PYTHON"] = sys.executable
        lines.append(f'export PATH={quote(str(Path(sys.executable).parent))}:"$PATH"')
    return [*lines, *(f"export {name}={quote(value)}" for name, value in variables.items())]
