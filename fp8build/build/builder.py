"""Builds each entry's modules, one recipe at a time, so that a failure stops only its own."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fp8build.build import backup, binaries
from fp8build.build.fetch import fetch_sources, missing_of_site, prepare
from fp8build.build.log import BuildFailed, failure_in
from fp8build.host import easybuild
from fp8build.host.module import Module
from fp8build.matrix.cells import PyTorchEntry
from fp8build.recipes import layout
from fp8build.recipes.render import Recipe
from fp8build.recipes.stack import Stack
from fp8build.recipes.wrappers import wraps_another
from fp8build.results import BuildResult
from fp8build.store import installed
from fp8build.store.builds import Build, BuildStore, Installation
from fp8build.store.installed import Chosen
from fp8build.store.publish import StagedBuild, publish
from fp8build.util import progress
from fp8build.util.errors import Error, Failed, Unavailable
from fp8build.util.files import tail
from fp8build.workspace import Workspace


class Builder:
    """The prefix must be locked while it builds."""

    def __init__(
        self, workspace: Workspace, logs: Callable[[], Path], eb_arguments: Sequence[str] = ()
    ) -> None:
        self._workspace = workspace
        self._prefix = workspace.prefix
        self._store = BuildStore(workspace.prefix)
        self._logs = logs
        self._eb_arguments = eb_arguments
        self._forced = bool({"--rebuild", "--force", "-f"} & set(eb_arguments))
        self._tried: dict[Module, Installation | BuildFailed] = {}

    def build(self, entry: PyTorchEntry, only: Module | None = None) -> BuildResult:
        """Builds, and shows the modules to users at once."""
        staged = self.stage(entry, only)
        if staged.result.verdict == "passed":
            publish(self._prefix, {entry.id: staged}, [entry.id])
        return staged.result

    def warn_of_dependents(self) -> None:
        installed.warn_of_dependents(self._prefix, self._tried)

    def stage(self, entry: PyTorchEntry, only: Module | None = None) -> StagedBuild:
        """Builds out of users' sight. With `only`, no more than that module needs."""
        start = time.monotonic()
        target = only or self._workspace.matrix.module_of(entry)
        staged = StagedBuild(result=BuildResult(status="not-run"), target=str(target))
        try:
            self._stage(entry, target, staged)
        except Error as error:
            staged.result = result = _result_of(error)
            progress.say(str(error) + (f"\nLog: {result.log}" if result.log else ""), "red")
        staged.result.seconds = round(time.monotonic() - start, 1)
        return staged

    def _stage(self, entry: PyTorchEntry, target: Module, staged: StagedBuild) -> None:
        recipes = prepare(self._workspace, entry)
        stack = self._workspace.stack(entry)
        recipes = _needed_for([target, stack.tools], recipes)
        if missing := missing_of_site(self._workspace, entry):
            self._workspace.base(entry).build(missing, self._logs, self._eb_arguments)
        for recipe in recipes:
            backup.restore(self._prefix, recipe.module)
        staged.live_before = [one for r in recipes if (one := self._store.live(r.module))]
        chosen = installed.of_site(self._prefix, stack.site_modules)
        for recipe in recipes:
            if found := self._existing(stack, recipe, chosen):
                chosen[recipe.module] = found
        self._refuse_what_is_not_ours(stack, recipes, chosen)
        todo = [recipe for recipe in recipes if recipe.module not in chosen]
        fetch_sources(self._workspace, entry, todo)
        for recipe in todo:
            try:
                made = self._install(stack, recipe, chosen)
            except BuildFailed as error:
                self._tried[recipe.module] = error
                raise
            chosen[recipe.module] = self._tried[recipe.module] = made
        modules = [*stack.site_modules, *(recipe.module for recipe in recipes)]
        staged.installations = [chosen[module] for module in modules]
        staged.result = BuildResult(
            status="built" if todo or missing else "current",
            architectures=_architectures(self._workspace, stack, target, chosen),
            prebuilt=stack.is_prebuilt,
        )

    def _existing(self, stack: Stack, recipe: Recipe, chosen: Chosen) -> Installation | None:
        """The users' build if it will do, else one that an earlier run left unpublished."""
        tried = self._tried.get(recipe.module)
        if isinstance(tried, BuildFailed):
            raise tried
        if self._forced and _is_compiled(recipe) and not tried:
            return None
        finished = [build for build in self._store.builds(recipe.module) if build.record.finished]
        for one in (tried, self._store.live(recipe.module), *(b.installation for b in finished)):
            if one and installed.fits(self._store, one, recipe, chosen):
                if _is_compiled(recipe) and not _passes(self._workspace, stack, one, chosen):
                    continue
                if one != self._store.live(recipe.module) and (build := self._store.build_of(one)):
                    build.save()  # so that it is not pruned under this run
                return one
        return None

    def _refuse_what_is_not_ours(self, stack: Stack, recipes: list[Recipe], chosen: Chosen) -> None:
        for recipe in recipes:
            replaces = chosen.get(recipe.module) != self._store.live(recipe.module)
            if (replaces or recipe.module not in chosen) and installed.is_foreign(
                self._prefix, recipe
            ):
                raise Failed(
                    f"{self._prefix.module_file(recipe.module)} did not come from fp8build.\n"
                    "It is left as it is. Remove it, or choose another folder with --prefix."
                )
        module, interpreter = stack.entry.module, stack.entry.interpreter
        live = self._store.live(module)
        if interpreter and live and not self._forced and wraps_another(live.root, interpreter):
            raise Failed(
                f"{module} stands for another environment than {interpreter.program}, and others "
                'may use it.\nGive the entry another name, or replace it with "-- --rebuild".'
            )

    def _install(self, stack: Stack, recipe: Recipe, chosen: Chosen) -> Installation:
        build = self._store.begin(recipe.module, [chosen[one] for one in recipe.dependencies])
        try:
            with progress.step(f"Building {recipe.module}") as update:
                output = self._run_eb(stack, recipe, chosen, build, update)
            made = build.installation
            if made is None or not installed.is_built_from(recipe, build.record.root):
                raise BuildFailed(recipe.module, "eb ended well, but did not install it.", output)
            try:
                if _is_compiled(recipe):
                    with_it = {**chosen, recipe.module: made}
                    found = _architectures(self._workspace, stack, recipe.module, with_it)
                    build.record.architectures = found
            except Failed as error:
                raise BuildFailed(recipe.module, str(error), output) from None
            root = build.record.root.stat()
            # eb sets no permissions on its log and its test report.
            for log in build.record.root.glob("easybuild/easybuild-*"):
                with contextlib.suppress(PermissionError):
                    log.chmod(root.st_mode & 0o666)
                    os.chown(log, -1, root.st_gid)
            build.record.finished = True
            build.save()
        except BaseException:
            self._store.discard(build)
            raise
        return made

    def _run_eb(
        self,
        stack: Stack,
        recipe: Recipe,
        chosen: Chosen,
        build: Build,
        update: Callable[[str], None],
    ) -> Path:
        """Returns the file with eb's output."""
        module, prefix = recipe.module, self._prefix
        staged = prefix.state / "recipes"
        root = prefix.host_recipes if recipe.of_host else staged
        layout.write(layout.files_for([recipe], root))
        logs = self._logs() / module.stem
        on_site = any(one.of_site for one in recipe.dependencies)
        robot, release = self._workspace.base(stack.entry).prepare() if on_site else ([], None)
        kept = [one.root / "easybuild" for one in chosen.values() if one.module.of_site]
        code = easybuild.build(
            root / module.recipe_path,
            prefix,
            robot_paths=[staged, prefix.host_recipes, *robot, *kept],
            capabilities=stack.entry.capabilities,
            lmod=self._workspace.lmod().program,
            logs=logs,
            extra=self._eb_arguments,
            on_step=update,
            into=(build.record.root.parent.parent, build.modules),
            module_path=self._store.module_path(list(chosen.values())),
            kind="on site" if on_site else "on host",
            release=release,
        )
        if code:
            raise failure_in(logs, module, code, prefix.build)
        return logs / "eb.out"


def _is_compiled(recipe: Recipe) -> bool:
    """From a source that the user gave, as against a wrapper or PyTorch itself."""
    return recipe.of_package or recipe.tar is not None


def _needed_for(modules: Sequence[Module], recipes: list[Recipe]) -> list[Recipe]:
    needed = set(modules)
    for recipe in reversed(recipes):
        if recipe.module in needed:
            needed.update(recipe.dependencies)
    return [recipe for recipe in recipes if recipe.module in needed]


def as_installed(workspace: Workspace, entry: PyTorchEntry) -> StagedBuild:
    """Builds nothing, and says whether the modules that users have are fit to test."""
    module = workspace.matrix.module_of(entry)
    state = "out of date" if workspace.prefix.module_file(module).exists() else "not built"
    not_ready = Unavailable(f"{module} is {state} in {workspace.prefix.root}. Run fp8build build.")
    stack = workspace.known_stack(entry)
    tools = {need: workspace.host.as_built(need) for need in stack.needs} if stack else {}
    found = {need: tool for need, tool in tools.items() if tool}
    try:
        if stack is None or len(found) < len(tools):
            raise not_ready
        recipes = _needed_for([module, stack.tools], stack.recipes(found.__getitem__))
        base = installed.of_site(workspace.prefix, stack.site_modules)
        chosen = installed.live_and_current(workspace.prefix, recipes, base)
        if len(chosen) < len(recipes) + len(stack.site_modules):
            raise not_ready
        architectures = _architectures(workspace, stack, module, chosen)
    except Error as error:
        return StagedBuild(result=_result_of(error))
    result = BuildResult(status="current", architectures=architectures, prebuilt=stack.is_prebuilt)
    return StagedBuild(result=result, installations=list(chosen.values()), target=str(module))


def verify(workspace: Workspace, entry: PyTorchEntry) -> BuildResult:
    return as_installed(workspace, entry).result


def _architectures(workspace: Workspace, stack: Stack, module: Module, chosen: Chosen) -> list[str]:
    """Those of the package's or a library's device code. Raises Failed if it is not as declared."""
    build = BuildStore(workspace.prefix).build_of(chosen[module])
    if build and build.record.architectures is not None:
        return build.record.architectures
    binaries.check_search_paths(chosen[module].root)
    cuobjdump = _cuobjdump(workspace, stack, chosen)
    if not cuobjdump or stack.is_prebuilt:
        return []
    is_package = module == stack.module
    folders = [chosen[part].root for part in [module, *(stack.libraries if is_package else [])]]
    given = stack.package.device_code if stack.package else ()
    found = binaries.device_code(folders, cuobjdump, stack.entry.capabilities, given)
    if is_package and not found:
        raise Failed(
            "The build holds no CUDA code, though its PyTorch entry names a toolkit.\n"
            "Make the package use nvcc, or remove cuda from the entry."
        )
    return found


def _cuobjdump(workspace: Workspace, stack: Stack, chosen: Chosen) -> list[str] | None:
    if stack.base and stack.base.cuda:
        return [str(chosen[stack.base.cuda].root / "bin" / "cuobjdump")]
    toolkit = stack.cuda and workspace.host.find(stack.cuda)
    return toolkit.programs["cuobjdump"] if toolkit else None


def _passes(workspace: Workspace, stack: Stack, one: Installation, chosen: Chosen) -> bool:
    try:
        _architectures(workspace, stack, one.module, {**chosen, one.module: one})
    except Failed:
        return False
    return True


def _result_of(error: Error) -> BuildResult:
    return BuildResult(
        status="not-run" if isinstance(error, Unavailable) else "failed",
        error=str(error),
        log=str(error.log) if isinstance(error, BuildFailed) else None,
        log_tail=tail(error.log) if isinstance(error, BuildFailed) else None,
    )
