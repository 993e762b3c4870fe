"""Installs one recipe with eb, as a build that is not published."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8build.build import binaries
from fp8build.build.log import BuildFailed, failure_in
from fp8build.host import easybuild
from fp8build.host.cpu_only import without_cuda
from fp8build.host.tools import HostTools
from fp8build.recipes import layout
from fp8build.recipes.render import Recipe
from fp8build.recipes.stacks.base import Stack
from fp8build.store.builds import Build, BuildStore, Installation
from fp8build.store.installed import Selection, find_compiled, is_compiled_from
from fp8build.store.sanity import SanityRecord, checksum_of, inputs_of
from fp8build.util import progress
from fp8build.util.errors import Failed
from fp8build.util.files import tail
from fp8build.util.scrub import mask_files, private_logs

_ONLY_CHECK = ["--sanity-check-only", "--ignore-locks"]
# eb makes a module of installed files in two steps. Only the second sets the site's permissions.
_CHECK_AND_WRITE_MODULE = ["--module-only", "--ignore-locks"]
_FINISH = ["--skip", "--skip-extensions", "--skip-sanity-check", "--ignore-locks"]
_OUTPUT_BYTES = 2**23
_KEPT = 'The next build repeats only the sanity check. To compile again, add "-- --rebuild".'


@dataclass(frozen=True)
class Installer:
    """The installation of one recipe on the dependencies in `selection`. Lock the prefix first."""

    tools: HostTools
    stack: Stack
    recipe: Recipe
    selection: Selection
    logs: Path
    eb_arguments: Sequence[str]

    @property
    def _store(self) -> BuildStore:
        return BuildStore(self.tools.prefix)

    def install(self, *, forced: bool) -> Installation:
        """Compile the recipe, unless a build lacks only its sanity check and none is `forced`."""
        may_reuse = self.recipe.of_package and not forced
        build = find_compiled(self._store, self.recipe, self.selection) if may_reuse else None
        if build and build.record.finished and (installed := build.installation):
            self._run_eb(build, "Checking", _ONLY_CHECK)
            record = SanityRecord.of(build)
            record.passed += filter(None, [checksum_of(self.recipe.text)])
            record.save(build)
            return installed
        if build:
            self._check_again(build)
        else:
            build = self._compile()
        try:
            return self._finish(build)
        except BaseException:
            self._store.discard(build)
            raise

    def _compile(self) -> Build:
        module, store = self.recipe.module, self._store
        for earlier in [build for build in store.builds(module) if not build.record.finished]:
            with contextlib.suppress(PermissionError):
                store.discard(earlier)
        build = store.begin(module, [self.selection[m] for m in self.recipe.dependencies])
        if self.recipe.of_package:
            build.record.revision = self.stack.source.revision(self.stack.package_lock)
            build.record.inputs = self.stack.inputs
        try:
            self._run_eb(build, "Building", [])
        except BaseException as error:
            is_compiled = self.recipe.of_package and self._last_step() == "sanity checking"
            if not (isinstance(error, BuildFailed) and is_compiled):
                store.discard(build)
                raise
            SanityRecord(compiled=inputs_of(self.recipe)).save(build)
            raise _with_advice(error) from None
        return build

    def _check_again(self, build: Build) -> None:
        build.save()
        try:
            self._run_eb(build, "Checking", _CHECK_AND_WRITE_MODULE)
        except BuildFailed as failure:
            raise _with_advice(failure) from None
        self._run_eb(build, "Finishing", _FINISH)
        if "installing [skipped]" not in tail(self.logs / "eb.out"):
            self._store.discard(build)
            cause = "eb did not keep the compiled files.\nBuild it again."
            raise BuildFailed(self.recipe.module, cause, self.logs / "eb.out")

    def _last_step(self) -> str:
        steps = re.findall(r"(?m)^== (\w.*)\.\.\.$", tail(self.logs / "eb.out", _OUTPUT_BYTES))
        return str(steps[-1]) if steps else ""

    def _finish(self, build: Build) -> Installation:
        module, record, made = self.recipe.module, build.record, build.installation
        output = self.logs / "eb.out"
        if made is None or not is_compiled_from(self.recipe, record.root):
            raise BuildFailed(module, "eb ended well, but did not install it.", output)
        with_it = {**self.selection, module: made}
        try:
            if self.recipe.is_compiled:
                record.architectures = binaries.architectures(
                    self.stack, self.tools, module, with_it
                )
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
        return made

    def _run_eb(self, build: Build, doing: str, options: Sequence[str]) -> None:
        stack, recipe, prefix = self.stack, self.recipe, self.tools.prefix
        module = recipe.module
        portable = prefix.state / "recipes"
        folder = prefix.host_recipes if recipe.of_host else portable
        layout.write([recipe], folder)
        on_site = any(needed.of_site for needed in recipe.dependencies)
        robot, venv = stack.site_recipes(self.tools).download() if on_site else ([], None)
        installations = [*filter(None, [build.installation]), *self.selection.values()]
        kept = [site.root / "easybuild" for site in installations if site.module.of_site]
        secrets = stack.environment.secrets if module == stack.module else {}
        masked = stack.environment.masked_in_logs if secrets else set()
        is_for_cpu = module == stack.module and not stack.toolkit and not stack.is_prebuilt
        with (
            progress.step(f"{doing} {module}") as update,
            private_logs(self.logs, masked),
            contextlib.ExitStack() as cleanup,
        ):
            variables = cleanup.enter_context(without_cuda(prefix)) if is_for_cpu else {}
            code = easybuild.build(
                folder / module.recipe_path,
                prefix,
                robot_paths=[portable, prefix.host_recipes, *robot, *kept],
                capabilities=stack.capabilities,
                modules_cmd=self.tools.require(self.tools.module_tool).program,
                logs=self.logs,
                extra=[*self.eb_arguments, *options, *(["--zip-logs="] if masked else [])],
                on_step=update,
                install_paths=(build.record.root.parent.parent, build.modules),
                module_path=self._store.module_path(installations),
                kind="on site" if on_site else "on host",
                venv=venv,
                variables={**variables, **secrets},
            )
            if not build.record.finished:
                mask_files(build.record.root.glob("easybuild/**/*"), masked)
        if code:
            raise failure_in(self.logs, module, code, prefix.build)


def _with_advice(failure: BuildFailed) -> BuildFailed:
    return BuildFailed(failure.module, f"{failure.cause}\n{_KEPT}", failure.log)
