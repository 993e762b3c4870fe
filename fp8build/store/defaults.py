"""The version that `module load NAME` gives, once a higher one has been taken back."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from packaging.version import InvalidVersion, Version

from fp8build.host.naming import ModuleNaming
from fp8build.util.files import read_text

_MARK = "set by fp8build"
_OWN_LINE = re.compile(rf"^.*{_MARK}\n?", re.MULTILINE)
_TCL_HEADER = "#%Module\n"


def versions_in(folder: Path) -> set[str]:
    """Return the versions that can be loaded from a package's folder, each with its suffix."""
    return {version_of(file) for file in folder.glob("[0-9]*") if file.is_file()}


def version_of(file: Path) -> str:
    return file.name.removesuffix(".lua")


def rank(version: str) -> tuple[Version, list[int]]:
    number, _, suffix = version.partition("-")
    try:
        return Version(number), [int(digits) for digits in re.findall(r"\d+", suffix)]
    except InvalidVersion:
        return Version("0"), []


def like(version: str, others: Iterable[str]) -> list[str]:
    """Return those for the same toolchain and PyTorch."""
    return [other for other in others if other.partition("-")[2] == version.partition("-")[2]]


def choose(present: Collection[str], bad: Collection[str]) -> str | None:
    """Return the default among `present`, or None if the module tool's own choice is good."""
    good = [version for version in present if version not in bad]
    if len(good) in (0, len(present)):
        return None
    highest = max(present, key=rank)  # if that is good, the tool may still rank them otherwise
    return max(like(highest, good) or good, key=rank)


def set_by_site(folder: Path) -> tuple[Path, str] | None:
    """Return the file in which a person has set the default, and the text that does so."""
    if (link := folder / "default").is_symlink():
        return link, link.readlink().name
    for file in map(folder.joinpath, (".modulerc.lua", ".modulerc", ".version")):
        lines = _OWN_LINE.sub("", read_text(file)).splitlines()
        setting = (line for line in lines if re.match(r"[^#]*(\bdefault\b|ModulesVersion)", line))
        if found := [line for line in setting if not line.lstrip().startswith("--")]:
            return file, found[-1]
    return None


def rc_change(naming: ModuleNaming, folder: Path, default: str | None) -> dict[Path, str | None]:
    """Return the new text of the folder's modulerc, if it changes. Only one line is fp8build's."""
    name, in_lua, in_tcl = (
        f"{folder.name}/{default}",
        folder / ".modulerc.lua",
        folder / ".modulerc",
    )
    # A file in Lua would hide the site's own in Tcl.
    is_lua = naming.tool == "Lmod" and (in_lua.exists() or not in_tcl.exists())
    file = in_lua if is_lua else in_tcl
    before = file.read_bytes().decode(errors="surrogateescape") if file.exists() else ""
    text = _OWN_LINE.sub("", before)
    if default and not set_by_site(folder):
        text = text or _TCL_HEADER * (not is_lua)
        lua, tcl = f'module_version("{name}", "default") --', f"module-version {name} default ;#"
        text += "\n" * (text[-1:] not in ("", "\n")) + f"{lua if is_lua else tcl} {_MARK}\n"
    return {} if text == before else {file: None if text in ("", _TCL_HEADER) else text}
