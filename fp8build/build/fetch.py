"""Gathers all that a build needs, so that it can run without a network."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from fp8build.host.module import Module
from fp8build.host.requirements import module_tool
from fp8build.matrix.cells import PyTorchEntry
from fp8build.matrix.pytest_paths import gather_tests
from fp8build.patches.package import require_wheels_fit
from fp8build.recipes import layout
from fp8build.recipes.faults import require_fit
from fp8build.recipes.render import Recipe
from fp8build.sources import conda, pypi, wheels
from fp8build.store import installed
from fp8build.util import progress
from fp8build.util.errors import Error
from fp8build.util.files import write_atomically
from fp8build.workspace import Workspace


def prepare(workspace: Workspace, entry: PyTorchEntry) -> list[Recipe]:
    """Provides the entry's host tools, and returns all its recipes. The prefix must be locked."""
    workspace.provide(module_tool(workspace.prefix.naming))
    recipes = workspace.stack(entry).recipes(workspace.provide)
    wrappers = [recipe for recipe in recipes if recipe.of_host]
    layout.write(layout.files_for(wrappers, workspace.prefix.host_recipes))
    return recipes


def fetch_sources(workspace: Workspace, entry: PyTorchEntry, recipes: Iterable[Recipe]) -> None:
    stack, offline = workspace.stack(entry), workspace.offline
    for recipe in recipes:
        folder = workspace.prefix.sources / recipe.module.folder
        if below := workspace.prefix.parent:
            _borrow(recipe, below.sources / recipe.module.folder, folder)
        wheels.fetch(recipe.wheels, stack.python_minor, folder, offline=offline)
        conda.fetch(recipe.packages, folder, offline=offline)
        if recipe.sdist:
            pypi.fetch(workspace.matrix.source, recipe.sdist, folder, offline=offline)
        if recipe.tar:
            write_atomically(folder / recipe.tar.filename, recipe.tar.content)
        for patch, _ in recipe.patches:
            write_atomically(folder / patch.name, patch.stored)
        if recipe.module == entry.module and recipe.patches:
            require_fit(stack, workspace.prefix)
        if recipe.module == stack.module and (series := workspace.matrix.source.dependency_patches):
            require_wheels_fit(series, [folder / wheel.filename for wheel in recipe.wheels])
        if recipe.module == stack.module and workspace.matrix.source.project:
            gather_tests(workspace.matrix, (), workspace.package_files(entry))  # before it builds


def missing_of_site(workspace: Workspace, entry: PyTorchEntry) -> list[Module]:
    modules = workspace.stack(entry).site_modules
    return [one for one in modules if one not in installed.of_site(workspace.prefix, [one])]


def _borrow(recipe: Recipe, site: Path, folder: Path) -> None:
    names = [file.filename for file in recipe.downloads]
    for name in [*names, *([recipe.sdist.filename] if recipe.sdist else [])]:
        if (site / name).exists() and not (folder / name).exists():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(site / name)


def fetch(
    workspace: Workspace, entries: Sequence[PyTorchEntry], target: Workspace | None = None
) -> list[Error]:
    """Fetches for each entry that it can, and returns what went wrong with the others.

    `target` has the tree to be built, if that is a node's.
    """
    errors = []
    with workspace.prefix.locked():
        for entry in entries:
            try:
                fetch_sources(workspace, entry, prepare(workspace, entry))
                if workspace.stack(entry).base:
                    workspace.base(entry).prepare()
                if missing := missing_of_site(target or workspace, entry):
                    (target or workspace).base(entry).fetch(missing)
                progress.say(f"{entry.id}: everything is here")
            except Error as error:
                progress.say(f"{entry.id}: {error}", "red")
                errors.append(error)
    return errors
