"""Fetches and builds the site's modules that an entry lacks. Those that exist stay as they are."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from fp8build.build import hooks
from fp8build.build.log import BuildFailed, failure_in
from fp8build.host import easybuild
from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix import exclusions
from fp8build.patches.catalog import load_catalog
from fp8build.recipes.generate import site_modules
from fp8build.recipes.stacks.base import Stack
from fp8build.store.builds import BuildStore
from fp8build.util import progress
from fp8build.util.errors import Unavailable
from fp8build.util.files import read_text

REBUILD_OPTIONS = ("--rebuild", "--force", "-f")
_CARGO = re.compile(r"""^easyblock = ['"]Cargo""", re.MULTILINE)
_ALWAYS_DOWNLOADS = re.compile(
    r"""^(name = ['"]Rust|easyblock = ['"]GoPackage)['"]""", re.MULTILINE
)


def _why_not_offline(recipes: Iterable[Path]) -> str | None:
    """Name the easyconfigs that download while they build, which no fetch can do for them."""
    names = [
        recipe.name
        for recipe in recipes
        if _ALWAYS_DOWNLOADS.search(text := read_text(recipe))
        or (_CARGO.search(text) and "\ncrates" not in text)
    ]
    cause = f"eb cannot build {', '.join(names)} offline, since that downloads while it builds."
    return f"{cause}\nInstall it where there is a network or a proxy." if names else None


def _module_path(prefix: Prefix) -> list[Path]:
    roots = prefix.all_module_paths
    return list(dict.fromkeys([*map(prefix.naming.entry, roots), *roots]))


def why_not_offline(stack: Stack, tools: HostTools, modules: Sequence[Module]) -> str | None:
    """Ask eb what it would build for the modules, and return why that needs a network."""
    recipes, modules_cmd = stack.site_recipes(tools), tools.require(tools.module_tool).program
    eb = easybuild.EbQuery(tools.prefix, recipes.robot_paths, modules_cmd, recipes.venv)
    return _why_not_offline(eb.missing([*map(recipes.find, modules)], _module_path(tools.prefix)))


class SiteBuilder:
    def __init__(self, stack: Stack, tools: HostTools, eb_arguments: Sequence[str] = ()) -> None:
        self._stack, self._tools, self._prefix = stack, tools, tools.prefix
        self._arguments = [word for word in eb_arguments if word not in REBUILD_OPTIONS]

    def missing(self) -> list[Module]:
        store = BuildStore(self._prefix)
        return [module for module in site_modules(self._stack) if not store.published(module)]

    def fetch(self) -> None:
        """Fetch the sources of the missing modules, and of their missing dependencies."""
        if why := _why_not_offline(self._fetch()):
            progress.say(f"warning: {why}", "yellow")

    def _fetch(self) -> list[Path]:
        """Fetch, and return the easyconfigs that eb will build."""
        with tempfile.TemporaryDirectory() as logs:
            try:
                self._eb("Fetching sources for", Path(logs), ["--stop=fetch", "--ignore-osdeps"])
            except BuildFailed as error:
                where = " where there is a network" if self._tools.offline else ""
                advice = f"Put it into {self._prefix.sources}, or run fp8build fetch{where}."
                message = f"eb lacks a source for {error.module}:\n{error.cause}\n{advice}"
                raise Unavailable(message) from None
            output = read_text(Path(logs, "eb.out"))
        return list(map(Path, re.findall(r"processing EasyBuild easyconfig\s+(\S+)", output)))

    def build(self, logs: Path) -> None:
        recipes = self._fetch()
        if self._tools.offline and (why := _why_not_offline(recipes)):
            raise Unavailable(why)
        logs /= self._stack.site_recipes(self._tools).target.stem
        self._eb("Building", logs, [])
        for module in self.missing():
            raise BuildFailed(module, "eb ended well, but did not install it.", logs / "eb.out")

    def _eb(self, title: str, logs: Path, options: Sequence[str]) -> None:
        stack, prefix, config = self._stack, self._prefix, easybuild.site_config()
        modules, recipes = self.missing(), stack.site_recipes(self._tools)
        if not modules:  # somebody else has installed them meanwhile
            return
        own_hooks = hooks.write(
            prefix.state / "source-hooks",
            load_catalog(stack.matrix.folder),
            Path(config["hooks"]) if config.get("hooks") else None,
            exclusions.for_source_builds(stack.matrix),
        )
        *others, last = map(recipes.find, modules)
        site_chooses = "cuda-compute-capabilities" in config  # others will use this PyTorch too
        with progress.step(f"{title} {modules[-1]} and what it needs") as update:
            code = easybuild.build(
                last,
                prefix,
                robot_paths=recipes.robot_paths,
                capabilities=() if site_chooses else stack.capabilities,
                modules_cmd=self._tools.provide(self._tools.module_tool).program,
                logs=logs,
                extra=[*map(str, others), f"--hooks={own_hooks}", *options, *self._arguments],
                on_step=update,
                module_path=_module_path(prefix),
                kind="of site",
                venv=recipes.venv,
                offline=self._tools.offline,
            )
        if code:
            raise failure_in(logs, modules[-1], code, prefix.build)
