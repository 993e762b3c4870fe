"""Writes recipes for version control: easyconfigs/ and locks/ beside a matrix."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from fp8build.host import data
from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix.cells import Matrix
from fp8build.matrix.load import load_matrix
from fp8build.patches.catalog import load_catalog
from fp8build.patches.easyconfig import read_easyconfigs
from fp8build.recipes import layout
from fp8build.recipes.folder import RecipeFolder
from fp8build.recipes.generate import committed_recipes
from fp8build.recipes.render import Recipe
from fp8build.recipes.stacks import stacks_of
from fp8build.recipes.stacks.base import Stack
from fp8build.sources.locks import LockFile, read_lock
from fp8build.util.files import write_atomically


def folder(matrix: Matrix) -> Path:
    return matrix.folder / "easyconfigs"


def stacks_in_folder(matrix: Matrix, prefix: Prefix) -> list[Stack]:
    """Return those of the matrix and of its `extra_recipes`, whose easyconfigs all go beside it."""
    stacks = stacks_of(matrix, prefix, for_any_site=True)
    for index, name in enumerate(matrix.extra_recipes):
        if not (path := matrix.folder / os.path.expanduser(name)).is_file():
            message = f"{path} is not a file.\nName a matrix, starting from this file."
            raise matrix.key_error(["extra_recipes", index], message)
        stacks += stacks_of(load_matrix(path), prefix, for_any_site=True)
    return stacks


def _recipe_folder(matrix: Matrix, stacks: Sequence[Stack], prefix: Prefix) -> RecipeFolder:
    first: dict[Module, tuple[Recipe, Matrix]] = {}
    for stack in stacks:
        for recipe in committed_recipes(stack):
            other, owner = first.setdefault(recipe.module, (recipe, stack.matrix))
            is_same = (other.text, other.checksums) == (recipe.text, recipe.checksums)
            if not is_same and owner is not stack.matrix:
                cause = f"{owner.path} and {stack.matrix.path} give {recipe.module} differently."
                advice = "Give both the same [package] table."
                raise matrix.key_error(["extra_recipes"], f"{cause}\n{advice}")
    recipes = [recipe for recipe, _ in first.values()]
    return RecipeFolder(folder(matrix), recipes, prefix.state / "recipes")


def _changed_locks(stacks: Sequence[Stack]) -> dict[Path, LockFile]:
    locks = {}
    for stack in stacks:
        for spec in stack.lock_specs():
            path, lock = stack.matrix.folder / "locks" / spec.filename, stack.locks.get(spec)
            shipped = data.LOCKS.parent in path.parents and (data.LOCKS / spec.filename).exists()
            if read_lock(spec.model, path) != lock if path.exists() else not shipped:
                locks[path] = lock
    return locks


def check(matrix: Matrix, prefix: Prefix) -> dict[Path, str]:
    """Return what `update` would change. Nothing is written or downloaded."""
    stacks = stacks_in_folder(matrix, prefix)
    paths = [
        stack.matrix.folder / "locks" / spec.filename
        for stack in stacks
        for spec in stack.lock_specs()
        if not stack.locks.find(spec)
    ]
    locked = [stack for stack in stacks if stack.is_locked]
    paths += _changed_locks(locked)
    locks = {path: "stale" if path.exists() else "missing" for path in paths}
    return {**locks, **_recipe_folder(matrix, locked, prefix).differences()}


def lacking_patches(matrix: Matrix, *, generated: bool = True) -> list[str]:
    """Return what is wrong with the patches of each PyTorch recipe, whoever wrote it."""
    catalog, paths = load_catalog(matrix.folder), sorted(folder(matrix).rglob("PyTorch-[0-9]*.eb"))
    recipes = read_easyconfigs([p for p in paths if generated or not layout.is_generated(p)])
    return [
        f"{os.path.relpath(recipe.path)} {problem}"
        for recipe in recipes
        for problem in recipe.patch_problems(catalog)
    ]


def update(matrix: Matrix, tools: HostTools) -> dict[Path, str]:
    """Write the files, and return what was done to each one that changed."""
    stacks = stacks_in_folder(matrix, tools.prefix)
    for stack in stacks:
        if not stack.is_locked:
            with tools.prefix.locked():
                stack.lock(tools)
    changes = _recipe_folder(matrix, stacks, tools.prefix).update()
    for path, lock in _changed_locks(stacks).items():
        write_atomically(path, lock.text())
        changes[path] = "wrote"
    return changes
