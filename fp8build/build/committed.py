"""Writes recipes for version control: easyconfigs/ and locks/ beside a matrix, or for upstream."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from fp8build.host import data
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix.cells import Cell, Matrix
from fp8build.patches.catalog import load_catalog
from fp8build.patches.easyconfig import read_easyconfigs
from fp8build.recipes import layout
from fp8build.recipes.generate import library_recipe, package_recipe, portable_recipes
from fp8build.recipes.stacks import stacks_of
from fp8build.recipes.stacks.base import Stack
from fp8build.recipes.stacks.easyconfig import OLDEST_GENERATION
from fp8build.util import progress
from fp8build.util.errors import BadInput
from fp8build.util.files import is_writable, write_atomically


def folder(matrix: Matrix) -> Path:
    return matrix.folder / "easyconfigs"


def _files(matrix: Matrix, stacks: Sequence[Stack]) -> dict[Path, str]:
    recipes = [recipe for stack in stacks for recipe in portable_recipes(stack)]
    files = layout.files_for(recipes, folder(matrix))
    for stack in stacks:
        for spec in stack.lock_specs():
            path = matrix.folder / "locks" / spec.filename
            shipped = data.LOCKS.parent in path.parents and (data.LOCKS / spec.filename).exists()
            if spec.is_current or not (path.exists() or shipped):
                files[path] = stack.locks.get(spec).text()
    return files


def check(matrix: Matrix, prefix: Prefix) -> dict[Path, str]:
    """Return what `update` would change. Nothing is written or downloaded."""
    stacks = stacks_of(matrix, prefix)
    missing = [spec for s in stacks for spec in s.lock_specs() if not s.locks.find(spec)]
    files = _files(matrix, [stack for stack in stacks if stack.is_locked])
    locks = {matrix.folder / "locks" / spec.filename: "missing" for spec in missing}
    return {**locks, **layout.differences(files, folder(matrix))}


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
    stacks = stacks_of(matrix, tools.prefix)
    for stack in stacks:
        if not stack.is_locked:
            with tools.prefix.locked():
                stack.lock(tools)
    files = _files(matrix, stacks)
    changes = layout.differences(files, folder(matrix))
    layout.write(files)
    for path in layout.leftovers(files, folder(matrix)):
        path.unlink()
        with contextlib.suppress(OSError):  # the folder may have other files
            path.parent.rmdir()
    return {path: "wrote" if path in files else "removed" for path in changes}


def export(matrix: Matrix, cells: Sequence[Cell], tools: HostTools, target: Path) -> list[Path]:
    """Write each recipe with its checksums in it, and its patches beside it."""
    if not is_writable(target):
        raise BadInput(f"{target}: cannot write there.\nChoose another folder for --export.")
    if target.resolve() == folder(matrix).resolve():
        raise BadInput(f"{target} holds the generated recipes.\nChoose another for --export.")
    files: dict[Path, str | bytes] = {}
    for stack in stacks_of(matrix, tools.prefix, cells):
        if stack.entry.module.of_site and not stack.is_locked:
            with tools.prefix.locked():
                stack.lock(tools)
        if why := stack.why_not_exported():
            progress.say(f"{stack.entry.id} is left out: {why}.", "yellow")
            continue
        libraries = [library_recipe(stack, module, export=True) for module in stack.libraries]
        for recipe in [*libraries, package_recipe(stack, export=True)]:
            path = target / recipe.module.recipe_path
            files[path] = recipe.text
            files.update({path.with_name(patch.name): patch.stored for patch, _ in recipe.patches})
    if not files:
        advice = f'Add one with from = "easyconfig", on a toolchain from {OLDEST_GENERATION} on.'
        raise BadInput(f"{matrix.path}: no entry is one for upstream.\n{advice}")
    for path, content in files.items():
        write_atomically(path, content)
    return list(files)
