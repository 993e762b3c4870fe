"""patches.toml: fp8build's own, and a site's beside its matrix."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from packaging.specifiers import SpecifierSet

from fp8build.host import data
from fp8build.patches import levels
from fp8build.patches.check import CheckResult, check
from fp8build.patches.snapshot import Snapshot, is_python
from fp8build.sources.diff import Patch, RecipePatch, read_for_recipe, read_patch
from fp8build.util.errors import BadInput
from fp8build.util.toml import Range, Table, Text, Texts, key, key_error, read_toml

FORMAT = 1
FILENAME = "patches.toml"
_COMPILED = (".c", ".cc", ".cpp")


class PatchTable(Table):
    file: Text = key('file = "PyTorch/PyTorch-2.1.2_fix-something.patch"')
    pytorch: Range = key('pytorch = ">=2.1,<2.3"')
    fixes: Text = key('fixes = "torch.foo gives wrong results on POWER"')
    found_by: Optional[Text] = key('found_by = "a name"', None)
    upstream: Optional[Text] = key('upstream = "pytorch/pytorch#84750"', None)
    reproducer: Optional[Text] = key('reproducer = "PyTorch/reproduce_foo.py"', None)
    merged: Texts = key("""merged = ["a piece of upstream's own fix"]""", [])
    same_as: Texts = key('same_as = ["PyTorch-2.1.0_fix-it-too.patch"]', [])
    hotfix: bool = key("hotfix = true", False)
    level: Optional[int] = key("level = 1", None, ge=0)


class PatchesFile(Table):
    format: int = key(f"format = {FORMAT}")
    patch: list[PatchTable] = key("[[patch]], once for each", [])


@dataclass(frozen=True, eq=False)
class CatalogPatch:
    """A patch from patches.toml, with what is known of its bug."""

    patch: Patch
    level: int
    table: PatchTable
    reproducer: Path | None

    @property
    def name(self) -> str:
        return self.patch.name

    @property
    def range(self) -> SpecifierSet:
        return self.table.pytorch

    @property
    def applied(self) -> RecipePatch:
        return RecipePatch(self.patch, self.level)

    @property
    def paths(self) -> list[str]:
        return self.patch.paths(self.level)

    @property
    def is_python(self) -> bool:
        """Whether it can be applied to an installed PyTorch."""
        return all(map(is_python, self.paths))

    def with_patch(self, patch: Patch) -> CatalogPatch:
        level = self.level if patch.names == self.patch.names else levels.in_pytorch(patch)
        return CatalogPatch(patch, level, self.table, self.reproducer)

    def check(self, snapshot: Snapshot) -> CheckResult:
        return check(self.patch, snapshot, self.level, merged=self.table.merged)


def covering(patches: Iterable[CatalogPatch], release: str) -> list[CatalogPatch]:
    return [patch for patch in patches if release in patch.range]


def with_files(
    patches: Sequence[CatalogPatch], paths: Sequence[Path]
) -> tuple[list[CatalogPatch], list[CatalogPatch]]:
    """Return the catalog with `paths` in place of the patches of their names, and just those."""
    by_name = {patch.name: patch for patch in patches}
    for path in paths:
        if path.name not in by_name:
            raise BadInput(f"{path.name} is in no {FILENAME}.\nList it there, with its reproducer.")
        if path.exists() or path.parent.parts:  # a bare name may mean the listed file
            by_name[path.name] = by_name[path.name].with_patch(read_patch(path))
    named = [by_name[name] for name in dict.fromkeys(path.name for path in paths)]
    return list(by_name.values()), named or list(patches)


def files(folder: Path) -> list[Path]:
    """Return the patches.toml files that apply to a matrix in `folder`."""
    found = [data.PATCHES / FILENAME, folder / "patches" / FILENAME]
    return list({path.resolve(): path for path in found if path.exists()}.values())


def load_catalog(folder: Path) -> list[CatalogPatch]:
    """Return all listed patches. A site's patch replaces an included one of the same name."""
    return list({item.name: item for path in files(folder) for item in read_catalog(path)}.values())


def read_catalog(path: Path) -> list[CatalogPatch]:
    file = read_toml(PatchesFile, path, FORMAT)
    patches: list[CatalogPatch] = []
    for index, table in enumerate(file.patch):
        patches.append(patch := _read_entry(path, index, table))
        if any(other.name == patch.name for other in patches[:-1]):
            message = f"{patch.name} is listed twice.\nGive one entry the whole range."
            raise key_error(path, ["patch", index, "file"], message)
    return patches


def _read_entry(path: Path, index: int, table: PatchTable) -> CatalogPatch:
    def error_at(name: str, message: str) -> BadInput:
        return key_error(path, ["patch", index, name], message)

    try:
        patch = read_for_recipe(path.parent / table.file)
    except BadInput as error:
        raise error_at("file", str(error)) from None
    reproducer = path.parent / table.reproducer if table.reproducer else None
    if reproducer and not os.path.isfile(reproducer):
        raise error_at("reproducer", f"{reproducer} is not a file.\nName a Python script.")
    level = levels.in_pytorch(patch) if table.level is None else table.level
    listed = CatalogPatch(patch, level, table, reproducer)
    if not listed.paths:
        raise error_at("level", f"at level {level}, the patch names no file.\nCorrect the level.")
    if table.hotfix and not all(is_python(p) or p.endswith(_COMPILED) for p in listed.paths):
        raise error_at("hotfix", "a hotfix holds only Python and .cpp files.\nRemove this key.")
    if table.hotfix and not reproducer:
        raise error_at("reproducer", "a hotfix needs one, to know where it helps.\nName a script.")
    return listed


def unlisted(folder: Path, patches: Iterable[CatalogPatch]) -> list[Path]:
    """Return the patch files for PyTorch that no patches.toml lists."""
    known = {name for patch in patches for name in (patch.name, *patch.table.same_as)}
    found = sorted((folder / "patches").rglob("PyTorch-*.patch"))
    return [path for path in found if path.name not in known]
