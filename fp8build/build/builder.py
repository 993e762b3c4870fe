"""Builds each stack's modules without publishing them, in this process or as a job on a node."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, Optional

from pydantic import BaseModel

from fp8build.build import binaries, fetch
from fp8build.build.installer import Installer
from fp8build.build.log import BuildFailed
from fp8build.build.site_modules import REBUILD_OPTIONS, SiteBuilder
from fp8build.host.arch import host_arch
from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.site_prefix import adopt_permissions
from fp8build.host.tools import HostTools
from fp8build.matrix.load import load_matrix
from fp8build.patches.releases import Releases
from fp8build.recipes.generate import all_recipes, site_modules
from fp8build.recipes.render import Recipe
from fp8build.recipes.stacks import stacks_of
from fp8build.recipes.stacks.base import Stack
from fp8build.results import BuildResult
from fp8build.store.builds import BuildStore, Installation
from fp8build.store.installed import Selection, find_current, is_foreign
from fp8build.store.prune import prune
from fp8build.store.publish import StagedBuild
from fp8build.util import progress
from fp8build.util.errors import Error, Failed, Unavailable
from fp8build.util.files import tail


class Builder:
    def __init__(
        self, tools: HostTools, logs: Callable[[], Path], eb_arguments: Sequence[str]
    ) -> None:
        """Make a builder. `logs` creates the folder for eb's logs, once something is built."""
        self._tools, self._prefix, self._store = tools, tools.prefix, BuildStore(tools.prefix)
        self._logs, self._eb_arguments = logs, eb_arguments
        self._forced = any(option in eb_arguments for option in REBUILD_OPTIONS)
        self._built: set[Installation] = set()
        self._failed: dict[Module, BuildFailed] = {}

    def stage(
        self, stacks: Sequence[Stack], *, hotfix_only: bool = False
    ) -> dict[str, StagedBuild]:
        """Build each target without publishing it. One that fails stops only what requires it."""
        adopt_permissions(self._prefix)
        builds: dict[str, StagedBuild] = {}
        with self._prefix.locked():
            with contextlib.suppress(PermissionError):
                prune(self._prefix)
            for stack in stacks:
                start = time.monotonic()
                target = (hotfix_only and stack.hotfix_module) or stack.module
                staged = StagedBuild(result=BuildResult(status="not-run"), target=str(target))
                required = () if hotfix_only else stack.requires
                staged.requires = [own.module for own in required]
                try:
                    for own in required:
                        if builds[own.target.id].result.verdict != "passed":
                            raise Unavailable(f"{target} needs {own.module}, which was not built.")
                    self._stage(stack, target, staged)
                except Error as error:
                    staged.result = result = _result_of(error)
                    progress.say(str(error) + (f"\nLog: {result.log}" if result.log else ""), "red")
                staged.result.seconds = round(time.monotonic() - start, 1)
                builds[stack.target.id] = staged
        return builds

    def _stage(self, stack: Stack, target: Module, staged: StagedBuild) -> None:
        recipes = fetch.provide_recipes(stack, self._tools)
        for_tests = stack.test_modules if target == stack.module else [stack.test_tools]
        recipes = _needed_for([target, *for_tests], recipes)
        site = SiteBuilder(stack, self._tools, self._eb_arguments)
        if missing := site.missing():
            site.build(self._logs())
        modules = [recipe.module for recipe in recipes]
        staged.live_before = list(filter(None, map(self._store.published, modules)))
        for error in filter(None, map(self._failed.get, modules)):
            raise error
        selection = find_current(self._store, recipes, functools.partial(self._accept, stack))
        for kept in set(selection.values()) - set(staged.live_before):
            if kept.module in modules and (build := self._store.build_of(kept)):
                build.save()  # so that it is not pruned under this run
        self._refuse_to_replace_others(stack, recipes, selection)
        todo = [recipe for recipe in recipes if recipe.module not in selection]
        fetch.fetch_sources(stack, todo, self._prefix, self._tools.offline)
        if target == stack.module:
            fetch.fetch_tests(stack, self._prefix, self._tools.offline)
        for recipe in todo:
            logs = self._logs() / recipe.module.stem
            installer = Installer(self._tools, stack, recipe, selection, logs, self._eb_arguments)
            try:
                selection[recipe.module] = installer.install(forced=self._forced)
                self._built.add(selection[recipe.module])
            except BuildFailed as failure:
                self._failed[recipe.module] = failure
                raise
        staged.installations = [selection[module] for module in [*site_modules(stack), *modules]]
        staged.result = BuildResult(
            status="built" if todo or missing else "current",
            architectures=binaries.architectures(stack, self._tools, target, selection),
            prebuilt=stack.is_prebuilt,
        )

    def _accept(self, stack: Stack, recipe: Recipe, selection: Selection) -> bool:
        if not recipe.is_compiled:
            return True
        try:
            binaries.architectures(stack, self._tools, recipe.module, selection)
        except Failed:
            return False
        return not self._forced or selection[recipe.module] in self._built

    def _refuse_to_replace_others(
        self, stack: Stack, recipes: list[Recipe], selection: Selection
    ) -> None:
        for recipe in recipes:
            stays = selection.get(recipe.module, False) == self._store.published(recipe.module)
            if not stays and is_foreign(self._prefix, recipe):
                file = self._prefix.module_file(recipe.module)
                advice = "It is left as it is. Remove it, or choose another folder with --prefix."
                raise Failed(f"{file} did not come from fp8build.\n{advice}")
        if not self._forced and (why := stack.why_not_replaced(self._prefix)):
            raise Failed(why)


def as_published(stack: Stack, tools: HostTools) -> StagedBuild:
    """Return the stack's published modules, if they are up to date. Nothing is built."""
    module, prefix, store = stack.module, tools.prefix, BuildStore(tools.prefix)
    state = "out of date" if prefix.module_file(module).exists() else "not built"
    not_ready = Unavailable(f"{module} is {state} in {prefix.root}. Run fp8build build.")
    is_locked = stack.is_locked  # a broken lock file is bad input, not a failed build
    try:
        if not is_locked or not all(map(tools.as_built, stack.host_tools)):
            raise not_ready
        chosen = {wanted: tool for wanted in stack.host_tools if (tool := tools.as_built(wanted))}
        recipes = all_recipes(stack, chosen, Releases(prefix, offline=tools.offline))
        recipes = _needed_for([module, *stack.test_modules], recipes)
        modules = [*site_modules(stack), *(recipe.module for recipe in recipes)]
        selection = find_current(store, recipes)
        if any(selection.get(needed, False) != store.published(needed) for needed in modules):
            raise not_ready
        found = binaries.architectures(stack, tools, module, selection)
        fetch.fetch_tests(stack, prefix, tools.offline)
    except Error as error:
        return StagedBuild(result=_result_of(error))
    result = BuildResult(status="current", architectures=found, prebuilt=stack.is_prebuilt)
    installations = [selection[needed] for needed in modules]
    return StagedBuild(result=result, installations=installations, target=str(module))


def _needed_for(modules: Sequence[Module], recipes: list[Recipe]) -> list[Recipe]:
    needed = set(modules)
    for recipe in reversed(recipes):
        if recipe.module in needed:
            needed.update(recipe.dependencies)
    return [recipe for recipe in recipes if recipe.module in needed]


def _result_of(error: Error) -> BuildResult:
    result = BuildResult(status="not-run" if isinstance(error, Unavailable) else "failed")
    result.error = str(error)
    if isinstance(error, BuildFailed):
        result.log, result.log_tail = str(error.log), tail(error.log)
    return result


class BuildSpec(BaseModel):
    """The build of one install prefix, as a job on the prefix's own kind of node."""

    kind: Literal["build"] = "build"
    matrix: Path
    site: Optional[Path] = None
    inputs: str  # the matrix's checksum
    prefix: Prefix
    entries: list[str]  # the ids of its targets
    indexes: list[int] = []  # of their [[pytorch]] tables
    eb_arguments: list[str]
    offline: bool


class StagedBuilds(BaseModel):
    entries: dict[str, StagedBuild]


def execute(spec: BuildSpec, logs: Path, cores: int | None) -> StagedBuilds:
    """Build the spec's entries. `cores` is the limit that a scheduler has set."""
    matrix = load_matrix(spec.matrix, spec.site, spec.indexes)
    if matrix.checksum() != spec.inputs:
        raise Unavailable("The matrix, the source or a patch has changed since the run began.")
    own = [c for c in matrix.cells if c.target.id in spec.entries and c.node.arch == host_arch()]
    stacks = stacks_of(matrix, spec.prefix, own)
    arguments = [*([f"--parallel={cores}"] if cores else []), *spec.eb_arguments]
    tools = HostTools(spec.prefix, offline=spec.offline)
    return StagedBuilds(entries=Builder(tools, lambda: logs, arguments).stage(stacks))
