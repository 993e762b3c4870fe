"""The recipes of the package and of its libraries."""

from __future__ import annotations

import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

from fp8build.host.easybuild import is_before_5
from fp8build.host.module import Module
from fp8build.recipes.render import Recipe, render
from fp8build.sources.package import import_name

if TYPE_CHECKING:
    from fp8build.recipes.stack import Stack


def library(stack: Stack, module: Module, *, export: bool = False) -> Recipe:
    source, compiler = stack.matrix.source, stack.library_compiler
    recipe = render(
        "library",
        module,
        build_dependencies=[*([compiler.module] if compiler else []), stack.cmake],
        dependencies=stack.toolkit,
        tar=source.libraries[module.name],
        homepage=source.homepage,
        description=f"The part of {stack.module.name} that does not depend on PyTorch",
        capabilities=stack.entry.capabilities,
        before_5=is_before_5(stack.entry.easybuild),
        export=export,
    )
    return replace(recipe, of_package=True)


def package(stack: Stack, *, export: bool = False) -> Recipe:
    """With wheels or an archive from an index, it is a bundle, so that all share one folder."""
    entry, source, lock = stack.entry, stack.matrix.source, stack.package
    archive = lock.archive if lock else None
    pytorch = [entry.module, *([entry.hotfix_module] if entry.hotfix else [])]
    builders = [stack.compiler.module] if stack.compiler else []
    if not (entry.easyconfig and entry.toolchain):  # such a Python has its own setuptools
        builders.append(stack.tools)
    has_nvidia = stack.lock and any(one.name.startswith("nvidia") for one in stack.lock.wheels)
    recipe = render(
        "bundle" if lock else "package",
        stack.module,
        build_dependencies=[] if stack.is_prebuilt else builders,
        dependencies=[stack.python, *stack.toolkit, *pytorch, *stack.libraries],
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
        pip_check=entry.origin in ("wheel", "easyconfig"),
        sanity=stack.matrix.package.sanity,
        before_5=is_before_5(entry.easybuild),
        export=export,
    )
    return replace(
        recipe,
        patches=(*recipe.patches, *source.dependency_patches),
        of_package=True,
        sdist=lock.sdist if lock else None,
        inline=bool(lock),
    )
