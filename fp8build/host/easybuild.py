"""Runs `eb`, always as a subprocess: the site's if it is new enough, else fp8build's own."""

from __future__ import annotations

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from fp8build.host import network
from fp8build.host.cuda import Architecture
from fp8build.host.naming import ModuleNaming
from fp8build.host.prefix import Prefix
from fp8build.util import progress
from fp8build.util.errors import Failed, Unavailable
from fp8build.util.files import tail
from fp8build.util.process import capture, clean_environment, started, stderr_tail
from fp8build.util.scrub import private_logs
from fp8build.util.secrets import credentials_in

_OWN = [sys.executable, "-m", "easybuild.main"]
STOCK_EB = "FP8BUILD_STOCK_EB"  # holds the settings of the hooks that "fp8build env --eb" names
_PLAIN_OUTPUT = ["--disable-trace", "--output-style=no_color"]

# EasyBuild settings for every build, and then for the generated easyconfigs. Most of these undo a
# site's setting that would change a module's content or place, or whether it is built here and now.
_ALWAYS = {
    "suffix-modules-path": "all",
    "repository": "FileRepository",
    "logfile-format": "easybuild,easybuild-%(name)s-%(version)s-%(date)s.%(time)s.log",
    "disable-job": "1",
}
_OWN_RECIPES = {
    "fixed-installdir-naming-scheme": "1",
    **{f"disable-{key}": "1" for key in ("hidden", "ignore-checksums", "skip-sanity-check")},
}
_FROM_5 = {
    "cuda-sanity-check-error-on-failed-checks": "1",  # else it only warns
    "prefer-python-search-path": "EBPYTHONPREFIXES",
}
_HOST_WRAPPERS = {"hide-deps": "", "filter-deps": ""}  # they share their names with a site's
_AS_ROOT = {"EASYBUILD_ALLOW_USE_AS_ROOT_AND_ACCEPT_CONSEQUENCES": "1"} if os.getuid() == 0 else {}

# What eb builds: a generated easyconfig with host tools or on a site's toolchain, or a site's own.
Kind = Literal["on host", "on site", "of site"]


@dataclass(frozen=True)
class EasyBuildVenv:
    """An EasyBuild in a venv of its own."""

    version: str
    python: Path


def settings(
    naming: ModuleNaming, kind: Kind = "on host", version: str | None = None
) -> dict[str, str]:
    """Return EasyBuild's settings as variables, which override its configuration files."""
    chosen = {**_ALWAYS, **naming.settings}
    if kind != "of site":
        chosen.update({**_OWN_RECIPES, **({} if is_before_5(version) else _FROM_5)})
    if kind == "on host":
        chosen.update(_HOST_WRAPPERS)
    named = {f"EASYBUILD_{key.upper().replace('-', '_')}": value for key, value in chosen.items()}
    return {**named, **_AS_ROOT}


def own_build_options() -> dict[str, bool | str]:
    """Return the settings for generated easyconfigs only, as eb's Python API names them."""
    options: dict[str, bool | str] = {}
    for key, value in {**_OWN_RECIPES, **_FROM_5}.items():
        name = key.removeprefix("disable-").replace("-", "_")
        options[name] = not key.startswith("disable-") if value == "1" else value
    return options


def is_before_5(version: str | None) -> bool:
    return bool(version and version.startswith("4."))


def site_variables() -> dict[str, str]:
    """Return the caller's environment variables that a job needs to run eb."""
    return {**_configuration(), **network.variables()}


def _configuration() -> dict[str, str]:
    """Return the caller's environment variables that configure eb."""
    site = ("EASYBUILD_", "EB_PYTHON", "XDG_CONFIG_", "LMOD_CMD", "MODULES_CMD")
    env = {name: value for name, value in os.environ.items() if name.startswith(site)}
    stock = json.loads(os.environ.get(STOCK_EB, "{}"))
    if stock and env.get("EASYBUILD_HOOKS") == stock["script"]:
        del env["EASYBUILD_HOOKS"]
        env.update({"EASYBUILD_HOOKS": stock["site_hooks"]} if stock["site_hooks"] else {})
    # An EasyBuild that is itself a module is found through this variable.
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    own = [folder for folder in folders if folder and Path(folder, "easybuild").is_dir()]
    if own:
        env["PYTHONPATH"] = os.pathsep.join(own)
    return env


def _environment(software: Path | None = None) -> dict[str, str]:
    # eb's own Python may need the libraries.
    return {**clean_environment(software, libraries=True), **_configuration(), **_AS_ROOT}


def _site_eb() -> str | None:
    found = shutil.which("eb")
    return None if found is None or Path(found).parent == Path(sys.executable).parent else found


@functools.cache
def _choose_eb() -> tuple[list[str], str]:
    if site := _site_eb():
        output = capture([site, "--version"], env=_environment()).stdout
        match = re.search(r"EasyBuild (\d+)\.(\d+)(\.\d+)?", output)
        if match and (int(match[1]), int(match[2])) >= (5, 2):
            return [site], match[0].split()[1]
    return _OWN, metadata.version("easybuild-framework")


def command() -> list[str]:
    return _choose_eb()[0]


def version() -> str:
    return _choose_eb()[1]


def site_config() -> dict[str, str]:
    """Return the settings that the site has changed from EasyBuild's defaults."""
    return {key: value for key, (origin, value) in _shown_config().items() if origin != "D"}


@functools.cache
def _shown_config() -> dict[str, tuple[str, str]]:
    site = _site_eb()
    for eb in ([site], _OWN) if site else (_OWN,):
        result = capture([*eb, "--show-config"], env=_environment())
        if result.returncode == 0:
            rows = re.findall(r"^([\w-]+) +\(([CDEF])\) = (.*)$", result.stdout, re.MULTILINE)
            return {key: (origin, value) for key, origin, value in rows}
    advice = "Correct the EasyBuild configuration, or choose a folder with --prefix."
    raise Unavailable(f"eb --show-config failed:\n{stderr_tail(result)}\n{advice}")


def is_configured() -> bool:
    """Return whether EasyBuild may have a configuration, without the half second of asking eb."""
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    shared = [*os.environ.get("XDG_CONFIG_DIRS", "").split(os.pathsep), "/etc/xdg", "/etc"]
    folders = [f"{home}/easybuild", *(f"{folder}/easybuild.d" for folder in shared)]
    return any(map(os.path.exists, folders)) or any(n.startswith("EASYBUILD_") for n in os.environ)


@functools.cache
def site_capabilities() -> list[Architecture]:
    """Return the site's cuda-compute-capabilities."""
    listed = site_config().get("cuda-compute-capabilities", "") if is_configured() else ""
    found = []
    for text in re.findall(r"[^,\s]+", listed):
        try:
            found.append(Architecture.parse(text))
        except ValueError:
            progress.say(f"warning: fp8build builds for no {text}, which the site lists.", "yellow")
    return found


def robot_paths() -> list[Path]:
    """Return the site's robot paths."""
    listed = _shown_config().get("robot-paths", ("", ""))[1]
    return [Path(path.strip()) for path in re.split("[:,]", listed) if path.strip()]


def _eb_command(
    prefix: Prefix, tool: Path, module_path: Sequence[Path], kind: Kind, venv: EasyBuildVenv | None
) -> tuple[list[str], dict[str, str]]:
    """Return the command that starts eb, and its environment. `tool` is the module tool."""
    own = settings(prefix.naming, kind, venv.version if venv else None)
    env = {**_environment(prefix.software), **own}
    for name in own:
        opposite = name.replace("_DISABLE_", "_", 1)
        env.pop(name.replace("_", "_DISABLE_", 1) if opposite == name else opposite, None)
    env.update(prefix.naming.variables(tool, module_path or [prefix.module_path]))
    env["PYTHONUNBUFFERED"] = "1"  # so that eb's steps can be followed
    python = venv.python if venv else Path(sys.executable)
    env["PATH"] += os.pathsep + str(python.parent)  # eb looks for itself
    if venv is None:
        return command(), env
    env.pop("PYTHONPATH", None)  # the site's own EasyBuild
    return [str(python), *_OWN[1:]], env


@dataclass(frozen=True)
class EbQuery:
    """Asks eb about easyconfigs, by default as if nothing were installed."""

    prefix: Prefix
    robot_paths: Sequence[Path]
    modules_cmd: Path
    venv: EasyBuildVenv | None = None

    def resolve(self, recipes: Sequence[Path]) -> list[str]:
        """Return the file names of the easyconfigs and of all their dependencies."""
        output = self._dry_run(recipes)
        return re.findall(r"^ \* \[.\] (?:\S*/)?(\S+\.eb) ", output, re.MULTILINE)

    def missing(self, recipes: Sequence[Path], module_path: Sequence[Path]) -> list[Path]:
        """Return the easyconfigs that eb would build, given the modules on `module_path`."""
        output = self._dry_run(recipes, module_path)
        return list(map(Path, re.findall(r"^ \* \[ \] (\S+\.eb) ", output, re.MULTILINE)))

    def _dry_run(self, recipes: Sequence[Path], module_path: Sequence[Path] = ()) -> str:
        robot = os.pathsep.join(map(str, self.robot_paths))
        with tempfile.TemporaryDirectory() as name:
            path = module_path or [Path(name)]
            eb, env = _eb_command(self.prefix, self.modules_cmd, path, "of site", self.venv)
            places = [f"--{key}={name}" for key in ("installpath", "installpath-modules", "tmpdir")]
            arguments = [*eb, *map(str, recipes), "--dry-run", f"--robot={robot}", *places]
            result = capture([*arguments, *_PLAIN_OUTPUT], env=env, timeout=1800, cwd=Path(name))
        if result.returncode:
            last_lines = "\n".join((result.stdout + result.stderr).strip().splitlines()[-8:])
            raise Failed(f"eb --dry-run fails on {recipes[-1].name}:\n{last_lines}")
        return result.stdout


def build(
    recipe: Path,
    prefix: Prefix,
    *,
    robot_paths: Sequence[Path],
    capabilities: Sequence[Architecture],
    modules_cmd: Path,
    logs: Path,
    extra: Sequence[str],
    on_step: Callable[[str], None],
    install_paths: tuple[Path, Path] | None = None,
    module_path: Sequence[Path] = (),
    kind: Kind = "on host",
    venv: EasyBuildVenv | None = None,
    variables: Mapping[str, str] | None = None,
    offline: bool = False,
) -> int:
    """Run eb on `recipe`, and return its exit code. A generated easyconfig is always rebuilt.

    eb's output and log go into `logs`. `install_paths` replaces the prefix's folders for software
    and modules. A site's easyconfig may download, through the caller's proxy, unless `offline`.
    """
    software, modules = install_paths or (prefix.software, prefix.modules)
    eb, env = _eb_command(prefix, modules_cmd, module_path, kind, venv)
    if capabilities:  # the site's setting would override the easyconfig's
        env["EASYBUILD_CUDA_COMPUTE_CAPABILITIES"] = ",".join(map(str, capabilities))
    env.update(PIP_CONFIG_FILE=os.devnull, PIP_NO_INDEX="1", PIP_NO_CACHE_DIR="1")
    downloading = network.variables(offline=offline) if kind == "of site" else {}
    env.update({**downloading, **(variables or {})})
    sources = [str(owner.sources) for owner in (prefix, prefix.parent) if owner]
    if kind == "of site":
        sources += filter(None, re.split(r"[:,] *", site_config().get("sourcepath", "")))
    logs.mkdir(parents=True, exist_ok=True)
    prefix.build.mkdir(parents=True, exist_ok=True)
    output = logs / "eb.out"
    with (
        private_logs(logs, credentials_in(downloading)),
        tempfile.TemporaryDirectory(dir=prefix.build) as scratch,
        output.open("wb") as file,
    ):
        paths = {
            "installpath": prefix.root,
            "installpath-software": software,
            "installpath-modules": modules,
            "sourcepath": os.pathsep.join(sources),
            "buildpath": prefix.build,
            "repositorypath": prefix.root / "ebfiles_repo",
            "robot": os.pathsep.join(map(str, robot_paths)),
            "locks-dir": prefix.software / ".locks",
            "tmpdir": scratch,
            "tmp-logdir": logs,
        }
        options = [f"--{name}={path}" for name, path in paths.items()]
        options += ["--test-report-env-filter=(?i)_proxy" if kind == "of site" else "--rebuild"]
        arguments = [*eb, str(recipe), *options, *_PLAIN_OUTPUT, *extra]
        with started(arguments, env=env, output=file, cwd=Path(scratch)) as child:
            step = "starting"
            while True:
                try:
                    return child.wait(timeout=0.5)
                except subprocess.TimeoutExpired:
                    steps = re.findall(r"^== \s*(\w.*)\.\.\.$", tail(output), re.MULTILINE)
                    on_step(step := steps[-1] if steps else step)
