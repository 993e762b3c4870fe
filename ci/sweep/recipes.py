"""The site matrix's recipes, resolved against upstream's and checked as upstream would."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from fp8build.build import committed
from fp8build.host import easybuild
from fp8build.host.requirements import module_tool
from fp8build.matrix.cells import PyTorchEntry
from fp8build.util.errors import Failed
from fp8build.util.files import read_text
from fp8build.workspace import Workspace
from sweep.ledger import Finding, Step


def steps(site: Workspace) -> Iterator[Step]:
    for entry in site.matrix.entries:
        if entry.easyconfig:
            recipes = site.stack(entry).portable_recipes()
            texts = [read_text(committed.folder(site) / one.module.recipe_path) for one in recipes]
            inputs = repr([texts, easybuild.version()])
            yield Step("recipes", entry.module.stem, inputs, functools.partial(_check, site, entry))


def _check(site: Workspace, entry: PyTorchEntry) -> Finding:
    folder, recipes = committed.folder(site), site.stack(entry).portable_recipes()
    paths = [folder / recipe.module.recipe_path for recipe in recipes]
    with site.prefix.locked():
        lmod = site.provide(module_tool(site.prefix.naming)).program
        robot, release = site.base(entry).prepare()
    eb = easybuild.EbQuery(site.prefix, [folder, *robot], lmod, release)
    names = eb.resolve(paths)
    if f"{entry.module.stem}.eb" not in names:
        raise Failed(f"{paths[-1].name} resolves without {entry.module}.")
    eb.check_contrib(paths)
    version = entry.easybuild or easybuild.version()
    return Finding(detail=f"{len(names)} recipes, EasyBuild {version}")
