"""Recipes in the form that EasyBuild's own repository takes."""

from __future__ import annotations

from pathlib import Path

from fp8build.matrix.cells import PyTorchEntry
from fp8build.recipes import package
from fp8build.util import progress
from fp8build.util.errors import BadInput
from fp8build.util.files import is_writable, write_atomically
from fp8build.workspace import Workspace

# Upstream takes new recipes for its six newest toolchain generations, as of EasyBuild 5.4.
OLDEST_GENERATION = "2023a"
_OLDEST_GCC = 12


def _why_not(workspace: Workspace, entry: PyTorchEntry) -> str | None:
    if not (entry.easyconfig and entry.toolchain):
        return "it does not stand on an easyconfig with a toolchain"
    base, version = workspace.stack(entry).base, entry.toolchain.version
    assert base
    is_year = version.startswith("20")
    old_gcc = int((base.gcc or "0").partition(".")[0]) < _OLDEST_GCC
    if entry.easybuild or (version[:4] < OLDEST_GENERATION[:4] if is_year else old_gcc):
        return f"upstream takes nothing for toolchains before {OLDEST_GENERATION}"
    if workspace.matrix.source.libraries and not base.cmake:
        return "its toolchain has no CMake"
    return None


def export(workspace: Workspace, entries: list[PyTorchEntry], folder: Path) -> list[Path]:
    """Writes each recipe with its checksums in it, and its patches beside it."""
    if not is_writable(folder):
        raise BadInput(f"{folder}: cannot write there.\nChoose another folder for --export.")
    if folder.resolve() == (workspace.matrix.folder / "easyconfigs").resolve():
        raise BadInput(f"{folder} holds the generated recipes.\nChoose another for --export.")
    files: dict[Path, str | bytes] = {}
    for entry in entries:
        if entry.easyconfig and workspace.known_stack(entry) is None:
            with workspace.prefix.locked():
                workspace.stack(entry)
        if why := _why_not(workspace, entry):
            progress.say(f"{entry.id} is left out: {why}.", "yellow")
            continue
        stack = workspace.stack(entry)
        recipes = [package.library(stack, one, export=True) for one in stack.libraries]
        for recipe in [*recipes, package.package(stack, export=True)]:
            path = folder / recipe.module.recipe_path
            files[path] = recipe.text
            files.update({path.with_name(patch.name): patch.stored for patch, _ in recipe.patches})
    if not files:
        raise BadInput(
            f"{workspace.matrix.path}: no entry is one for upstream.\n"
            f'Add one with from = "easyconfig", on a toolchain from {OLDEST_GENERATION} on.'
        )
    for path, content in files.items():
        write_atomically(path, content)
    return list(files)
