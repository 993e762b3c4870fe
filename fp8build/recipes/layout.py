"""A folder of recipes in upstream's layout."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from fp8build.host.module import Module
from fp8build.recipes.render import MARK, Recipe
from fp8build.util.errors import BadInput
from fp8build.util.files import read_text, write_atomically

_CHECKSUMS = "checksums.json"
_DEPENDENCY = re.compile(r"^    \('(.+?)', '(.+?)'(?:, '(.*?)')?(?:, SYSTEM)?\),$", re.MULTILINE)


def files_for(recipes: Iterable[Recipe], root: Path) -> dict[Path, str]:
    """Return the content of each file. Other people's entries in checksums.json are kept."""
    files: dict[Path, str] = {}
    sums: dict[Path, dict[str, str]] = {}
    for recipe in recipes:
        path = root / recipe.module.recipe_path
        files[path] = recipe.text
        if recipe.checksums:
            sums.setdefault(path.with_name(_CHECKSUMS), {}).update(recipe.checksums)
    for path, own in sums.items():
        shared = any(not is_generated(other) for other in path.parent.glob("*.eb"))
        kept = _read_checksums(path) if shared else {}
        files[path] = json.dumps({**kept, **own}, indent=4, sort_keys=True) + "\n"
    return files


def _read_checksums(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(read_text(path) or "{}"))
    except (ValueError, TypeError) as error:
        raise BadInput(f"{path}: {error}.\nCorrect the file, or delete it.") from None


def is_generated(path: Path) -> bool:
    return read_text(path).startswith(MARK)


def _is_package(path: Path) -> bool:
    return path.suffix == ".eb" and "-PyTorch-" in path.stem


def _provides(path: Path, name: str, version: str, suffix: str) -> bool:
    """Return whether the easyconfig provides this dependency, which names no toolchain."""
    module = Module.of_easyconfig(path.name)
    found = module and (module.name, module.version, module.suffix)
    return path.stem == f"{name}-{version}{suffix}" or found == (name, version, suffix)


def leftovers(files: Mapping[Path, str], root: Path) -> list[Path]:
    """Return the generated files that neither this matrix nor another package needs."""
    recipes = set(root.glob("*/*/*.eb"))
    old = {path for path in recipes if path not in files and is_generated(path)}
    own = {path.parent for path in files if _is_package(path)}
    others = {path for path in old if path.parent not in own and _is_package(path)}
    listed = "".join(map(read_text, others))
    needed = _DEPENDENCY.findall(listed)
    old = {path for path in old - others if not any(_provides(path, *item) for item in needed)}
    in_use = {path.parent for path in recipes - old} | {path.parent for path in files}
    sums = {path.with_name(_CHECKSUMS) for path in old if path.parent not in in_use}
    return sorted(old | {path for path in sums if path.exists()})


def differences(files: Mapping[Path, str], root: Path) -> dict[Path, str]:
    """Mark each file that is not up to date as "missing", "stale" or "left over"."""
    changed = {
        path: "stale" if path.exists() else "missing"
        for path, text in files.items()
        if read_text(path) != text
    }
    return {**changed, **dict.fromkeys(leftovers(files, root), "left over")}


def write(files: Mapping[Path, str]) -> None:
    for path in files:
        if path.suffix == ".eb" and path.exists() and not is_generated(path):
            raise BadInput(f"{path} was not written by fp8build.\nMove it away first.")
    for path, text in files.items():
        write_atomically(path, text)
