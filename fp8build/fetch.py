"""Gathers all that a build needs, so that it can run without a network."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fp8build import progress
from fp8build.errors import Error
from fp8build.files import write_atomically
from fp8build.host.needs import Lmod
from fp8build.matrix import Entry
from fp8build.recipes import tree
from fp8build.recipes.render import Recipe
from fp8build.sources import wheels
from fp8build.workspace import Workspace


def prepare(workspace: Workspace, entry: Entry) -> list[Recipe]:
    """Provides the entry's host tools, and returns all its recipes. The prefix must be locked."""
    workspace.provide(Lmod())
    recipes = workspace.stack(entry).recipes(workspace.provide)
    wrappers = [recipe for recipe in recipes if recipe.of_host]
    tree.write(tree.files_for(wrappers, workspace.prefix.host_recipes))
    return recipes


def fetch_sources(workspace: Workspace, entry: Entry, recipes: Iterable[Recipe]) -> None:
    for recipe in recipes:
        folder = workspace.prefix.sources / recipe.module.folder
        wheels.fetch(recipe.wheels, entry.python, folder, offline=workspace.offline)
        if recipe.tar:
            write_atomically(folder / recipe.tar.filename, recipe.tar.content)


def fetch(workspace: Workspace, entries: Sequence[Entry]) -> list[Error]:
    """Fetches for each entry that it can, and returns what went wrong with the others."""
    errors = []
    with workspace.prefix.locked():
        for entry in entries:
            try:
                fetch_sources(workspace, entry, prepare(workspace, entry))
                progress.say(f"{entry.id}: everything is here")
            except Error as error:
                progress.say(f"{entry.id}: {error}", "red")
                errors.append(error)
    return errors
