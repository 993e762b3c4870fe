"""The tree to work in, with the site's way of keeping modules."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from fp8build.host import easybuild
from fp8build.host.naming import ModuleNaming, current_module_path, module_root_of
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import EnvironmentModules, Lmod
from fp8build.host.tools import HostTools


def open_prefix(chosen: Path | None) -> Prefix:
    config = easybuild.site_config() if chosen is None or easybuild.is_configured() else {}
    prefix = Prefix.at(chosen) if chosen else Prefix.of_site(config)
    tops = [module_root_of(Path(os.path.realpath(folder))) for folder in current_module_path()]
    if {"prefix", "installpath", "installpath-modules"} & set(config):
        modules = config.get("installpath-modules") or os.path.join(
            config.get("installpath") or config["prefix"], config.get("subdir-modules", "modules")
        )
        tops.append(Path(os.path.realpath(modules), "all"))
    naming = ModuleNaming.of_site(config, lmod=_uses_lmod(prefix))
    return replace(prefix, naming=naming, site_modules=tuple(dict.fromkeys(tops)))


def _uses_lmod(prefix: Prefix) -> bool:
    """A tree keeps the tool that it began with, whichever shell asks."""
    host = HostTools(prefix)
    if host.has_chosen(Lmod()) or host.has_chosen(EnvironmentModules()):
        return host.has_chosen(Lmod())
    return "LMOD_CMD" in os.environ or "MODULES_CMD" not in os.environ
