"""Keeps a working module through a failed or stopped rebuild, which stock eb does not."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from fp8build.files import remove_tree
from fp8build.module import Module
from fp8build.prefix import Prefix


def _backup_folder(prefix: Prefix, module: Module) -> Path:
    return prefix.install_folder(module).with_name(f".{module.full_version}.before")


@contextlib.contextmanager
def replacing(prefix: Prefix, module: Module) -> Iterator[None]:
    """Moves `module` aside, and puts it back unless the block ends well."""
    backup, folder = _backup_folder(prefix, module), prefix.install_folder(module)
    file = prefix.module_file(module)
    try:
        (backup / "empty").mkdir(parents=True)
        if file.exists():
            shutil.copy2(file, backup / "module")
        # From this rename on, restore() takes whatever is in `folder` for a half-made build.
        (folder if folder.exists() else backup / "empty").rename(backup / "software")
        file.unlink(missing_ok=True)
        yield
        (backup / "software").rename(backup / "replaced")
    finally:
        restore(prefix, module)


def restore(prefix: Prefix, module: Module) -> None:
    """Undoes a build that did not end well, also one whose fp8build was killed."""
    backup, folder = _backup_folder(prefix, module), prefix.install_folder(module)
    old, file = backup / "software", prefix.module_file(module)
    if old.exists():
        remove_tree(folder)
        file.unlink(missing_ok=True)
        if (backup / "module").exists():
            shutil.copy2(backup / "module", file)
        for link in prefix.modules.glob(f"*/{module}.lua"):  # eb links it under its class
            if not link.exists():
                link.unlink()
        lock = str(folder).replace("/", "_") + ".lock"
        remove_tree(prefix.software / ".locks" / lock)
        if any(old.iterdir()):
            old.rename(folder)
    remove_tree(backup)
