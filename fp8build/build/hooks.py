"""Writes the EasyBuild hooks that carry patches and exclusions into any source build of PyTorch."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from fp8build.matrix.schema import ExclusionTable
from fp8build.patches.catalog import CatalogPatch
from fp8build.util.errors import BadInput
from fp8build.util.files import is_writable, write_atomically

FILENAME = "fp8build_hooks.py"
_Release = tuple[int, ...]


def write(
    folder: Path,
    fixes: Sequence[CatalogPatch],
    site_hooks: Path | None,
    exclusions: Sequence[ExclusionTable] = (),
) -> Path:
    """The folder then holds all that the hooks need. Returns the file for `eb --hooks`."""
    script = folder.absolute() / FILENAME
    if not is_writable(folder):
        raise BadInput(f"{folder}: cannot write there.\nChoose a folder with --output.")
    if site_hooks and not site_hooks.is_file():
        raise BadInput(f"{site_hooks} is not a file.\nName the site's hooks with --site-hooks.")
    settings = script.with_suffix(".json")
    if site_hooks and site_hooks.name == FILENAME:  # the site has taken these for its own
        earlier = json.loads(site_hooks.with_suffix(".json").read_text())["site_hooks"]
        site_hooks = earlier and Path(earlier)
    patches = [
        {
            "name": fix.name,
            "level": fix.level,
            "sha256": fix.patch.sha256,
            "same_as": fix.table.same_as,
            "python": fix.is_python,
            "releases": intervals(fix.range),
        }
        for fix in fixes
    ]
    for fix in fixes:
        write_atomically(folder / fix.name, fix.patch.stored)
    document: dict[str, object] = {
        "site_hooks": site_hooks and str(site_hooks.absolute()),
        "patches": patches,
    }
    document["exclusions"] = [
        {
            "test": one.tests,
            "capabilities": list(map(str, one.capability)),
            "releases": intervals(one.pytorch or SpecifierSet()),
            "reason": one.reason,
            "expires": str(one.expires),
        }
        for one in exclusions
    ]
    write_atomically(settings, json.dumps(document, indent=1) + "\n")
    write_atomically(script, Path(__file__).with_name("hooks_script.py").read_bytes())
    return script


def intervals(range: SpecifierSet) -> list[tuple[_Release, _Release]]:
    """The range as half-open intervals, since eb's Python may lack the packaging library."""
    edges: set[_Release] = {(0, 0, 0), (10**6, 0, 0)}
    for clause in range:
        major, minor, patch = (*Version(clause.version.removesuffix(".*")).release, 0, 0)[:3]
        edges |= {(major, minor, patch), (major, minor, patch + 1)}
        edges |= {(major, minor + 1, 0), (major + 1, 0, 0)}
    ordered = sorted(edges)
    return [pair for pair in zip(ordered, ordered[1:]) if ".".join(map(str, pair[0])) in range]
