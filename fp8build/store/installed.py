"""Whether an installed module is what its recipe would build now.

Stock eb answers "already installed" whatever has changed. The evidence used here is what eb itself
leaves in an installation, so it serves for modules that stock eb built, too.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Container, Iterable, Mapping
from pathlib import Path

from fp8build.host.module import Module
from fp8build.host.naming import hierarchy_levels
from fp8build.host.prefix import Prefix
from fp8build.recipes.render import MARK, Recipe
from fp8build.store.builds import BuildStore, Installation
from fp8build.util import progress
from fp8build.util.files import read_text

Chosen = Mapping[Module, Installation]


def _archived(root: Path, recipe: Recipe) -> str:
    return read_text(root / "easybuild" / recipe.module.recipe_path.name)


def is_built_from(recipe: Recipe, root: Path) -> bool:
    """From this recipe, this source and these patches."""
    if _archived(root, recipe) != recipe.text:
        return False
    if not recipe.checksums:
        return True  # any checksums are in the recipe
    sums = [checksum.encode() for checksum in recipe.checksums.values()]
    logs = map(_unpacked, root.glob("easybuild/easybuild-*.log*"))
    return any(all(checksum in text for checksum in sums) for text in logs)


def fits(store: BuildStore, one: Installation, recipe: Recipe, chosen: Chosen) -> bool:
    """Whether `one` is what the recipe would build on the `chosen` dependencies."""
    if not all(module in chosen for module in recipe.dependencies):
        return False
    below = [chosen[module] for module in recipe.dependencies]
    build = store.build_of(one)
    if build and build.record.against:
        on_those = build.record.against == below
    else:  # stock eb built it, so only the times can tell
        on_those = all(other.built <= one.built for other in below)
    return on_those and is_built_from(recipe, one.root)


def of_site(prefix: Prefix, modules: Iterable[Module]) -> dict[Module, Installation]:
    """Those that are installed, in this tree or another of the site's."""
    return {module: one for module in modules if (one := BuildStore(prefix).live(module))}


def live_and_current(
    prefix: Prefix, recipes: Iterable[Recipe], base: Chosen | None = None
) -> dict[Module, Installation]:
    """Those of `recipes`, given in build order, that users have as they should be."""
    store = BuildStore(prefix)
    chosen = dict(base or {})
    for recipe in recipes:
        if (one := store.live(recipe.module)) and fits(store, one, recipe, chosen):
            chosen[recipe.module] = one
    return chosen


def is_current(prefix: Prefix, recipe: Recipe) -> bool:
    """Of the module that users have, on the dependencies that they have."""
    store = BuildStore(prefix)
    below = {module: one for module in recipe.dependencies if (one := store.live(module))}
    live = store.live(recipe.module)
    return live is not None and fits(store, live, recipe, below)


def _unpacked(log: Path) -> bytes:
    """A site may have eb compress its logs."""
    packer = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}.get(log.suffix)
    content = log.read_bytes()
    return bytes(importlib.import_module(packer).decompress(content)) if packer else content


def is_foreign(prefix: Prefix, recipe: Recipe) -> bool:
    """Whether a module of this name is there that came from no recipe of fp8build's."""
    file = prefix.module_file(recipe.module)
    exists = file.exists()
    archived = _archived(prefix.install_folder(recipe.module), recipe)
    return not archived.startswith(MARK) and bool(archived or (exists and _hand_made(file)))


def _hand_made(module_file: Path) -> bool:
    return "Built with EasyBuild" not in read_text(module_file)


def left_behind(prefix: Prefix, module: Module) -> list[str]:
    """Installed modules that were built against an earlier build of `module`."""
    built, top = prefix.module_file(module).stat().st_mtime, prefix.module_path
    folders = [
        prefix.naming.entry(top),
        *(hierarchy_levels(top) if prefix.naming.hierarchical else ()),
    ]
    name = re.escape(prefix.naming.name(module))
    loads = re.compile(rf'\("{name}"\)|(load|depends-on) {name}$', re.MULTILINE)
    return [
        f"{file.parent.name}/{file.name.removesuffix('.lua')}"
        for file in sorted(file for folder in folders for file in folder.glob("*/[!.]*"))
        if file.is_file() and file.stat().st_mtime < built and loads.search(read_text(file))
    ]


def warn_of_dependents(prefix: Prefix, modules: Iterable[Module]) -> None:
    for module in modules:
        if prefix.module_file(module).exists() and (names := left_behind(prefix, module)):
            text = f"warning: {module} is newer than {', '.join(names)}. Build these too."
            progress.say(text, "yellow")


def unbuilt(prefix: Prefix, recipes: Iterable[Recipe]) -> list[Recipe]:
    """Those of which there is no build at all, shown to users or not."""
    store = BuildStore(prefix)

    def roots(module: Module) -> list[Path]:
        return [prefix.install_folder(module), *(b.record.root for b in store.builds(module))]

    return [r for r in recipes if not any(is_built_from(r, root) for root in roots(r.module))]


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
