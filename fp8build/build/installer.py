"""Installs one recipe with eb, as a build that is not published."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from fp8build.build import binaries
from fp8build.build.log import BuildFailed, failure_in
from fp8build.host import easybuild
from fp8build.host.tools import HostTools
from fp8build.recipes import layout
from fp8build.recipes.render import Recipe
from fp8build.recipes.stacks.base import Stack
from fp8build.store.builds import Build, BuildStore, Installation
from fp8build.store.installed import Selection, is_built_from
from fp8build.util import progress
from fp8build.util.errors import Failed
from fp8build.util.scrub import mask_files, private_logs


class Installer:
    def __init__(
        self, tools: HostTools, logs: Callable[[], Path], eb_arguments: Sequence[str]
    ) -> None:
        self._tools, self._prefix, self._store = tools, tools.prefix, BuildStore(tools.prefix)
        self._logs, self._eb_arguments = logs, eb_arguments

    def install(self, stack: Stack, recipe: Recipe, selection: Selection) -> Installation:
        module = recipe.module
        build = self._store.begin(module, [selection[needed] for needed in recipe.dependencies])
        try:
            output, record = self._run_eb(stack, recipe, selection, build), build.record
            made = build.installation
            if made is None or not is_built_from(recipe, record.root):
                raise BuildFailed(module, "eb ended well, but did not install it.", output)
            with_it, tools = {**selection, module: made}, self._tools
            try:
                if recipe.is_compiled:
                    record.architectures = binaries.architectures(stack, tools, module, with_it)
            except Failed as error:
                raise BuildFailed(module, str(error), output) from None
            root = record.root.stat()
            # eb sets no permissions on its log and its test report.
            for log in record.root.glob("easybuild/easybuild-*"):
                with contextlib.suppress(PermissionError):
                    log.chmod(root.st_mode & 0o666)
                    os.chown(log, -1, root.st_gid)
            record.finished = True
            build.save()
        except BaseException:
            self._store.discard(build)
            raise
        return made

    def _run_eb(self, stack: Stack, recipe: Recipe, selection: Selection, build: Build) -> Path:
        """Build one recipe, and return the file with eb's output."""
        module, prefix, logs = recipe.module, self._prefix, self._logs() / recipe.module.stem
        portable = prefix.state / "recipes"
        folder = prefix.host_recipes if recipe.of_host else portable
        layout.write(layout.files_for([recipe], folder))
        on_site = any(needed.of_site for needed in recipe.dependencies)
        robot, venv = stack.site_recipes(self._tools).download() if on_site else ([], None)
        installations = list(selection.values())
        kept = [site.root / "easybuild" for site in installations if site.module.of_site]
        secrets = stack.environment.secrets if module == stack.module else {}
        masked = stack.environment.masked_in_logs if secrets else set()
        with progress.step(f"Building {module}") as update, private_logs(logs, masked):
            code = easybuild.build(
                folder / module.recipe_path,
                prefix,
                robot_paths=[portable, prefix.host_recipes, *robot, *kept],
                capabilities=stack.entry.capabilities,
                modules_cmd=self._tools.require(self._tools.module_tool).program,
                logs=logs,
                extra=[*self._eb_arguments, *(["--zip-logs="] if masked else [])],
                on_step=update,
                install_paths=(build.record.root.parent.parent, build.modules),
                module_path=self._store.module_path(installations),
                kind="on site" if on_site else "on host",
                venv=venv,
                variables=secrets,
            )
            mask_files(build.record.root.glob("easybuild/**/*"), masked)
        if code:
            raise failure_in(logs, module, code, prefix.build)
        return logs / "eb.out"
