"""The recipes of the package and of its libraries."""

from __future__ import annotations

import shlex
from dataclasses import replace

from fp8build.host.easybuild import is_before_5
from fp8build.host.module import Module
from fp8build.recipes.render import Recipe, render
from fp8build.recipes.stacks.base import Stack
from fp8build.sources.metadata import import_name


def library(stack: Stack, module: Module, *, export: bool = False) -> Recipe:
    source, compiler = stack.matrix.source, stack.library_compiler
    recipe = render(
        "library",
        module,
        build_dependencies=[compiler.module if compiler else None, stack.cmake],
        dependencies=[stack.toolkit],
        tar=source.libraries[module.name],
        homepage=source.homepage,
        description=f"The part of {stack.module.name} that does not depend on PyTorch",
        capabilities=stack.entry.capabilities,
        before_5=is_before_5(stack.easybuild_version),
        export=export,
    )
    return replace(recipe, of_package=True)


def package(stack: Stack, *, export: bool = False) -> Recipe:
    """With wheels or an archive from an index, it is a bundle, so that all share one folder."""
    entry, source, lock = stack.entry, stack.matrix.source, stack.package_lock
    archive = lock.archive if lock else None
    pytorch = [entry.module, stack.hotfix_module]
    builders = [stack.compiler.module] if stack.compiler else []
    builders += [] if stack.has_setuptools else [stack.test_tools]
    has_nvidia = any(
        wheel.name.startswith("nvidia")
        for recipe in stack.portable_pytorch_recipes()
        for wheel in recipe.wheels
    )
    recipe = render(
        "bundle" if lock else "package",
        stack.module,
        build_dependencies=[] if stack.is_prebuilt else builders,
        # EasyBuild's sanity check of the device code needs the toolkit at run time too.
        dependencies=[stack.python, stack.toolkit, *pytorch, *stack.libraries],
        tar=None if archive else source.tar,
        patches=source.tar.patches,
        dependency_patches=source.dependency_patches,
        wheels=(*lock.wheels, *filter(None, [lock.wheel])) if lock else (),
        lock=lock,
        project=source.project or stack.module.name,
        archive=archive or source.tar,
        homepage=(lock and lock.homepage) or source.homepage,
        description=" ".join(((lock and lock.description) or source.description).split()),
        capabilities=() if stack.is_prebuilt else entry.capabilities,
        # A library of the package takes its CUDA from the toolkit alone.
        wheel_headers=bool(has_nvidia and stack.toolkit and not stack.libraries),
        exports=[f"export {name}={shlex.quote(value)} && " for name, value in stack.env.items()],
        imports=archive.imports if archive else import_name(stack.module.name, source.files),
        pip_check=stack.pip_check,
        sanity=stack.matrix.package.sanity,
        before_5=is_before_5(stack.easybuild_version),
        export=export,
    )
    return replace(
        recipe,
        patches=(*recipe.patches, *source.dependency_patches),
        of_package=True,
        sdist=lock.sdist if lock else None,
        inline=bool(lock),
    )
