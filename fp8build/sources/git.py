"""Asks git which files of a checkout belong to it, and at which commit it is."""

from __future__ import annotations

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from fp8build.util.errors import BadInput
from fp8build.util.process import capture, clean_environment


@dataclass(frozen=True)
class Checkout:
    """What git knows of one folder. Each set has real paths, of files and of their folders."""

    tracked: frozenset[str]
    new: frozenset[str]  # neither tracked nor ignored


def ask(folder: Path, *arguments: str) -> str | None:
    """Return what git prints in the folder, or None if it fails."""
    result = capture(["git", "--no-optional-locks", "-C", folder, *arguments])
    return None if result.returncode else result.stdout


def revision_of(folder: Path) -> str | None:
    """Return the commit of a folder that git tracks, with "-dirty" if its files differ."""
    if not (folder.is_dir() and ask(folder, "ls-tree", "HEAD")):
        return None
    commit = (ask(folder, "rev-parse", "HEAD") or "").strip()
    return commit + "-dirty" * (ask(folder, "status", "--porcelain", "--", ".") != "")


def is_top(folder: Path) -> bool:
    """Return whether the folder is the top of a repository, a worktree or a submodule."""
    marker = folder / ".git"
    if os.path.isfile(marker):  # in a copy, it may name a repository that is gone
        with marker.open("rb") as file:
            marker = folder / os.fsdecode(file.readline(4096)).removeprefix("gitdir:").strip()
    return os.path.isfile(marker / "HEAD")


def read_checkout(folder: Path) -> Checkout | None:
    """Return None if the folder is in no checkout, or in one that ignores all of it."""
    folder = folder.resolve()
    top = next(filter(is_top, [folder, *folder.parents]), None)
    if top is None:
        return None
    tracked = _list(top, folder, "--cached")
    new = _list(top, folder, "--others", "--exclude-standard")
    return Checkout(tracked, new) if tracked or new or top == folder else None


def _list(top: Path, folder: Path, *options: str) -> frozenset[str]:
    git = shutil.which("git") or shutil.which("git", path=os.defpath)
    if git is None:
        cause = f"{folder} is in a git checkout, and only git can tell which files belong to it."
        raise BadInput(f"{cause}\nInstall git, or name an archive as the source.")
    # Any user may test an admin's checkout, so the repository is named, and none of its hooks run.
    command = [git, f"--git-dir={top / '.git'}", f"--work-tree={top}", "-c", "core.fsmonitor="]
    env = clean_environment(libraries=True)
    settings = ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL")  # they lead to the user's own ignore file
    env.update({name: os.environ[name] for name in settings if name in os.environ})
    command += ["ls-files", "-z", *options]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, check=False)
    if result.returncode:
        cause = f"git cannot list the files of {folder}: {os.fsdecode(result.stderr).strip()}"
        raise BadInput(f"{cause}\nRepair the checkout, or name an archive as the source.")
    paths: set[str] = set()
    for name in filter(None, os.fsdecode(result.stdout).split("\0")):
        path = folder / name
        while str(path) not in paths and path != folder:
            paths.add(str(path))
            path = path.parent
    return frozenset(paths)
