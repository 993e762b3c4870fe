"""Gathers all that a build needs, so that it can run without a network."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from packaging.version import InvalidVersion, Version

from fp8build.build.site_modules import SiteBuilder
from fp8build.host.arch import host_arch
from fp8build.host.conda import CHANNEL_VARIABLE
from fp8build.host.prefix import Prefix
from fp8build.host.site_prefix import adopt_permissions
from fp8build.host.tools import HostTools
from fp8build.matrix.pytest_paths import gather_tests
from fp8build.patches.package import check_wheels
from fp8build.patches.releases import Releases
from fp8build.recipes import layout
from fp8build.recipes.generate import all_recipes, package_recipe, portable_recipes
from fp8build.recipes.render import Recipe
from fp8build.recipes.stacks.base import Stack
from fp8build.sources import conda, pypi, wheels
from fp8build.sources.metadata import Metadata
from fp8build.util import progress
from fp8build.util.errors import Error, Failed, Unavailable
from fp8build.util.files import write_atomically


def provide_recipes(stack: Stack, tools: HostTools) -> list[Recipe]:
    """Provide the stack's locks and host tools, and return all its recipes."""
    tools.provide(tools.module_tool)
    _lock(stack, tools)
    chosen = {wanted: tools.provide(wanted) for wanted in stack.host_tools}
    recipes = all_recipes(stack, chosen, Releases(tools.prefix, offline=tools.offline))
    wrappers = [recipe for recipe in recipes if recipe.of_host]
    layout.write(wrappers, tools.prefix.host_recipes)
    return recipes


def _lock(stack: Stack, tools: HostTools) -> None:
    stack.lock(tools)
    if not tools.offline and (warning := stack.source.check_origin()):
        progress.say(f"warning: {warning}", "yellow")


def fetch_sources(stack: Stack, recipes: Iterable[Recipe], prefix: Prefix, offline: bool) -> None:
    """Fetch the recipes' sources, and check that their patches apply and the tests exist."""
    source, required = stack.package.source, {own.module for own in stack.requires}
    for recipe in (recipe for recipe in recipes if recipe.module not in required):
        folder = prefix.sources / recipe.module.folder
        if recipe.module == stack.module:
            _check_version(stack, stack.package.metadata)
        if prefix.parent:
            _link_downloads(recipe, prefix.parent.sources / recipe.module.folder, folder)
        wheels.fetch(recipe.wheels, stack.python_minor, folder, offline=offline)
        conda.fetch(recipe.packages, stack.arch, folder, offline=offline)
        if recipe.sdist:
            pypi.fetch(stack.source.remote, recipe.sdist, folder, offline=offline)
        if recipe.tar:
            recipe.tar.write(folder)
        for patch, _ in recipe.patches:
            write_atomically(folder / patch.name, patch.stored)
        if recipe.module == stack.entry.module:
            stack.check_patches(prefix)
        if recipe.module == stack.module and source.dependency_patches:
            paths = [folder / wheel.filename for wheel in recipe.wheels]
            check_wheels(source.dependency_patches, paths)
        if recipe.module == stack.module and source.is_remote:
            gather_tests(stack.package, files := stack.fetched_files(prefix))
            _check_version(stack, Metadata(files or {}))


def fetch_tests(stack: Stack, prefix: Prefix, offline: bool) -> None:
    """Fetch a built package's archive again if it is gone, since it has the tests."""
    archive = stack.package_lock and stack.package_lock.archive
    if archive and not (prefix.sources / stack.module.folder / archive.filename).exists():
        fetch_sources(stack, [package_recipe(stack)], prefix, offline)


def _check_version(stack: Stack, metadata: Metadata) -> None:
    """Refuse, before a long compile, a source that is certain to install another version."""
    stated, version = metadata.certain_version, Version(stack.module.version)
    with contextlib.suppress(InvalidVersion):
        if stated and version not in (Version(stated), Version(Version(stated).public)):
            cause = f"The source is version {stated}, so it cannot be built as {stack.module}."
            raise Failed(f'{cause}\nWrite version = "{stated}" in [package], or change the source.')


def _link_downloads(recipe: Recipe, site: Path, folder: Path) -> None:
    names = [file.filename for file in recipe.downloads]
    for name in [*names, *([recipe.sdist.filename] if recipe.sdist else [])]:
        if (site / name).exists() and not (folder / name).exists():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(site / name)


def fetch_stacks(
    stacks: Sequence[Stack], tools: HostTools, target: Prefix | None = None
) -> list[Error]:
    """Fetch for each stack, and return the errors. `target` is a node's prefix to be built."""
    errors, target_tools = [], HostTools(target, offline=tools.offline) if target else tools
    adopt_permissions(tools.prefix)
    with tools.prefix.locked():
        for stack in stacks:
            try:
                is_native = stack.arch == host_arch()
                (_fetch_native if is_native else _fetch_foreign)(stack, tools, target_tools)
                progress.say(f"{stack.target}: everything is here")
            except Error as error:
                progress.say(f"{stack.target}: {error}", "red")
                errors.append(error)
    return errors


def _fetch_native(stack: Stack, tools: HostTools, target: HostTools) -> None:
    fetch_sources(stack, provide_recipes(stack, tools), tools.prefix, tools.offline)
    if stack.toolchain_lock:
        stack.site_recipes(tools).download()
    if (site := SiteBuilder(stack, target)).missing():
        site.fetch()


def _fetch_foreign(stack: Stack, tools: HostTools, target: HostTools) -> None:
    """Fetch for a node of another architecture. None of its programs is run."""
    tools.provide(tools.module_tool)
    _lock(stack, tools)
    prefix = tools.prefix.for_arch(stack.arch)
    fetch_sources(stack, portable_recipes(stack), prefix, tools.offline)
    if stack.toolchain_lock:
        stack.site_recipes(tools).download()
    if missing := SiteBuilder(stack, target).missing():
        cause = f"eb chooses the sources of {missing[-1]} by the host's processor"
        progress.say(f"warning: {cause}, so the node will fetch them itself.", "yellow")
    lacking = []
    for wanted in () if tools.offline else (target.module_tool, *stack.host_tools):
        try:
            target.fetch_for(wanted, stack.arch)
        except Unavailable as error:
            lacking.append(f"{wanted}: {str(error).splitlines()[1]}")
    if lacking:
        advice = f"All else is here. The node needs its own, or a mirror in {CHANNEL_VARIABLE}."
        raise Unavailable("\n".join(["conda-forge gave not all host tools.", *lacking, advice]))
