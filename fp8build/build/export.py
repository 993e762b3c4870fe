"""Writes recipes for others to take: easyconfigs for upstream, or an EasyStack file."""

from __future__ import annotations

import datetime
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from fp8build.build import committed
from fp8build.host import easybuild
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix import exclusions
from fp8build.matrix.cells import Matrix, targets_of
from fp8build.patches.easyconfig import read_easyconfig_text, read_easyconfigs
from fp8build.recipes import amend, seal
from fp8build.recipes.folder import RecipeFolder, refuse_to_replace
from fp8build.recipes.generate import library_recipe, package_recipe
from fp8build.recipes.render import MARK, Recipe
from fp8build.recipes.stacks.base import Stack
from fp8build.recipes.stacks.easyconfig import OLDEST_GENERATION
from fp8build.util import progress
from fp8build.util.errors import BadInput, Unavailable
from fp8build.util.files import is_writable


def select(matrix: Matrix, prefix: Prefix, *selection: Sequence[str]) -> list[Stack]:
    """Return the stacks that Matrix.select chooses, among those of `extra_recipes` too."""
    stacks = committed.stacks_in_folder(matrix, prefix)
    cells = [cell for stack in stacks for cell in stack.matrix.cells if cell.entry is stack.entry]
    chosen = replace(matrix, cells=tuple(dict.fromkeys(cells))).select(*selection)
    first = {target.module: target for target in reversed(targets_of(chosen))}  # of any processor
    return [stack for stack in stacks if first.get(stack.module) == stack.target]


def for_upstream(
    matrix: Matrix, stacks: Sequence[Stack], tools: HostTools, target: Path
) -> list[Path]:
    """Write each recipe with its checksums in it, and its patches beside it."""
    if not is_writable(target):
        raise BadInput(f"{target}: cannot write there.\nChoose another folder for --export.")
    if target.resolve() == committed.folder(matrix).resolve():
        raise BadInput(f"{target} holds the generated recipes.\nChoose another for --export.")
    recipes = []
    for stack in stacks:
        if stack.entry.module.of_site and not stack.is_locked:
            with tools.prefix.locked():
                stack.lock(tools)
        if why := stack.why_not_exported():
            progress.say(f"The package for {stack.target.id} is left out: {why}.", "yellow")
            continue
        recipes += [library_recipe(stack, module, export=True) for module in stack.libraries]
        recipes.append(package_recipe(stack, export=True))
    with tools.prefix.locked():
        of_site = {stack.entry: stack for stack in stacks if stack.entry.module.of_site}
        amended = _amended_pytorch(list(of_site.values()), tools)
    recipes += amended.values()
    if not recipes:
        advice = f'Add one with from = "easyconfig", on a toolchain from {OLDEST_GENERATION} on.'
        raise BadInput(f"{matrix.path}: no entry is one for upstream.\n{advice}")
    return RecipeFolder(target, recipes).export(amended)


def _amended_pytorch(stacks: Sequence[Stack], tools: HostTools) -> dict[str, Recipe]:
    """Return each easyconfig of PyTorch that lacks a patch or an exclusion, by its earlier text."""
    paths = {}
    for stack in stacks:
        try:
            paths[stack] = stack.site_recipes(tools).find(stack.entry.module)
        except Unavailable as error:
            progress.say(f"{stack.entry.module} is not amended: {error}", "yellow")
    recipes, today = {}, datetime.date.today()
    for stack, found in zip(paths, read_easyconfigs(list(paths.values()))):
        rules = {
            rule.tests: rule
            for rule in exclusions.for_source_builds(stack.matrix)
            if not found.from_wheels and rule.tests not in found.excluded_tests
            if rule.expires >= today and (not rule.pytorch or found.version in rule.pytorch)
        }
        if (patches := found.lacking(stack.patches)) or rules:
            before = read_easyconfig_text(found.path)
            text = seal.body_of(before.replace("\r\n", "\n"))
            text = amend.with_exclusions(
                amend.with_patches(text, found, patches), [*rules.values()]
            )
            applied = tuple(patch.applied for patch in patches)
            recipes[before] = Recipe(stack.entry.module, f"{text.rstrip()}\n", (), patches=applied)
    return recipes


def easystack(matrix: Matrix, stacks: Sequence[Stack], path: Path) -> str:
    """Return the text for `path`: the packages' recipes. eb finds their dependencies itself."""
    if path.is_dir() or not is_writable(path.absolute().parent):
        raise BadInput(f"{path}: cannot write there.\nChoose another file for --easystack.")
    if path.exists() and not seal.is_intact(path, read_easyconfig_text(path).replace("\r\n", "\n")):
        refuse_to_replace([path])
    # One eb reads the file, and the recipes for an older one are only for that.
    versions = {stack.easybuild_version for stack in stacks}
    version = next(iter(versions)) if len(versions) == 1 else None
    items: dict[str, object] = {}
    for stack in stacks:
        name = stack.module.recipe_path.name
        if stack.easybuild_version != version:
            cause = f"{stack.target.id} is left out: it needs EasyBuild {stack.easybuild_version}."
            progress.say(f"{cause} Give it a file of its own with --pytorch.", "yellow")
        elif stack.package.table.capabilities and stack.capabilities:
            options = {"cuda-compute-capabilities": ",".join(map(str, stack.capabilities))}
            items[name] = {name: {"options": options}}
        else:
            items[name] = name
    if not items:
        raise BadInput("The entries need different releases of EasyBuild.\nChoose with --pytorch.")
    robot = os.path.relpath(committed.folder(matrix), path.absolute().parent)
    command = ["eb", "--easystack", path.name, "--robot", robot]
    command += ["--experimental"] if easybuild.is_before_5(version) else []
    head = f"{MARK} In this file's folder, run:\n#   {' '.join(shlex.join(command).split())}\n"
    if any(stack.entry.module.of_site for stack in stacks):
        head += '# To patch a source build of PyTorch, add: --hooks "$(fp8build hooks)"\n'
    body = yaml.safe_dump({"easyconfigs": list(items.values())})
    return seal.sealed(path, head + body)
