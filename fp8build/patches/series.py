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
from fp8build.util.files import sha256

# Those that change how a hunk matches. Others could write anywhere.
_HARMLESS = re.compile(
    r"-[lNERsftu]+|-F|-F\d+|\d+|--fuzz(=\d+)?|--(ignore-whitespace|binary|forward|reverse|silent"
    r"|quiet|force|batch|unified|remove-empty-files|no-backup-if-mismatch|verbose)"
)


class Series:
    def __init__(
        self, recipe: Easyconfig, search: Sequence[Path], fixes: Sequence[CatalogPatch]
    ) -> None:
        """`search` holds the source path and the robot path."""
        self._recipe = recipe
        self._merged = {fix.name: fix.table.merged for fix in fixes}
        inner = ("", recipe.name, Module(recipe.name, "").folder)
        self._folders = [
            recipe.path.parent,
            *(fix.patch.path.parent for fix in fixes),
            *(top / folder for top in search for folder in inner),
        ]
        self._items = [(item, self._load(item)) for item in recipe.patches]

    def check(self, source: Path | None, releases: Releases) -> list[CheckRow]:
        """A patch that fails changes nothing, and the later ones are still tried."""
        recipe = self._recipe
        source = source or next(filter(None, map(self._find, recipe.sources[:1])), None)
        label = str(source or recipe.version)
        try:
            snapshot = self._read(source, releases)
        except Unavailable as error:
            lacking = CheckResult("no-source", str(error).splitlines())
            return [CheckRow(item.name, label, lacking) for item, _ in self._items]
        return [
            CheckRow(item.name, label, self._apply(item, it, snapshot)) for item, it in self._items
        ]

    def _find(self, name: str) -> Path | None:
        return next((path for top in self._folders if (path := top / name).is_file()), None)

    def _checksum_error(self, name: str, path: Path) -> str | None:
        expected = self._recipe.checksums.get(name)
        if expected and {sha256(path), _md5(path, expected)}.isdisjoint(expected):
            return f"{path} does not have the checksum in the recipe, {expected[0]}"
        return None

    def _load(self, item: PatchItem) -> Patch | Path | CheckResult:
        if odd := [word for word in item.opts.split() if not _HARMLESS.fullmatch(word)]:
            message = f"{item.name} has the option {odd[0]}, which fp8build does not pass to patch"
            raise BadInput(f"{self._recipe.path}: {message}.\nCheck a copy without it.")
        path = self._find(item.name)
        if path is None:
            return CheckResult(
                "fails", ["the file is not beside the recipe, nor on the source or robot path"]
            )
        try:
            return path if item.copy_to is not None else read_patch(path)
        except BadInput as error:
            return CheckResult("fails", str(error).splitlines())

    def _read(self, source: Path | None, releases: Releases) -> Snapshot:
        patches = [(item, it) for item, it in self._items if isinstance(it, Patch)]
        if source:
            if source.is_file() and (error := self._checksum_error(source.name, source)):
                raise Failed(f"{error}.\nFetch it again.")
            wanted = {p for item, it in patches for p in levels.candidates(it, _folder(item))}
            return open_source(source).read(wanted)
        if self._recipe.name != "PyTorch":
            raise Unavailable("Its source is not on the source path.\nName it with --source.")
        paths = {
            posixpath.normpath(posixpath.join(_folder(item), path))
            for item, it in patches
            for path in it.paths(levels.in_pytorch(it) if item.level is None else item.level)
        }
        return releases.read([self._recipe.version], paths)

    def _apply(
        self, item: PatchItem, loaded: Patch | Path | CheckResult, snapshot: Snapshot
    ) -> CheckResult:
        if isinstance(loaded, CheckResult):
            return loaded
        if isinstance(loaded, Path):
            fit = _copy(item, loaded, snapshot)
        else:
            fit = self._patch(item, loaded, snapshot)
        path = loaded if isinstance(loaded, Path) else loaded.path
        if error := self._checksum_error(item.name, path):
            return CheckResult("fails", [*(fit.details if fit.status == "fails" else ()), error])
        return fit

    def _patch(self, item: PatchItem, patch: Patch, snapshot: Snapshot) -> CheckResult:
        folder = _folder(item)
        if folder.startswith(("..", "/")) or (
            item.after_install and "site-packages" not in item.sourcepath
        ):
            return CheckResult("no-source", ["it is applied outside the source"])
        if folder and (why := snapshot.cannot_tell(f"{folder}/__init__.py")):
            return CheckResult("no-source", [why])
        inside = snapshot.within(folder)
        level = levels.as_easybuild(patch, inside) if item.level is None else item.level
        options = [word for word in item.opts.split() if word not in ("-s", "--silent")]
        fit = check(patch, inside, level, merged=self._merged.get(patch.name, ()), options=options)
        if level is None and fit.after:
            return CheckResult(
                "fails", ["EasyBuild finds no level for it: list it as (name, level)"]
            )
        fit.apply_to(snapshot.files, folder)
        return fit


def _md5(path: Path, expected: Sequence[str]) -> str | None:
    """Old recipes have these."""
    wanted = any(len(checksum) == 32 for checksum in expected)
    return hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() if wanted else None


def _folder(item: PatchItem) -> str:
    """Where in the source the patch is applied. A wheel's top is site-packages."""
    path = item.sourcepath
    path = (
        re.sub(r"^(env/)?lib(64)?/python[^/]*/site-packages/?", "", path)
        if item.after_install
        else path
    )
    return "" if (path := posixpath.normpath(path)) == "." else path


def _copy(item: PatchItem, path: Path, snapshot: Snapshot) -> CheckResult:
    target = posixpath.normpath(item.copy_to or ".")
    is_folder = target in snapshot.folders or (item.copy_to or "/").endswith("/")
    name = posixpath.normpath(posixpath.join(target, path.name)) if is_folder else target
    snapshot.files[name] = File(path.read_bytes(), False)
    return CheckResult("applies", [f"copied to {name}"])
