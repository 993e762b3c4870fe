"""All recipes of a stack."""

from __future__ import annotations

from fp8build.host.easybuild import is_before_5
from fp8build.host.module import Module
from fp8build.host.requirements import Tool, ToolRequirement
from fp8build.patches.releases import Releases
from fp8build.recipes import package, wrappers
from fp8build.recipes.render import Recipe, render
from fp8build.recipes.stacks.base import Stack
from fp8build.sources.locks import (
    tools_lock,
)


def portable_recipes(stack: Stack) -> list[Recipe]:
    """Return those that hold no path, and so are the same on every host."""
    test_tools = render(
        "wheels",
        stack.test_tools,
        dependencies=[stack.python],
        wheels=tools_lock().wheels,
        homepage="(none)",
        description="setuptools and pytest, to build and test PyTorch extensions with",
        moduleclass="devel",
        before_5=is_before_5(stack.easybuild_version),
        pip_check=stack.toolchain_lock is None,
    )
    libraries = [package.library(stack, module) for module in stack.libraries]
    return [*libraries, test_tools, *stack.portable_pytorch_recipes(), package.package(stack)]


def all_recipes(
    stack: Stack, tools: dict[ToolRequirement, Tool], releases: Releases
) -> list[Recipe]:
    """Return them in build order, with the wrappers of the host's `tools` first."""
    recipes = [wrappers.wrap_tool(wanted, tool) for wanted, tool in tools.items()]
    recipes += [*stack.host_pytorch_recipes(releases), *portable_recipes(stack)]
    # A hotfix is built with the test tools, so it goes just before the package.
    return sorted(
        recipes, key=lambda r: (r.module == stack.module, r.module == stack.hotfix_module)
    )


def site_modules(stack: Stack) -> list[Module]:
    """Return those whose recipes are upstream's or the site's. PyTorch comes last."""
    needed = (module for recipe in portable_recipes(stack) for module in recipe.dependencies)
    modules = dict.fromkeys(module for module in needed if module.of_site)
    return sorted(modules, key=lambda module: module.name == "PyTorch")
