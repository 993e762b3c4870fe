"""Loads modules as a user's shell would."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fp8build.errors import Failed
from fp8build.module import Module
from fp8build.prefix import Prefix
from fp8build.process import capture, clean_environment, last_words

_LOAD = 'code=$("$LMOD_CMD" bash load "$@") && eval "$code" && exec env -0'


def loaded_environment(lmod: Path, prefix: Prefix, modules: Sequence[Module]) -> dict[str, str]:
    env = clean_environment(prefix.software)
    env.update(LMOD_CMD=str(lmod), MODULEPATH=str(prefix.module_path), LMOD_IGNORE_CACHE="1")
    result = capture(["bash", "-c", _LOAD, "bash", *map(str, modules)], env=env)
    loaded = dict(item.partition("=")[::2] for item in result.stdout.split("\0") if item)
    if not set(map(str, modules)) <= set(loaded.get("LOADEDMODULES", "").split(":")):
        raise Failed(f"module load {modules[-1]} failed:\n{last_words(result, 12)}")
    return loaded
