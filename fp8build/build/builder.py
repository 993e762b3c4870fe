"""Builds each entry's modules, one recipe at a time, so that a failure stops only its own."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fp8build import easybuild, progress
from fp8build.build import backup, binaries, installed
from fp8build.build.log import first_error
from fp8build.errors import Error, Failed, Unavailable
from fp8build.fetch import fetch_sources, prepare
from fp8build.files import read_text
from fp8build.matrix import Entry
from fp8build.module import Module
from fp8build.recipes import tree
from fp8build.recipes.render import Recipe
from fp8build.recipes.stack import Stack
from fp8build.recipes.wrappers import wraps_another
from fp8build.results import BuildResult
from fp8build.workspace import Workspace


class BuildFailed(Failed):
    def __init__(self, module: Module, cause: str, log: Path) -> None:
        super().__init__(f"{module} did not build:\n{cause}")
        self.log = log


class Builder:
    """The prefix must be locked while it builds."""

    def __init__(
        self, workspace: Workspace, logs: Callable[[], Path], eb_arguments: Sequence[str] = ()
    ) -> None:
        self._workspace = workspace
        self._prefix = workspace.prefix
        self._logs = logs
        self._eb_arguments = eb_arguments
        self._tried: dict[Module, BuildFailed | None] = {}

    def build(self, entry: Entry) -> BuildResult:
        start = time.monotonic()
        try:
            result = self._build(entry)
        except Error as error:
            result = _result_of(error)
            progress.say(str(error) + (f"\nLog: {result.log}" if result.log else ""), "red")
        result.seconds = round(time.monotonic() - start, 1)
        return result

    def _build(self, entry: Entry) -> BuildResult:
        recipes = prepare(self._workspace, entry)
        stack = self._workspace.stack(entry)
        for recipe in recipes:
            backup.restore(self._prefix, recipe.module)
            if failure := self._tried.get(recipe.module):
                raise failure
        todo = self._to_build(stack, recipes)
        fetch_sources(self._workspace, entry, todo)
        # A module that is replaced comes back unless all that stand on it build too.
        with contextlib.ExitStack() as backups:
            for recipe in todo:
                try:
                    with contextlib.ExitStack() as own:
                        is_new = not self._prefix.module_file(recipe.module).exists()
                        keeper = own if is_new else backups
                        keeper.enter_context(backup.replacing(self._prefix, recipe.module))
                        self._install(stack, recipe)
                except BuildFailed as error:
                    self._tried[recipe.module] = error
                    raise
        self._tried.update(dict.fromkeys(recipe.module for recipe in todo))
        architectures = _inspect(self._workspace, stack, stack.module)
        return BuildResult(status="built" if todo else "current", architectures=architectures)

    def warn_of_dependents(self) -> None:
        rebuilt = [module for module, failure in self._tried.items() if failure is None]
        for module in rebuilt:
            if names := installed.left_behind(self._prefix, module):
                text = f"warning: {module} is newer than {', '.join(names)}. Build these too."
                progress.say(text, "yellow")

    def _to_build(self, stack: Stack, recipes: list[Recipe]) -> list[Recipe]:
        forced = bool({"--rebuild", "--force", "-f"} & set(self._eb_arguments))
        again = [
            recipe.module
            for recipe in recipes
            if recipe.tar and recipe.module not in self._tried
            if forced or not _passes(self._workspace, stack, recipe.module)
        ]
        todo = installed.outdated(self._prefix, recipes, again)
        for recipe in todo:
            if installed.is_foreign(self._prefix, recipe):
                raise Failed(
                    f"{self._prefix.module_file(recipe.module)} did not come from fp8build.\n"
                    "It is left as it is. Remove it, or choose another folder with --prefix."
                )
        module, interpreter = stack.entry.module, stack.entry.interpreter
        folder = self._prefix.install_folder(module)
        if interpreter and not forced and wraps_another(folder, interpreter):
            raise Failed(
                f"{module} stands for another environment than {interpreter.program}, and others "
                'may use it.\nGive the entry another name, or replace it with "-- --rebuild".'
            )
        return todo

    def _install(self, stack: Stack, recipe: Recipe) -> None:
        module, prefix = recipe.module, self._prefix
        staged = prefix.state / "recipes"
        root = prefix.host_recipes if recipe.of_host else staged
        tree.write(tree.files_for([recipe], root))
        logs = self._logs() / module.stem
        with progress.step(f"Building {module}") as update:
            code = easybuild.build(
                root / module.recipe_path,
                prefix,
                robot_paths=[staged, prefix.host_recipes],
                capabilities=stack.entry.capabilities,
                lmod=self._workspace.lmod().program,
                logs=logs,
                extra=self._eb_arguments,
                on_step=update,
            )
            output = logs / "eb.out"
            log = max(logs.glob(f"easybuild-{module.name}-*.log"), default=output)
            if code:
                cause = first_error(read_text(log), read_text(output), str(prefix.build))
                raise BuildFailed(module, cause, log)
            if not installed.is_current(prefix, recipe):
                raise BuildFailed(module, "eb ended well, but did not install it.", output)
            try:
                if recipe.tar:
                    _inspect(self._workspace, stack, module)
            except Failed as error:
                raise BuildFailed(module, str(error), output) from None


def verify(workspace: Workspace, entry: Entry) -> BuildResult:
    """Builds nothing, and says whether the entry's modules are fit to test."""
    module = workspace.matrix.module_of(entry)
    state = "out of date" if workspace.prefix.module_file(module).exists() else "not built"
    not_ready = Unavailable(f"{module} is {state} in {workspace.prefix.root}. Run fp8build build.")
    stack = workspace.known_stack(entry)
    tools = {need: workspace.host.find(need) for need in stack.needs} if stack else {}
    found = {need: tool for need, tool in tools.items() if tool}
    try:
        if stack is None or len(found) < len(tools):
            raise not_ready
        if installed.outdated(workspace.prefix, stack.recipes(found.__getitem__)):
            raise not_ready
        return BuildResult(status="current", architectures=_inspect(workspace, stack, module))
    except Error as error:
        return _result_of(error)


def _inspect(workspace: Workspace, stack: Stack, module: Module) -> list[str]:
    """Checks the package or a library, and returns the architectures of its device code."""
    folder = workspace.prefix.install_folder
    binaries.check_search_paths(folder(module))
    toolkit = stack.cuda and workspace.host.find(stack.cuda)
    if not toolkit:
        return []
    is_package = module == stack.module
    folders = [folder(part) for part in [module, *(stack.libraries if is_package else [])]]
    found = binaries.device_code(folders, toolkit.programs["cuobjdump"], stack.entry.capabilities)
    if is_package and not found:
        raise Failed(
            "The build holds no CUDA code, though its PyTorch entry names a toolkit.\n"
            "Make the package use nvcc, or remove cuda from the entry."
        )
    return found


def _passes(workspace: Workspace, stack: Stack, module: Module) -> bool:
    try:
        _inspect(workspace, stack, module)
    except Failed:
        return False
    return True


def _result_of(error: Error) -> BuildResult:
    return BuildResult(
        status="not-run" if isinstance(error, Unavailable) else "failed",
        error=str(error),
        log=str(error.log) if isinstance(error, BuildFailed) else None,
    )
