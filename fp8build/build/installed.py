"""Whether an installed module is what its recipe would build now.

Stock eb answers "already installed" whatever has changed. The evidence used here is what eb itself
leaves in an installation, so it serves for modules that stock eb built, too.
"""

from __future__ import annotations

import importlib
from collections.abc import Container, Iterable
from pathlib import Path

from fp8build.files import read_text
from fp8build.module import Module
from fp8build.prefix import Prefix
from fp8build.recipes.render import MARK, Recipe


def _records(prefix: Prefix, recipe: Recipe) -> Path:
    return prefix.install_folder(recipe.module) / "easybuild"


def _archived(prefix: Prefix, recipe: Recipe) -> str:
    return read_text(_records(prefix, recipe) / recipe.module.recipe_path.name)


def is_current(prefix: Prefix, recipe: Recipe) -> bool:
    """Built from this recipe and this source, and after each of its dependencies."""
    files = [prefix.module_file(module) for module in (recipe.module, *recipe.dependencies)]
    if not all(path.exists() for path in files) or _archived(prefix, recipe) != recipe.text:
        return False
    if files[0].stat().st_mtime < max(path.stat().st_mtime for path in files):
        return False
    if recipe.tar is None:
        return True  # any checksums are in the recipe
    logs = _records(prefix, recipe).glob("easybuild-*.log*")
    return any(recipe.tar.sha256.encode() in _unpacked(log) for log in logs)


def _unpacked(log: Path) -> bytes:
    """A site may have eb compress its logs."""
    packer = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}.get(log.suffix)
    content = log.read_bytes()
    return bytes(importlib.import_module(packer).decompress(content)) if packer else content


def is_foreign(prefix: Prefix, recipe: Recipe) -> bool:
    """Whether a module of this name is there that came from no recipe of fp8build's."""
    file = prefix.module_file(recipe.module)
    exists = file.exists() or file.with_suffix("").exists()  # in Lua or in Tcl
    archived = _archived(prefix, recipe)
    return not archived.startswith(MARK) and bool(archived or (exists and _hand_made(file)))


def _hand_made(module_file: Path) -> bool:
    return "Built with EasyBuild" not in read_text(module_file)


def left_behind(prefix: Prefix, module: Module) -> list[str]:
    """Installed modules that were built against an earlier build of `module`."""
    built = prefix.module_file(module).stat().st_mtime
    return [
        f"{file.parent.name}/{file.stem}"
        for file in sorted(prefix.module_path.glob("*/*.lua"))
        if file.stat().st_mtime < built and f'("{module}")' in read_text(file)
    ]


def outdated(
    prefix: Prefix, recipes: Iterable[Recipe], also: Container[Module] = ()
) -> list[Recipe]:
    """Those of `recipes`, given in build order, that a build would have to make."""
    found: list[Recipe] = []
    for recipe in recipes:
        follows = any(other.module in recipe.dependencies for other in found)
        if follows or recipe.module in also or not is_current(prefix, recipe):
            found.append(recipe)
    return found
