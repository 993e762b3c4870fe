"""Refreshes the site's caches of modules, without which users do not see a new one."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fp8build.host.prefix import Prefix
from fp8build.util.files import is_writable, read_text
from fp8build.util.process import capture, clean_environment, stderr_tail

_SECONDS = 1800  # a large site has tens of thousands of module files


def refresh(prefix: Prefix, tool: Path) -> Iterator[str]:
    """Refresh each cache that lists the prefix's modules, and yield why any is still stale."""
    env = clean_environment(libraries=True)
    env.update({name: value for name, value in os.environ.items() if name.startswith("LMOD_")})
    commands: dict[Path, list[str | Path]] = {}
    if prefix.naming.tool == "Lmod":
        for folder, timestamp in _lmod_caches(tool, env):
            roots, listed = _module_paths(read_text(folder / "spiderT.lua"))
            if any(Path(path).resolve().is_relative_to(prefix.module_path) for path in listed):
                script = tool.resolve().with_name("update_lmod_system_cache_files")
                stamp = timestamp or folder / "timestamp"
                commands[folder] = [script, "-d", folder, "-t", stamp, os.pathsep.join(roots)]
    else:
        top = prefix.module_path
        for file in (
            file for depth in range(6) for file in top.glob("*/" * depth + ".modulecache")
        ):
            commands[file.parent] = [tool, "bash", "cachebuild", file.parent]
    for folder, command in commands.items():
        if not is_writable(folder):
            yield f"the module cache in {folder} cannot be written"
        elif (result := capture(command, env=env, timeout=_SECONDS)).returncode:
            yield f"the module cache in {folder} was not refreshed: {stderr_tail(result, 1)}"


def _lmod_caches(lmod: Path, env: dict[str, str]) -> list[tuple[Path, str | None]]:
    """Return the folder and the timestamp file of each system cache in lmodrc.lua."""
    said = capture([lmod, "bash", "--config-json"], env=env).stderr
    config = json.loads(next((line for line in said.splitlines() if line.startswith("{")), "{}"))
    return [(Path(cache[0]), [*cache, None][1]) for cache in config.get("cache") or ()]


def _module_paths(cache: str) -> tuple[list[str], list[str]]:
    """Return the paths that a spider cache was made from, and all that it lists."""
    all_listed, _, added_by_modules = cache.partition("\nmpathMapT")
    key = re.compile(r'^  \["(/.*)"\] *=', re.MULTILINE)
    listed, added = key.findall(all_listed.partition("spiderT")[2]), key.findall(added_by_modules)
    return [path for path in listed if path not in added], listed
