"""Runs `eb`, always as a subprocess: the site's if it is new enough, else fp8build's own."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from fp8build.cuda import Capability
from fp8build.errors import Unavailable
from fp8build.files import read_text
from fp8build.prefix import Prefix
from fp8build.process import capture, clean_environment, last_words, started

_OWN = [sys.executable, "-m", "easybuild.main"]
_PLAIN_OUTPUT = ["--disable-trace", "--output-style=no_color"]

# How the recipes are meant to be built, by fp8build and by stock eb. Most of these undo a site's
# setting that would change a module's name or content, or whether it is built here and now.
_SETTINGS = {
    "cuda-sanity-check-error-on-failed-checks": "1",  # else it only warns
    "prefer-python-search-path": "EBPYTHONPREFIXES",
    "modules-tool": "Lmod",
    "module-syntax": "Lua",
    "module-naming-scheme": "EasyBuildMNS",
    "suffix-modules-path": "all",
    "repository": "FileRepository",
    "logfile-format": "easybuild,easybuild-%(name)s-%(version)s-%(date)s.%(time)s.log",
    "hide-deps": "",
    "filter-deps": "",
    **{f"disable-{key}": "1" for key in ("job", "hidden", "ignore-checksums", "skip-sanity-check")},
}
# As variables, which win over EasyBuild's configuration files.
SETTINGS = {f"EASYBUILD_{key.upper().replace('-', '_')}": value for key, value in _SETTINGS.items()}
_AS_ROOT = {"EASYBUILD_ALLOW_USE_AS_ROOT_AND_ACCEPT_CONSEQUENCES": "1"} if os.getuid() == 0 else {}
SETTINGS.update(_AS_ROOT)


def _environment(software: Path | None = None) -> dict[str, str]:
    env = clean_environment(software, libraries=True)  # eb's own Python may need them
    site = ("EASYBUILD_", "EB_PYTHON", "XDG_CONFIG_", "LMOD_CMD")
    env.update((name, value) for name, value in os.environ.items() if name.startswith(site))
    # An EasyBuild that is itself a module is found through this variable.
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    own = [folder for folder in folders if folder and Path(folder, "easybuild").is_dir()]
    if own:
        env["PYTHONPATH"] = os.pathsep.join(own)
    return {**env, **_AS_ROOT}


def _site_eb() -> str | None:
    found = shutil.which("eb")
    return None if found is None or Path(found).parent == Path(sys.executable).parent else found


@functools.cache
def command() -> list[str]:
    if site := _site_eb():
        said = capture([site, "--version"], env=_environment()).stdout
        match = re.search(r"EasyBuild (\d+)\.(\d+)", said)
        if match and (int(match[1]), int(match[2])) >= (5, 2):
            return [site]
    return _OWN


def site_config() -> dict[str, str]:
    """The settings that the site has changed from EasyBuild's defaults."""
    site = _site_eb()
    for eb in ([site], _OWN) if site else (_OWN,):
        result = capture([*eb, "--show-config"], env=_environment())
        if result.returncode == 0:
            return dict(re.findall(r"^([\w-]+) +\([CEF]\) = (.*)$", result.stdout, re.MULTILINE))
    raise Unavailable(
        f"eb --show-config failed:\n{last_words(result)}\n"
        "Correct the EasyBuild configuration, or choose a folder with --prefix."
    )


def build(
    recipe: Path,
    prefix: Prefix,
    *,
    robot_paths: Sequence[Path],
    capabilities: Sequence[Capability],
    lmod: Path,
    logs: Path,
    extra: Sequence[str],
    on_step: Callable[[str], None],
) -> int:
    """Builds `recipe`, also if it is installed. eb's output and log go into `logs`."""
    env = {**_environment(prefix.software), **SETTINGS}
    for name in SETTINGS:
        if "_DISABLE_" in name:
            env.pop(name.replace("_DISABLE_", "_"), None)
    if capabilities:  # a site's would win over the recipe's
        env["EASYBUILD_CUDA_COMPUTE_CAPABILITIES"] = ",".join(map(str, capabilities))
    env.update(LMOD_CMD=str(lmod), MODULEPATH=str(prefix.module_path), LMOD_IGNORE_CACHE="1")
    env.update(PIP_CONFIG_FILE=os.devnull, PIP_NO_INDEX="1", PIP_NO_CACHE_DIR="1")
    env["PYTHONUNBUFFERED"] = "1"  # so that eb's steps can be followed
    env["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # eb looks for itself
    logs.mkdir(parents=True, exist_ok=True)
    prefix.build.mkdir(parents=True, exist_ok=True)
    output = logs / "eb.out"
    with tempfile.TemporaryDirectory(dir=prefix.build) as scratch, output.open("wb") as file:
        paths = {
            "installpath": prefix.root,
            "installpath-software": prefix.software,
            "installpath-modules": prefix.modules,
            "sourcepath": prefix.sources,
            "buildpath": prefix.build,
            "repositorypath": prefix.root / "ebfiles_repo",
            "robot": os.pathsep.join(map(str, robot_paths)),
            "locks-dir": prefix.software / ".locks",
            "tmpdir": scratch,
            "tmp-logdir": logs,
        }
        options = [f"--{name}={path}" for name, path in paths.items()]
        arguments = [*command(), str(recipe), "--rebuild", *options, *_PLAIN_OUTPUT, *extra]
        with started(arguments, env=env, output=file, cwd=Path(scratch)) as child:
            while True:
                try:
                    return child.wait(timeout=0.5)
                except subprocess.TimeoutExpired:
                    steps = re.findall(r"^== (\w.*)\.\.\.$", read_text(output), re.MULTILINE)
                    on_step(steps[-1] if steps else "starting")
