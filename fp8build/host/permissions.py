"""Gives what fp8build itself writes into a tree the permissions that the site sets for eb."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat

from fp8build.host import easybuild
from fp8build.host.prefix import Prefix
from fp8build.util.errors import BadInput


def adopt_permissions(prefix: Prefix) -> None:
    """Sets this process's umask, and the group of the folders that it fills."""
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
