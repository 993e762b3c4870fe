"""Generates the recipes of a stack: the package's, its libraries', and their dependencies'."""

from __future__ import annotations

import shlex
from dataclasses import replace
from typing import Any

from fp8build.host.easybuild import is_before_5
from fp8build.host.module import Module
from fp8build.host.requirements import Tool, ToolRequirement
from fp8build.matrix.environment import Environment
from fp8build.patches.releases import Releases
from fp8build.recipes import usage, wrappers
from fp8build.recipes.render import PACKED_BY_FETCH, Recipe, render
from fp8build.recipes.stacks.base import Stack
from fp8build.sources.locks import tools_lock
from fp8build.sources.metadata import import_name


def portable_recipes(stack: Stack) -> list[Recipe]:
    """Return the recipes that contain no path, and so are the same on every host."""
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
    stacks = [*stack.requires, stack]
    libraries = [library_recipe(own, module) for own in stacks for module in own.libraries]
    of_tests = [_test_dependencies_recipe(stack)] if stack.test_wheels else []
    pytorch = stack.portable_pytorch_recipes()
    return [*libraries, test_tools, *pytorch, *of_tests, *map(package_recipe, stacks)]


def _test_dependencies_recipe(stack: Stack) -> Recipe:
    return render(
        "test_wheels",
        stack.test_dependencies,
        # PyTorch is loaded first, so that a pytest in its environment shadows none of these.
        dependencies=[stack.python, stack.entry.module],
        wheels=stack.test_wheels,
        homepage="(none)",
        description=f"What the tests of {stack.module.name} need, and its users do not",
        before_5=is_before_5(stack.easybuild_version),
    )


def committed_recipes(stack: Stack) -> list[Recipe]:
    """Return the portable recipes, with wrappers that find the host's tools when eb builds them."""
    recipes = portable_recipes(stack)
    needed = {module for recipe in recipes for module in recipe.dependencies}
    return [*(wrappers.find_tool(t) for t in stack.host_tools if t.module in needed), *recipes]


def all_recipes(
    stack: Stack, tools: dict[ToolRequirement, Tool], releases: Releases
) -> list[Recipe]:
    """Return all recipes in build order, with the wrappers of the host's `tools` first."""
    recipes = [wrappers.wrap_tool(wanted, tool) for wanted, tool in tools.items()]
    recipes += [*stack.host_pytorch_recipes(releases), *portable_recipes(stack)]
    # A hotfix is built with the test tools, so it goes just before the packages.
    last, hotfix = {own.module for own in (*stack.requires, stack)}, stack.hotfix_module
    return sorted(recipes, key=lambda recipe: (recipe.module in last, recipe.module == hotfix))


def site_modules(stack: Stack) -> list[Module]:
    """Return the dependencies with upstream's or the site's easyconfigs. PyTorch comes last."""
    needed = (module for recipe in portable_recipes(stack) for module in recipe.dependencies)
    modules = dict.fromkeys(module for module in needed if module.of_site)
    return sorted(modules, key=lambda module: module.name == "PyTorch")


def library_recipe(stack: Stack, module: Module, *, export: bool = False) -> Recipe:
    source, compiler = stack.package.source, stack.library_compiler
    recipe = render(
        "library",
        module,
        build_dependencies=[compiler.module if compiler else None, stack.cmake],
        dependencies=[stack.toolkit],
        tar=source.libraries[module.name],
        description=f"The part of {stack.module.name} that does not depend on PyTorch",
        usage=[f"The module {stack.module.name} loads this one.", *usage.of_gpus(stack)],
        capabilities=stack.capabilities,
        nvcc_refuses_gcc=stack.nvcc_refuses_gcc,
        before_5=is_before_5(stack.easybuild_version),
        export=export,
        **_addresses(stack),
    )
    return replace(recipe, of_package=True)


def package_recipe(stack: Stack, *, export: bool = False) -> Recipe:
    """Return the package's recipe: a bundle, if it comes with wheels or is fetched."""
    entry, source, lock = stack.entry, stack.package.source, stack.package_lock
    archive, pinned = lock.archive if lock else None, stack.source.lock
    pytorch = [entry.module, stack.hotfix_module]
    required = [own.module for own in stack.requires]
    builders = [stack.compiler.module] if stack.compiler else []
    builders += [] if stack.has_setuptools else [stack.test_tools]
    wheels = (wheel for recipe in stack.portable_pytorch_recipes() for wheel in recipe.wheels)
    has_nvidia = any(wheel.name.startswith("nvidia") for wheel in wheels)
    named = archive.imports if archive else import_name(stack.module.name, source.files)
    imports = stack.package.table.imports
    recipe = render(
        "bundle" if lock else "package",
        stack.module,
        build_dependencies=[] if stack.is_prebuilt else builders,
        # EasyBuild's sanity check of the device code needs the toolkit at run time too.
        dependencies=[stack.python, stack.toolkit, *pytorch, *stack.libraries, *required],
        tar=None if archive else source.tar,
        patches=source.tar.patches,
        dependency_patches=source.dependency_patches,
        wheels=(*lock.wheels, *filter(None, [lock.wheel])) if lock else (),
        lock=lock,
        remote=stack.source.remote,
        origin=source.origin and pinned and source.origin.for_eb(pinned),
        archive=archive or source.tar,
        usage=usage.of_package(stack, imports[0] if imports else named),
        description=" ".join(((lock and lock.description) or source.description).split()),
        capabilities=() if stack.is_prebuilt else stack.capabilities,
        # A library of the package takes its CUDA from the toolkit alone.
        wheel_headers=bool(has_nvidia and stack.toolkit and not stack.libraries),
        exports=[*_instead_of_git(stack), *_for_nvcc(stack), *_exports(stack.environment)],
        imports=named if not imports or named in imports else None,
        check=_check_arguments(stack, named),
        pip_check=stack.pip_check,
        sanity=stack.environment.sanity,
        before_5=is_before_5(stack.easybuild_version),
        export=export,
        **_addresses(stack),
    )
    patches, sdist = (*recipe.patches, *source.dependency_patches), lock.sdist if lock else None
    return replace(recipe, patches=patches, of_package=True, sdist=sdist, inline=bool(lock))


def _addresses(stack: Stack) -> dict[str, Any]:
    """Return where the package is at home, and where eb or a person finds its archives."""
    package, source, lock = stack.package.table, stack.package.source, stack.package_lock
    return {
        "homepage": package.homepage or (lock and lock.homepage) or source.homepage,
        "source_urls": [url.replace("%(version)s", source.version) for url in package.source_urls],
        "download_instructions": package.download_instructions or PACKED_BY_FETCH,
    }


def _check_arguments(stack: Stack, named: str | None) -> str | None:
    """Return the arguments for check_package.py, unless eb's import of `named` proves as much."""
    source, imports, metadata = (
        stack.package.source,
        stack.package.table.imports,
        stack.package.metadata,
    )
    is_certain = metadata.certain_version == source.version and named and metadata.is_only(named)
    if is_certain and imports in (None, [named]):
        return None
    project = stack.source.remote.project if stack.source.remote else stack.module.name
    return shlex.join([project, *(imports or ())])


def _instead_of_git(stack: Stack) -> list[str]:
    """Return the shell commands that tell a build what it would ask git, which a tar lacks."""
    version = shlex.quote(stack.module.version)
    metadata = stack.source.lock or stack.package.metadata
    commands = [f"export {name}={version} && " for name in metadata.version_variables]
    if metadata.takes_data_from_git:
        commands.append("echo >> MANIFEST.in && sed -i '1i graft .' MANIFEST.in && ")
    return commands


def _for_nvcc(stack: Stack) -> list[str]:
    return ["export NVCC_APPEND_FLAGS=-allow-unsupported-compiler && "] * stack.nvcc_refuses_gcc


def _exports(environment: Environment) -> list[str]:
    """Return the shell commands that set the variables, or that require them if they are secret."""
    values = {name: shlex.quote(value) for name, value in environment.public.items()}
    for name in environment.secret_names:
        checksum = f" ({environment.checksums[name]})" if name in environment.checksums else ""
        values[name] = f'"${{{name}?Export this secret{checksum}.}}"'
    return [f"export {name}={value} && " for name, value in values.items()]
