"""Opens an install prefix with the site's module naming and file permissions."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from dataclasses import replace
from pathlib import Path

from fp8build.host import easybuild
from fp8build.host.naming import ModuleNaming, current_module_path, module_root_of
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import EnvironmentModules, Lmod
from fp8build.host.tools import HostTools
from fp8build.util.errors import BadInput


def open_prefix(chosen: Path | None) -> Prefix:
    config = easybuild.site_config() if chosen is None or easybuild.is_configured() else {}
    prefix = Prefix.at(chosen) if chosen else Prefix.of_site(config)
    tops = [module_root_of(Path(os.path.realpath(folder))) for folder in current_module_path()]
    if {"prefix", "installpath", "installpath-modules"} & set(config):
        root = config.get("installpath") or config.get("prefix", "")
        default = os.path.join(root, config.get("subdir-modules", "modules"))
        modules = config.get("installpath-modules") or default
        tops.append(Path(os.path.realpath(modules), "all"))
    naming = ModuleNaming.of_site(config, lmod=_uses_lmod(prefix))
    return replace(prefix, naming=naming, site_modules=tuple(dict.fromkeys(tops)))


def _uses_lmod(prefix: Prefix) -> bool:
    """Return whether to use Lmod. A prefix keeps its first module tool in every shell."""
    host = HostTools(prefix)
    if host.has_chosen(Lmod()) or host.has_chosen(EnvironmentModules()):
        return host.has_chosen(Lmod())
    return "LMOD_CMD" in os.environ or "MODULES_CMD" not in os.environ


def adopt_permissions(prefix: Prefix) -> None:
    """Apply EasyBuild's umask to this process, and its group to the folders that it writes."""
    config = easybuild.site_config() if easybuild.is_configured() else {}
    if config.get("umask"):
        os.umask(int(config["umask"], 8))
    if config.get("group-writable-installdir") == "True":
        os.umask(os.umask(0o022) & ~stat.S_IWGRP)
    if group := config.get("group"):
        for folder in (prefix.state, prefix.software / ".rebuilds", prefix.modules):
            try:
                with contextlib.suppress(OSError):  # another admin's, or one that eb will refuse
                    folder.mkdir(parents=True, exist_ok=True)
                    shutil.chown(folder, group=group)
                    folder.chmod(folder.stat().st_mode | stat.S_ISGID)
            except LookupError:
                message = f"EasyBuild is set to use the group {group}, which does not exist."
                raise BadInput(f"{message}\nCorrect its configuration.") from None
