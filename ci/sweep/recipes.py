"""The site matrix's recipes, resolved against upstream's and checked as upstream would."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from fp8build.build import committed
from fp8build.host import easybuild
from fp8build.host.tools import HostTools
from fp8build.recipes.generate import portable_recipes
from fp8build.recipes.stacks.base import Stack
from fp8build.util.errors import Failed
from fp8build.util.files import read_text
from sweep.ledger import Finding, Step


def steps(stacks: Sequence[Stack], tools: HostTools) -> Iterator[Step]:
    for stack in stacks:
        if stack.entry.module.of_site:
            folder = committed.folder(stack.matrix)
            paths = [folder / recipe.module.recipe_path for recipe in portable_recipes(stack)]
            inputs = repr([list(map(read_text, paths)), easybuild.version()])
            check = functools.partial(_check, stack, tools, paths)
            yield Step("recipes", stack.entry.module.stem, inputs, check)


def _check(stack: Stack, tools: HostTools, paths: Sequence[Path]) -> Finding:
    with tools.prefix.locked():
        lmod = tools.provide(tools.module_tool).program
        robot, venv = stack.site_recipes(tools).download()
    eb = easybuild.EbQuery(tools.prefix, [committed.folder(stack.matrix), *robot], lmod, venv)
    names, pytorch = eb.resolve(paths), stack.entry.module
    if f"{pytorch.stem}.eb" not in names:
        raise Failed(f"{paths[-1].name} resolves without {pytorch}.")
    eb.check_contrib(paths)
    version = stack.easybuild_version or easybuild.version()
    return Finding(detail=f"{len(names)} recipes, EasyBuild {version}")
