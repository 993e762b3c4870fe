"""Replaces several module files so that users get all or none, wherever the process is killed.

A switch is a folder with a copy of the old files, one of the new, and the link `current` to one of
the two. Each module file first becomes a link through `current`, which changes nothing for users.
One rename then turns `current` to the new files. Last, the links become plain files again. That
step is the same before and after the rename, so the next command can repeat it.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel

from fp8build.host import module_cache
from fp8build.host.prefix import Prefix
from fp8build.host.site_prefix import adopt_permissions
from fp8build.host.tools import HostTools
from fp8build.util import progress
from fp8build.util.files import atomic_path, is_writable, remove_tree
from fp8build.util.records import read_record, write_record

_FOLDER, _PENDING, _RECORD = ".switches", "pending.json", "record.json"


class Pending(BaseModel):
    """A switch that has begun. Its paths are relative, to the modules or to the prefix's root."""

    files: list[Path]
    links: list[Path]  # by moduleclass, which go with their files
    record: Path  # where its record goes once users have the new files


def replace_files(
    prefix: Prefix,
    files: Mapping[Path, Path | str | None],
    links: Mapping[Path, Path],
    record: tuple[Path, BaseModel],
) -> None:
    """Give each file another's content or a text, or remove it. Call it within `locked`.

    `links` maps a link to its file. The `record` is written if and only if users get the change.
    """
    top = prefix.modules
    template = next((new.parent for new in files.values() if isinstance(new, Path)), top)
    # An earlier switch stays until now, for a reader that has just followed one of its links.
    for earlier in (top / _FOLDER).glob("*"):
        with contextlib.suppress(PermissionError):
            remove_tree(earlier)
    folder = top / _FOLDER / uuid.uuid4().hex
    for side in ("old", "new"):
        _make_folder(folder / side, template)
    for number, (file, new) in enumerate(files.items()):
        if file.exists():
            _copy(file, folder / f"old/{number}")
        if isinstance(new, Path):
            _copy(new, folder / f"new/{number}")
        elif new is not None:
            (folder / f"new/{number}").write_text(new, encoding="utf-8", errors="surrogateescape")
            _copy_permissions(template, folder / f"new/{number}", 0o666)
    write_record(folder / _RECORD, record[1])
    _link(folder / "current", "old", folder)
    own_files, own_links = ([path.relative_to(top) for path in paths] for paths in (files, links))
    pending = Pending(files=own_files, links=own_links, record=record[0].relative_to(prefix.root))
    write_record(folder / _PENDING, pending)
    try:
        for number, file in enumerate(files):
            _make_folder(file.parent, template)
            _link(
                file, os.path.relpath(folder / f"current/{number}", file.parent.resolve()), folder
            )
        for link, file in links.items():
            if not os.path.lexists(link):
                _make_folder(link.parent, template)
                link.symlink_to(file)
        _link(folder / "current", "new", folder)
    finally:
        _settle(prefix, folder, pending)


def _settle(prefix: Prefix, folder: Path, pending: Pending) -> None:
    """Make plain files of whatever `current` leads to."""
    for number, file in enumerate(map(prefix.modules.joinpath, pending.files)):
        if file.is_symlink() and folder.name in os.readlink(file):
            if file.exists():
                _copy(folder / f"current/{number}", partial := folder / uuid.uuid4().hex)
                partial.replace(file)
            else:
                file.unlink()
    for link in map(prefix.modules.joinpath, pending.links):
        if link.is_symlink() and not link.exists():
            link.unlink()
    if _is_committed(folder):
        with atomic_path(prefix.root / pending.record) as partial:
            shutil.copyfile(folder / _RECORD, partial)
    tools = HostTools(prefix)
    if not prefix.parent and (tool := tools.on_this_host(tools.module_tool)):
        for why in module_cache.refresh(prefix, tool.program):
            progress.say(f"warning: users may not see the change yet: {why}.", "yellow")
    (folder / _PENDING).unlink()


def _unfinished(prefix: Prefix) -> Iterator[tuple[Path, Pending]]:
    for path in (prefix.modules / _FOLDER).glob(f"*/{_PENDING}"):
        if pending := read_record(path, Pending):
            yield path.parent, pending


def _is_committed(folder: Path) -> bool:
    return os.readlink(folder / "current") == "new"


def committed_records(prefix: Prefix) -> dict[str, Path]:
    """Return, by its file name, the record of a change that users have before it is settled."""
    unfinished = (item for item in _unfinished(prefix) if _is_committed(item[0]))
    return {pending.record.name: folder / _RECORD for folder, pending in unfinished}


@contextlib.contextmanager
def locked(prefix: Prefix) -> Iterator[None]:
    """Hold the lock for publishing, after settling what a killed process has left."""
    with prefix.publishing():
        for folder, pending in _unfinished(prefix):
            done = "Finishing" if _is_committed(folder) else "Undoing"
            progress.say(f"{done} an interrupted change to {prefix.modules}")
            _settle(prefix, folder, pending)
        yield


def recover(prefix: Prefix) -> None:
    """Settle what a killed process has left, if this user may."""
    if any(is_writable(folder) for folder, _ in _unfinished(prefix)):
        adopt_permissions(prefix)
        with locked(prefix):
            pass


def _link(path: Path, target: str, scratch: Path) -> None:
    (partial := scratch / uuid.uuid4().hex).symlink_to(target)
    partial.replace(path)


def _copy_permissions(template: Path, path: Path, mask: int = 0o7777) -> None:
    """Copy the mode and group of `template`, which eb has set as the site wants."""
    with contextlib.suppress(PermissionError):
        os.chown(path, -1, template.stat().st_gid)
    path.chmod(template.stat().st_mode & mask)


def _make_folder(folder: Path, template: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent, template)
        folder.mkdir(exist_ok=True)
        _copy_permissions(template, folder)


def _copy(file: Path, copy: Path) -> None:
    shutil.copy2(file, copy)
    _copy_permissions(file, copy)
