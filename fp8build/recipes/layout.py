"""A folder of recipes in upstream's layout."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from fp8build.patches.easyconfig import read_easyconfig_text
from fp8build.recipes.render import MARK, Recipe
from fp8build.util.files import write_atomically

CHECKSUMS = "checksums.json"


def is_generated(path: Path) -> bool:
    return read_easyconfig_text(path).startswith(MARK)


def write(recipes: Iterable[Recipe], root: Path) -> None:
    """Write the recipes into one of the prefix's own folders."""
    for recipe in recipes:
        write_atomically(path := root / recipe.module.recipe_path, recipe.text)
        if recipe.checksums:
            write_atomically(path.with_name(CHECKSUMS), checksums_text(recipe.checksums))


def checksums_text(checksums: Mapping[str, object]) -> str:
    return json.dumps(checksums, indent=4, sort_keys=True) + "\n"
