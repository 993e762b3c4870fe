"""Resolves, builds and tests the committed easyconfigs, as an admin with stock eb would."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from fp8build.host.tools import HostTools
from fp8build.recipes.generate import committed_recipes
from fp8build.recipes.stacks.base import Stack
from fp8build.sources import wheels
from fp8build.util.errors import Failed
from fp8build.util.files import remove_tree
from stock_eb.site import ROOT, Site
from stock_eb.stand_in import StandIn


def resolve(site: Site, stacks: Sequence[Stack], clone: Path = ROOT) -> None:
    """Resolve and check the stacks' easyconfigs, which must all be for the site's EasyBuild."""
    recipes = {recipe.module: recipe for stack in stacks for recipe in committed_recipes(stack)}
    paths = [f"easyconfigs/{module.recipe_path}" for module in recipes]
    found = site.resolve("--robot", "easyconfigs", *paths, cwd=clone)
    for module in (module for recipe in recipes.values() for module in recipe.dependencies):
        if str(module) not in found:
            raise Failed(f"eb resolves the easyconfigs without {module}.")
    site.shell(f"eb --check-contrib --robot easyconfigs {shlex.join(paths)}", clone)


def stand_in_site(tools: HostTools, stack: Stack) -> tuple[Site, list[str]]:
    """Return a new site with what the stack needs of upstream, and where it differs from that."""
    lock, root = stack.toolchain_lock, tools.prefix.root / "sites" / stack.entry.id
    if not (lock and lock.cmake and stack.toolchain and stack.toolkit):
        raise Failed(f"{stack.module} is not on a toolchain with CMake and CUDA.")
    remove_tree(root)
    site = Site.create(tools, root, stack.easybuild_version)
    stand_in = StandIn(site, tools.prefix.root / "downloads")
    stand_in.add_toolchain(stack.toolchain)
    stand_in.add_cmake(lock.cmake)
    stand_in.add_cuda(stack.toolkit)
    python = stand_in.add_python(lock.python)
    if stack.entry.module.of_site:
        assert lock.numpy
        stand_in.add_pytorch(stack.entry.module, python, lock.numpy, [lock.python, stack.toolkit])
    # eb would download these itself, but not through pip's settings.
    for recipe in committed_recipes(stack):
        folder = tools.prefix.sources / recipe.module.folder
        wheels.fetch(recipe.wheels, stack.python_minor, folder, offline=False)
    (root / "sources").symlink_to(tools.prefix.sources)
    return site, stand_in.differences


def build(site: Site, stack: Stack, *options: str) -> list[str]:
    """Build the package's easyconfig, and return the architectures of its kernels."""
    recipe = stack.module.recipe_path.name
    site.shell(f"make dist\neb --robot easyconfigs {shlex.join([recipe, *options])}")
    listed = site.shell(
        f"module load {stack.module}\npython -m fp8ext >&2\n"
        "cuobjdump --list-elf --list-ptx $EBROOTFP8KERNELS/lib/libfp8kernels.so",
        cwd=site.root,
    )
    return sorted(set(re.findall(r"\.(sm_\w+)\.(?:cubin|ptx)", listed)))


def test(site: Site, modules: str) -> str:
    """Run fp8ext's suite with these modules loaded, and return its counts."""
    report = site.root / "junit.xml"
    pytest = "python -m pytest -q -p no:cacheprovider --pyargs fp8ext.testing"
    pytest += f" --junit-xml={report} -o junit_family=xunit1"  # which has record_property
    site.shell(f"module load {modules}\n{pytest}", cwd=site.root)
    cases = list(ElementTree.parse(report).iter("testcase"))
    ran = [case.attrib["classname"] for case in cases if case.find("skipped") is None]
    for part in ("test_values", "test_linear", "test_training"):
        if not any(part in name.split(".") for name in ran):
            raise Failed(f"No test of {part}.py ran with {modules}.")
    return f"{len(ran)} passed, {len(cases) - len(ran)} skipped"
