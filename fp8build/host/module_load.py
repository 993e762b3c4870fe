"""Loads modules as a user's shell would."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.util.errors import Failed
from fp8build.util.process import capture, clean_environment, last_words

_LOAD = 'code=$("$0" bash load "$@") && eval "$code" && exec env -0'


def loaded_environment(
    lmod: Path,
    prefix: Prefix,
    modules: Sequence[Module],
    module_path: Sequence[Path] = (),
    more: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """`lmod` is the command of the prefix's module tool, which may be Environment Modules."""
    style, names = prefix.style, list(map(prefix.style.name, modules))
    env = {**(more or {}), **clean_environment(prefix.software)}
    env.update(style.variables(lmod, module_path or [style.entry(prefix.module_path)]))
    result = capture(["bash", "-c", _LOAD, lmod, *names], env=env)
    loaded = dict(item.partition("=")[::2] for item in result.stdout.split("\0") if item)
    if not set(names) <= set(loaded.get("LOADEDMODULES", "").split(":")):
        raise Failed(f"module load {names[-1]} failed:\n{last_words(result, 12)}")
    return loaded
