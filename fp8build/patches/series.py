"""An easyconfig's whole series of patches, applied in order as EasyBuild would."""

from __future__ import annotations

import hashlib
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from fp8build.host.module import Module
from fp8build.patches import levels
from fp8build.patches.catalog import CatalogPatch
from fp8build.patches.check import CheckResult, check
from fp8build.patches.easyconfig import Easyconfig, PatchItem
from fp8build.patches.overview import CheckRow
from fp8build.patches.releases import Releases
from fp8build.patches.snapshot import Snapshot, open_source
from fp8build.sources.diff import Patch, read_patch
from fp8build.sources.tree import File
from fp8build.util.errors import BadInput, Failed, Unavailable
from fp8build.util.files import TooLarge, blocks_of, sha256

# The options that change how a hunk matches. Others could write anywhere.
_SAFE_OPTION = re.compile(
    r"-[lNERsftu]+|-F|-F\d+|\d+|--fuzz(=\d+)?|--(ignore-whitespace|binary|forward|reverse|silent"
    r"|quiet|force|batch|unified|remove-empty-files|no-backup-if-mismatch|verbose)"
)


class Series:
    def __init__(
        self, recipe: Easyconfig, search: Sequence[Path], catalog: Sequence[CatalogPatch]
    ) -> None:
        """Load the easyconfig's patches. `search` has the source path and the robot path."""
        self._recipe = recipe
        self._merged = {patch.name: patch.table.merged for patch in catalog}
        inner = ("", recipe.name, Module(recipe.name, "").folder)
        self._folders = [
            recipe.path.parent,
            *(patch.patch.path.parent for patch in catalog),
            *(top / folder for top in search for folder in inner),
        ]
        self._items = [(item, self._load(item)) for item in recipe.patches]

    def check(self, source: Path | None, releases: Releases) -> list[CheckRow]:
        """Apply the patches in order. One that fails changes nothing, and stops no other."""
        recipe = self._recipe
        source = source or next(filter(None, map(self._find, recipe.sources[:1])), None)
        label = str(source or recipe.version)
        try:
            snapshot = self._read(source, releases)
        except Unavailable as error:
            lacking = CheckResult("no-source", str(error).splitlines())
            return [CheckRow(item.name, label, lacking) for item, _ in self._items]
        results = ((item, self._apply(item, loaded, snapshot)) for item, loaded in self._items)
        return [CheckRow(item.name, label, result) for item, result in results]

    def _find(self, name: str) -> Path | None:
        return next((path for top in self._folders if (path := top / name).is_file()), None)

    def _checksum_error(self, name: str, path: Path) -> str | None:
        expected = self._recipe.checksums.get(name)
        if expected and {sha256(path), _md5(path, expected)}.isdisjoint(expected):
            return f"{path} does not have the checksum in the recipe, {expected[0]}"
        return None

    def _load(self, item: PatchItem) -> Patch | Path | CheckResult:
        if unsafe := [word for word in item.opts.split() if not _SAFE_OPTION.fullmatch(word)]:
            cause = f"{item.name} has the option {unsafe[0]}, which fp8build does not pass to patch"
            raise BadInput(f"{self._recipe.path}: {cause}.\nCheck a copy without it.")
        path = self._find(item.name)
        if path is None:
            detail = "the file is not beside the recipe, nor on the source or robot path"
            return CheckResult("fails", [detail])
        try:
            return path if item.copy_to is not None else read_patch(path)
        except TooLarge:
            raise
        except BadInput as error:
            return CheckResult("fails", str(error).splitlines())

    def _read(self, source: Path | None, releases: Releases) -> Snapshot:
        patches = [(item, patch) for item, patch in self._items if isinstance(patch, Patch)]
        if source:
            if source.is_file() and (error := self._checksum_error(source.name, source)):
                raise Failed(f"{error}.\nFetch it again.")
            wanted = {p for item, patch in patches for p in levels.candidates(patch, _folder(item))}
            return open_source(source).read(wanted)
        if self._recipe.name != "PyTorch":
            raise Unavailable("Its source is not on the source path.\nName it with --source.")
        paths = {
            posixpath.normpath(posixpath.join(_folder(item), path))
            for item, patch in patches
            for path in patch.paths(levels.in_pytorch(patch) if item.level is None else item.level)
        }
        return releases.read([self._recipe.version], paths)

    def _apply(
        self, item: PatchItem, loaded: Patch | Path | CheckResult, snapshot: Snapshot
    ) -> CheckResult:
        if isinstance(loaded, CheckResult):
            return loaded
        if isinstance(loaded, Path):
            path, result = loaded, _copy(item, loaded, snapshot)
        else:
            path, result = loaded.path, self._patch(item, loaded, snapshot)
        if error := self._checksum_error(item.name, path):
            details = result.details if result.status == "fails" else ()
            return CheckResult("fails", [*details, error])
        return result

    def _patch(self, item: PatchItem, patch: Patch, snapshot: Snapshot) -> CheckResult:
        folder = _folder(item)
        in_other_files = item.after_install and "site-packages" not in item.sourcepath
        if folder.startswith(("..", "/")) or in_other_files:
            return CheckResult("no-source", ["it is applied outside the source"])
        if folder and (why := snapshot.why_absent(f"{folder}/__init__.py")):
            return CheckResult("no-source", [why])
        inside = snapshot.within(folder)
        level = levels.as_easybuild(patch, inside) if item.level is None else item.level
        options = [word for word in item.opts.split() if word not in ("-s", "--silent")]
        merged = self._merged.get(patch.name, ())
        result = check(patch, inside, level, merged=merged, options=options)
        if level is None and result.after:
            detail = "EasyBuild finds no level for it: list it as (name, level)"
            return CheckResult("fails", [detail])
        result.apply_to(snapshot.files, folder)
        return result


def _md5(path: Path, expected: Sequence[str]) -> str | None:
    """Return the file's MD5 if one is expected, as in old easyconfigs."""
    if all(len(checksum) != 32 for checksum in expected):
        return None
    hashed = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file:
        for block in blocks_of(file):
            hashed.update(block)
    return hashed.hexdigest()


def _folder(item: PatchItem) -> str:
    """Return the folder of the source that the patch is applied in, from site-packages on."""
    path = item.sourcepath
    if item.after_install:
        path = re.sub(r"^(env/)?lib(64)?/python[^/]*/site-packages/?", "", path)
    return "" if (path := posixpath.normpath(path)) == "." else path


def _copy(item: PatchItem, path: Path, snapshot: Snapshot) -> CheckResult:
    target = posixpath.normpath(item.copy_to or ".")
    is_folder = target in snapshot.folders or (item.copy_to or "/").endswith("/")
    name = posixpath.normpath(posixpath.join(target, path.name)) if is_folder else target
    snapshot.files[name] = File.at(path)
    return CheckResult("applies", [f"copied to {name}"])
