"""Decides whether a module is installed as its recipe would build it now.

Stock eb answers "already installed" whatever has changed. The evidence used here is what eb itself
leaves in an installation, so it also works for modules that stock eb built.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.recipes.render import MARK, Recipe
from fp8build.store.builds import Build, BuildStore, Installation
from fp8build.store.sanity import SanityRecord, checksum_of, inputs_of
from fp8build.util.files import contains_all, open_unpacked, read_text

Selection = Mapping[Module, Installation]


def find_current(
    store: BuildStore,
    recipes: Sequence[Recipe],
    accept: Callable[[Recipe, Selection], bool] = lambda *_: True,
) -> dict[Module, Installation]:
    """Return an up-to-date installation of each recipe that has one, preferring the published.

    `recipes` come in build order, and their other dependencies are taken as they are installed.
    `accept` may refuse a candidate, which it gets together with the selection so far.
    """
    own = {recipe.module for recipe in recipes}
    others = (m for recipe in recipes for m in recipe.dependencies if m not in own)
    found = {module: first for module in others for first in store.installations(module)[:1]}
    for recipe in recipes:
        for candidate in store.installations(recipe.module):
            with_it = {**found, recipe.module: candidate}
            if _is_current(store, recipe, with_it) and accept(recipe, with_it):
                found = with_it
                break
    return found


def _is_current(store: BuildStore, recipe: Recipe, selection: Selection) -> bool:
    if not selection.keys() >= set(recipe.dependencies):
        return False
    own, dependencies = selection[recipe.module], [selection[m] for m in recipe.dependencies]
    build = store.build_of(own)
    if build and build.record.against:
        same_dependencies = build.record.against == dependencies
    else:  # stock eb built it, so only the times can tell
        same_dependencies = all(dependency.built <= own.built for dependency in dependencies)
    if not (same_dependencies and is_compiled_from(recipe, own.root)):
        return False
    passed = [checksum_of(_archived(own.root, recipe))]
    return checksum_of(recipe.text) in passed + (SanityRecord.of(build).passed if build else [])


def find_compiled(store: BuildStore, recipe: Recipe, selection: Selection) -> Build | None:
    """Return a build that lacks nothing but the recipe's sanity check, preferring the published."""
    against, published = [selection[m] for m in recipe.dependencies], store.published(recipe.module)
    for build in sorted(store.builds(recipe.module), key=lambda b: b.installation != published):
        if build.record.against != against or not build.record.root.exists():
            continue
        if build.record.finished and build.installation:
            if is_compiled_from(recipe, build.record.root):
                return build
        elif SanityRecord.of(build).compiled == inputs_of(recipe):
            return build
    return None


def is_compiled_from(recipe: Recipe, root: Path) -> bool:
    """Return whether eb built `root` from this recipe, source and patches.

    Comments and the sanity check may differ.
    """
    texts = _archived(root, recipe), recipe.text
    if len({checksum_of(text, with_check=False) for text in texts}) > 1:
        return False
    sums = [checksum.encode() for checksum in recipe.checksums.values()]  # beside the recipe
    return not sums or any(_logs(path, sums) for path in root.glob("easybuild/easybuild-*.log*"))


def _logs(path: Path, checksums: Sequence[bytes]) -> bool:
    with open_unpacked(path) as log:  # a site may have eb compress it
        return contains_all(log, checksums)


def _archived(root: Path, recipe: Recipe) -> str:
    return read_text(root / "easybuild" / recipe.module.recipe_path.name)


def is_foreign(prefix: Prefix, recipe: Recipe) -> bool:
    """Return whether a module of this name exists that fp8build did not generate."""
    file = prefix.module_file(recipe.module)
    if archived := _archived(prefix.install_folder(recipe.module), recipe):
        return not archived.startswith(MARK)
    return file.exists() and "Built with EasyBuild" not in read_text(file)
