"""A matrix's patches for its own package, and for the wheels that the package depends on."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from fp8build.patches import levels
from fp8build.patches.check import check
from fp8build.patches.snapshot import of_tree
from fp8build.sources.archive import in_memory, open_archive
from fp8build.sources.diff import Patch, RecipePatch, read_for_recipe
from fp8build.sources.package import PackageSource, SourceError, SourceTar
from fp8build.sources.tree import File, SourceTree
from fp8build.util.errors import BadInput


def patched(
    source: PackageSource, libraries: Mapping[str, str], paths: Sequence[Path]
) -> PackageSource:
    """Assign each patch to the tar that it changes. Raise Failed if one does not apply."""
    files = dict(source.files)
    folders = {name: PurePosixPath(os.path.normpath(path)) for name, path in libraries.items()}
    series: dict[str | None, list[RecipePatch]] = {}
    for index, path in enumerate(paths):
        patch = _read(path, [other.name for other in paths[:index]], "patches", index)
        if source.is_remote:  # its files are not fetched yet, so `apply_series` checks it later
            series.setdefault(None, []).append(RecipePatch(patch, _level_by_name(patch, source)))
            continue
        snapshot = of_tree(files)
        level = levels.guess(patch, snapshot)
        check(patch, snapshot, level).require(patch, "the package's source").apply_to(files)
        owners = {
            next((n for n, top in folders.items() if top in PurePosixPath(name).parents), None)
            for name in patch.paths(level)
        }
        if len(owners) > 1:
            message = f"{patch.name} changes a library and more, which are built apart.\nSplit it."
            raise SourceError(message, "patches", index)
        owner = owners.pop()
        depth = len(folders[owner].parts) if owner else 0
        series.setdefault(owner, []).append(RecipePatch(patch, level + depth))

    def with_patches(owner: str | None, tar: SourceTar) -> SourceTar:
        return dataclasses.replace(tar, patches=tuple(series.get(owner, ())))

    return dataclasses.replace(
        source,
        files=files,
        tar=with_patches(None, source.tar),
        libraries={name: with_patches(name, tar) for name, tar in source.libraries.items()},
    )


def with_dependency_patches(source: PackageSource, paths: Sequence[Path]) -> PackageSource:
    """Add patches for the dependencies. `check_wheels` checks them once those are fetched."""
    for index, path in enumerate(paths):
        taken = [other.name for other, _ in source.patches]
        patch = _read(path, taken, "dependency_patches", index)
        series = (*source.dependency_patches, RecipePatch(patch, levels.plain_level(patch)))
        source = dataclasses.replace(source, dependency_patches=series)
    return source


def _read(path: Path, taken: Sequence[str], *key: str | int) -> Patch:
    if path.name in taken:
        raise SourceError(f"two are called {path.name}.\nRename one.", *key)
    try:
        return read_for_recipe(path)
    except BadInput as error:
        raise SourceError(str(error), *key) from None


def _level_by_name(patch: Patch, source: PackageSource) -> int:
    in_top_folder = all(source.version in name.partition("/")[0] for name in patch.names)
    return max(levels.plain_level(patch), int(in_top_folder))


def apply_series(series: Sequence[RecipePatch], files: SourceTree, label: str) -> SourceTree:
    """Return the patched files. Raise Failed if a patch does not apply."""
    after = dict(files)
    for patch, level in series:
        check(patch, of_tree(after), level).require(patch, label).apply_to(after)
    return after


def check_wheels(series: Sequence[RecipePatch], wheels: Iterable[Path]) -> None:
    names = {name for patch, level in series for name in patch.paths(level)}
    files: dict[str, File] = {}
    for wheel in wheels:
        with open_archive(wheel) as members:
            for member in (member for member in members if member.name in names):
                files[member.name] = in_memory(member, files.values())
    apply_series(series, files, "the wheels of the package's dependencies")
