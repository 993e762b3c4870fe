"""Keeps a module through a rebuild in place, and repairs a tree where one was killed.

The builder replaces nothing in place, but a tree may still hold such a backup.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.util.files import remove_tree


def _beside(prefix: Prefix, module: Module, kind: str) -> Path:
    """In the same folder, since a read-only installation cannot be moved to another."""
    return (prefix.software / str(module)).with_name(f".{module.full_version}.{kind}")


@contextlib.contextmanager
def replacing(prefix: Prefix, module: Module) -> Iterator[None]:
    """Moves `module` aside, and puts it back unless the block ends well."""
    old, folder = _beside(prefix, module, "before"), prefix.software / str(module)
    file = prefix.module_file(module)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if file.exists():
            shutil.copy2(file, _beside(prefix, module, "module"))
        folder.rename(old)  # from here on, restore() takes what is in `folder` for half-made
        file.unlink(missing_ok=True)
        yield
        old.rename(_beside(prefix, module, "replaced"))
    finally:
        restore(prefix, module)


def restore(prefix: Prefix, module: Module) -> None:
    """Undoes a build that did not end well, also one whose fp8build was killed."""
    old, old_file = _beside(prefix, module, "before"), _beside(prefix, module, "module")
    folder, file = prefix.software / str(module), prefix.module_file(module)
    if old.exists():
        remove_tree(folder)
        file.unlink(missing_ok=True)
        if old_file.exists():
            shutil.copy2(old_file, file)
        for link in prefix.modules.glob(f"*/{module}.lua"):  # eb links it under its class
            if not link.exists():
                link.unlink()
        remove_tree(prefix.software / ".locks" / (str(folder).replace("/", "_") + ".lock"))
        if any(old.iterdir()):
            old.rename(folder)
        else:
            old.rmdir()
    old_file.unlink(missing_ok=True)
    remove_tree(_beside(prefix, module, "replaced"))
