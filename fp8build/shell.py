"""Shell lines that make the modules, or stock eb, usable."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from fp8build import easybuild
from fp8build.host.needs import Tool
from fp8build.prefix import Prefix


def _lmod(lmod: Tool) -> list[str]:
    start = quote(f"{lmod.root}/init/bash")
    return [f'if [ -z "${{LMOD_CMD:-}}" ] || ! type module >/dev/null 2>&1; then . {start}; fi']


def for_modules(prefix: Prefix, lmod: Tool) -> list[str]:
    return [*_lmod(lmod), f"module use {quote(str(prefix.module_path))}"]


def for_stock_eb(prefix: Prefix, lmod: Tool, recipes: Sequence[Path]) -> list[str]:
    """For `eb --robot` into any prefix, with the sources and wrappers that fetch has left here."""
    variables = {
        "EASYBUILD_SOURCEPATH": str(prefix.sources),
        "EASYBUILD_ROBOT_PATHS": ":".join(map(str, [*recipes, prefix.host_recipes])),
        **easybuild.SETTINGS,
    }
    lines = _lmod(lmod)
    # eb builds no module that it can see.
    lines.append(f"module unuse {quote(str(prefix.module_path))}")
    lines.append("unset EASYBUILD_INSTALLPATH_SOFTWARE EASYBUILD_INSTALLPATH_MODULES")
    if easybuild.command()[0] == sys.executable:
        variables["EB_PYTHON"] = sys.executable
        lines.append(f'export PATH={quote(str(Path(sys.executable).parent))}:"$PATH"')
    return [*lines, *(f"export {name}={quote(value)}" for name, value in variables.items())]
