"""Looks for a site's PyTorch modules and GPU nodes."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from packaging.version import InvalidVersion, Version

from fp8build.host.interpreter import Interpreter, inspect_interpreter
from fp8build.host.module import Module
from fp8build.host.naming import hierarchy_levels, root_in
from fp8build.host.prefix import Prefix
from fp8build.jobs.schedulers import new_schedulers
from fp8build.jobs.schedulers.base import GpuNodeType
from fp8build.recipes.layout import is_generated
from fp8build.util import progress
from fp8build.util.errors import Unavailable


def pytorch_modules(prefix: Prefix) -> list[Module]:
    """Those that EasyBuild has installed from a recipe that is not fp8build's, oldest first."""
    found = set()
    for top in dict.fromkeys([prefix.module_path, *prefix.site_modules]):
        folders = [prefix.naming.entry(top) / "PyTorch"]
        folders += hierarchy_levels(top, "PyTorch") if prefix.naming.hierarchical else ()
        files = (file for folder in folders for file in folder.glob("[0-9]*") if file.is_file())
        for root in filter(None, map(root_in, files)):
            recipes = (one for one in root.glob("easybuild/PyTorch-*.eb") if not is_generated(one))
            for module in filter(None, (Module.of_easyconfig(one.name) for one in recipes)):
                with contextlib.suppress(InvalidVersion):
                    release = Version(module.version).release
                    if len(release) == 3 and release >= (1, 11):
                        found.add(module)
    return sorted(found, key=lambda module: (Version(module.version), module.stem))


def interpreter_on_path() -> Interpreter | None:
    for program in filter(None, map(shutil.which, ("python", "python3"))):
        with contextlib.suppress(ValueError):
            return inspect_interpreter(Path(program).absolute())
    return None


def gpu_node_types() -> list[GpuNodeType]:
    try:
        found = [
            gpu for scheduler in new_schedulers().values() for gpu in scheduler.gpu_node_types()
        ]
    except Unavailable as error:
        progress.say(f"warning: no GPU nodes are listed, since {error}", "yellow")
        return []
    return sorted(found, key=lambda gpu: (gpu.capability or (99, 0), gpu.name))
