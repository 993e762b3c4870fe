"""Sets up EasyBuild's hooks: for any source build of PyTorch, and for stock eb."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from fp8build.host import data, easybuild
from fp8build.host.cuda import Capability
from fp8build.matrix.exclusions import built_in
from fp8build.matrix.schema import ExclusionTable
from fp8build.patches.catalog import CatalogPatch, load_catalog
from fp8build.recipes.render import MARK
from fp8build.util.errors import BadInput
from fp8build.util.files import is_writable, write_atomically
from fp8build.util.records import read_json

FILENAME = "fp8build_hooks.py"
_Release = tuple[int, ...]


def write(
    folder: Path, catalog: list[CatalogPatch], site_hooks: Path | None, rules: list[ExclusionTable]
) -> Path:
    """Write hooks for these patches and exclusion `rules`, and return the file for `eb --hooks`."""
    script = folder.absolute() / FILENAME
    if not is_writable(folder):
        raise BadInput(f"{folder}: cannot write there.\nChoose a folder with --output.")
    if site_hooks and not site_hooks.is_file():
        raise BadInput(f"{site_hooks} is not a file.\nName the site's hooks with --site-hooks.")
    settings = script.with_suffix(".json")
    if site_hooks and site_hooks.name == FILENAME:  # the site uses earlier generated hooks
        try:
            earlier = read_json(stored := site_hooks.with_suffix(".json")).get("site_hooks")
        except (ValueError, AttributeError):
            raise BadInput(f"{stored} is not as fp8build wrote it.\nDelete both files.") from None
        site_hooks = earlier and Path(earlier)
    for patch in catalog:
        write_atomically(folder / patch.name, patch.patch.stored)
    site_file = site_hooks and str(site_hooks.absolute())
    document = {"site_hooks": site_file, **_settings(catalog, rules, lambda patch: patch.name)}
    write_atomically(settings, json.dumps(document, indent=1) + "\n")
    write_atomically(script, (data.PATCHES / FILENAME).read_bytes())
    return script


def shipped_settings() -> str:
    """Return the JSON file for the hooks in fp8build's own folder of patches."""
    document = _settings(load_catalog(data.PATCHES), built_in(), lambda patch: patch.table.file)
    return json.dumps(document, indent=1) + "\n"


def _settings(
    catalog: list[CatalogPatch], rules: list[ExclusionTable], file: Callable[[CatalogPatch], str]
) -> dict[str, object]:
    patches = [
        {
            "name": patch.name,
            "file": file(patch),
            "level": patch.level,
            "sha256": patch.patch.sha256,
            "same_as": patch.table.same_as,
            "python": patch.is_python,
            "releases": intervals(patch.range),
        }
        for patch in catalog
    ]
    excluded = [
        {
            "test": rule.tests,
            "capabilities": list(map(str, rule.capability)),
            "releases": intervals(rule.pytorch or SpecifierSet()),
            "reason": rule.reason,
            "expires": str(rule.expires),
        }
        for rule in rules
    ]
    return {"patches": patches, "exclusions": excluded}


def for_stock_eb(capabilities: Iterable[Capability]) -> dict[str, str]:
    """Return the variables that make eb use stock_eb_hooks.py, on top of the site's hooks."""
    script = str(Path(__file__).with_name("stock_eb_hooks.py"))
    site_hooks, toolkits = easybuild.site_config().get("hooks"), {}
    for capability in sorted(capabilities):
        releases = itertools.product(range(11, 20), range(10))
        able = [release for release in releases if capability.builds_with("{}.{}".format(*release))]
        toolkits[str(capability)] = able[0], able[-1]
    settings = {
        "script": script,
        "site_hooks": site_hooks and str(Path(site_hooks).absolute()),
        "mark": MARK,
        "options": easybuild.own_build_options(),
        "capabilities": toolkits,
    }
    return {"EASYBUILD_HOOKS": script, easybuild.STOCK_EB: json.dumps(settings)}


def intervals(range: SpecifierSet) -> list[tuple[_Release, _Release]]:
    """Return the range as half-open intervals, since eb's Python may lack `packaging`."""
    edges: set[_Release] = {(0, 0, 0), (10**6, 0, 0)}
    for clause in range:
        major, minor, patch = (*Version(clause.version.removesuffix(".*")).release, 0, 0)[:3]
        edges |= {(major, minor, patch), (major, minor, patch + 1)}
        edges |= {(major, minor + 1, 0), (major + 1, 0, 0)}
    ordered = sorted(edges)
    found: list[tuple[_Release, _Release]] = []
    for first, end in zip(ordered, ordered[1:]):
        if ".".join(map(str, first)) in range:
            found.append((found.pop()[0] if found and found[-1][1] == first else first, end))
    return found
