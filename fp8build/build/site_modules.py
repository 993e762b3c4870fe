"""Fetches and builds the site's modules that an entry lacks. Those that exist stay as they are."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from fp8build.build import hooks
from fp8build.build.log import BuildFailed, failure_in
from fp8build.host import easybuild
from fp8build.host.module import Module
from fp8build.host.tools import HostTools
from fp8build.matrix import exclusions
from fp8build.patches.catalog import load_catalog
from fp8build.recipes.generate import site_modules
from fp8build.recipes.stacks.base import Stack
from fp8build.store.builds import BuildStore
from fp8build.util import progress
from fp8build.util.errors import Unavailable

REBUILD_OPTIONS = ("--rebuild", "--force", "-f")
_NETWORK = re.compile(r"(?i)(https?|ftp|no)_proxy|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE")
# eb has no switch for this. Python gives up on such a proxy before it opens a socket.
_NO_NETWORK = {f"{scheme}_proxy": "offline://offline" for scheme in ("http", "https", "ftp")}


class SiteBuilder:
    def __init__(self, stack: Stack, tools: HostTools, eb_arguments: Sequence[str] = ()) -> None:
        self._stack, self._tools, self._prefix = stack, tools, tools.prefix
        self._arguments = [word for word in eb_arguments if word not in REBUILD_OPTIONS]

    def missing(self) -> list[Module]:
        store = BuildStore(self._prefix)
        return [module for module in site_modules(self._stack) if not store.published(module)]

    def fetch(self) -> None:
        """Fetch the sources of the missing modules, and of their missing dependencies."""
        offline = self._tools.offline
        network = {name: value for name, value in os.environ.items() if _NETWORK.fullmatch(name)}
        options, env = ["--stop=fetch", "--ignore-osdeps"], _NO_NETWORK if offline else network
        # eb's log lists the variables, and a proxy's may contain a password, so it is not kept.
        with tempfile.TemporaryDirectory() as logs:
            try:
                self._eb("Fetching sources for", Path(logs), options, env)
            except BuildFailed as error:
                where = " where there is a network" if offline else ""
                advice = f"Put it into {self._prefix.sources}, or run fp8build fetch{where}."
                message = f"eb lacks a source for {error.module}:\n{error.cause}\n{advice}"
                raise Unavailable(message) from None

    def build(self, logs: Path) -> None:
        self.fetch()
        logs /= self._stack.site_recipes(self._tools).target.stem
        self._eb("Building", logs, [], {})
        for module in self.missing():
            raise BuildFailed(module, "eb ended well, but did not install it.", logs / "eb.out")

    def _eb(self, title: str, logs: Path, options: Sequence[str], env: Mapping[str, str]) -> None:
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
        roots = prefix.all_module_paths
        site_chooses = "cuda-compute-capabilities" in config  # others will use this PyTorch too
        with progress.step(f"{title} {modules[-1]} and what it needs") as update:
            code = easybuild.build(
                last,
                prefix,
                robot_paths=recipes.robot_paths,
                capabilities=() if site_chooses else stack.entry.capabilities,
                modules_cmd=self._tools.provide(self._tools.module_tool).program,
                logs=logs,
                extra=[*map(str, others), f"--hooks={own_hooks}", *options, *self._arguments],
                on_step=update,
                module_path=list(dict.fromkeys([*map(prefix.naming.entry, roots), *roots])),
                kind="of site",
                venv=recipes.venv,
                variables=env,
            )
        if code:
            raise failure_in(logs, modules[-1], code, prefix.build)
