"""Recipes in the form that EasyBuild's own repository takes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fp8build.build import committed
from fp8build.host.tools import HostTools
from fp8build.matrix.cells import Cell, Matrix
from fp8build.recipes import package
from fp8build.recipes.stacks import stacks_of
from fp8build.recipes.stacks.easyconfig import OLDEST_GENERATION
from fp8build.util import progress
from fp8build.util.errors import BadInput
from fp8build.util.files import is_writable, write_atomically


def export(matrix: Matrix, cells: Sequence[Cell], tools: HostTools, folder: Path) -> list[Path]:
    """Write each recipe with its checksums in it, and its patches beside it."""
    if not is_writable(folder):
        raise BadInput(f"{folder}: cannot write there.\nChoose another folder for --export.")
    if folder.resolve() == committed.folder(matrix).resolve():
        raise BadInput(f"{folder} holds the generated recipes.\nChoose another for --export.")
    files: dict[Path, str | bytes] = {}
    for stack in stacks_of(matrix, tools.prefix, cells):
        if stack.entry.module.of_site and not stack.is_locked:
            with tools.prefix.locked():
                stack.lock(tools)
        if why := stack.why_not_exported():
            progress.say(f"{stack.entry.id} is left out: {why}.", "yellow")
            continue
        libraries = [package.library(stack, module, export=True) for module in stack.libraries]
        for recipe in [*libraries, package.package(stack, export=True)]:
            path = folder / recipe.module.recipe_path
            files[path] = recipe.text
            files.update({path.with_name(patch.name): patch.stored for patch, _ in recipe.patches})
    if not files:
        raise BadInput(
            f"{matrix.path}: no entry is one for upstream.\n"
            f'Add one with from = "easyconfig", on a toolchain from {OLDEST_GENERATION} on.'
        )
    for path, content in files.items():
        write_atomically(path, content)
    return list(files)
