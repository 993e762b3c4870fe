"""Downloads upstream's easyconfigs, and an older EasyBuild for those that are archived."""

from __future__ import annotations

import os
import shutil
import sys
import tarfile
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from fp8build.host import easybuild
from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import Python
from fp8build.host.tools import HostTools
from fp8build.sources.pypi import find_sdist
from fp8build.util import progress
from fp8build.util.errors import FETCH_FIRST, Unavailable
from fp8build.util.files import remove_tree
from fp8build.util.process import capture, stderr_tail

_COMPLETE = ".complete"


def _folders(prefix: Prefix, name: str) -> list[Path]:
    """Return where a download may be, this prefix first. A node's prefix shares the main one's."""
    prefixes = filter(None, [prefix, prefix.parent])
    return [(owner.shared_state or owner.state) / "host" / name for owner in prefixes]


def _complete(prefix: Prefix, name: str) -> Path | None:
    return next((path for path in _folders(prefix, name) if (path / _COMPLETE).exists()), None)


def _provide(prefix: Prefix, name: str, offline: bool, make: Callable[[Path], None]) -> Path:
    if found := _complete(prefix, name):
        return found
    if offline:
        raise Unavailable(f"There is no {name} here.\n{FETCH_FIRST}")
    remove_tree(folder := _folders(prefix, name)[0])
    make(folder)
    (folder / _COMPLETE).touch()
    return folder


def downloaded_easyconfigs(prefix: Prefix, version: str) -> Path | None:
    return _complete(prefix, f"easyconfigs-{version}")


def easyconfigs(prefix: Prefix, version: str, *, offline: bool) -> Path:
    """Return a folder with upstream's easyconfigs, from their sdist. pip would take minutes."""

    def unpack(folder: Path) -> None:
        archive = find_sdist("easybuild-easyconfigs", version, prefix.sources / "e/EasyBuild")
        if archive is None:
            raise Unavailable(f"pip's index has no easyconfigs {version}.\nCheck the version.")
        with progress.step(f"Unpacking {archive.name}"), tarfile.open(archive) as tar:
            for member in tar:
                parts = PurePosixPath(member.name).parts
                inside = parts[1:3] == ("easybuild", "easyconfigs") and ".." not in parts
                if inside and member.isfile() and (stream := tar.extractfile(member)):
                    path = folder.joinpath(*parts[3:])
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("wb") as file:
                        shutil.copyfileobj(stream, file)

    return _provide(prefix, f"easyconfigs-{version}", offline, unpack)


def easybuild_venv(tools: HostTools, version: str) -> easybuild.EasyBuildVenv:
    def install(folder: Path) -> None:
        too_new = easybuild.is_before_5(version) and sys.version_info >= (3, 12)  # no distutils
        python = tools.provide(Python("3.11")).program if too_new else Path(sys.executable)
        packages = [f"easybuild-{part}=={version}" for part in ("framework", "easyblocks")]
        pip = [str(folder / "bin/python"), "-I", "-m", "pip", "install", "--quiet", "--no-input"]
        venv = [str(python), "-I", "-m", "venv", str(folder)]
        env = {**os.environ, "PIP_CONSTRAINT": os.devnull, "PIP_USER": "0"}
        with progress.step(f"Installing EasyBuild {version}"):
            for command in (venv, [*pip, *packages, "pycodestyle", "pyyaml"]):
                result = capture(command, env=env, timeout=None)
                if result.returncode:
                    cause = f"pip could not install EasyBuild {version}:\n{stderr_tail(result)}"
                    raise Unavailable(f"{cause}\nCheck the version, and pip's index settings.")

    folder = _provide(tools.prefix, f"EasyBuild-{version}", tools.offline, install)
    return easybuild.EasyBuildVenv(version, folder / "bin" / "python")


def find_recipes(robot: Sequence[Path], module: Module, pattern: str | None = None) -> list[Path]:
    """Return the module's easyconfigs, or those that match `pattern`, on the robot path."""
    inner = ("", module.name, module.folder)
    folders = (top / folder for top in robot for folder in inner)
    return [path for folder in folders for path in folder.glob(pattern or f"{module.stem}.eb")]
