"""Loads modules as a user's shell would."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.util.errors import Failed
from fp8build.util.process import capture, clean_environment, stderr_tail

_LOAD = 'code=$("$0" bash load "$@") && eval "$code" && exec env -0'


def loaded_environment(
    lmod: Path,
    prefix: Prefix,
    modules: Sequence[Module],
    module_path: Sequence[Path] = (),
    more: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """`lmod` is the command of the prefix's module tool, which may be Environment Modules."""
    naming, names = prefix.naming, list(map(prefix.naming.name, modules))
    env = {**(more or {}), **clean_environment(prefix.software)}
    env.update(naming.variables(lmod, module_path or [naming.entry(prefix.module_path)]))
    result = capture(["bash", "-c", _LOAD, lmod, *names], env=env)
    loaded = dict(item.partition("=")[::2] for item in result.stdout.split("\0") if item)
    if not set(names) <= set(loaded.get("LOADEDMODULES", "").split(":")):
        raise Failed(f"module load {names[-1]} failed:\n{stderr_tail(result, 12)}")
    return loaded
