"""Builds PyTorch 1.13.1 from source with upstream's easyblock, without and with our hooks."""

from __future__ import annotations

import datetime
import re
import shlex
import time
from pathlib import Path

from fp8build.build import committed
from fp8build.host.module import Module, Toolchain
from fp8build.host.tools import HostTools
from fp8build.matrix.load import load_matrix
from fp8build.patches import debian
from fp8build.sources import wheels
from fp8build.sources.locks import tools_lock
from fp8build.util import progress
from fp8build.util.errors import Failed
from fp8build.util.files import read_text, remove_tree, write_atomically
from stock_eb import checks
from stock_eb.site import ROOT, Site
from stock_eb.stand_in import StandIn

RECIPE = Path(__file__).with_name("PyTorch-1.13.1-foss-2022b-no-FBGEMM.eb")
_FOSS, _CORE = Toolchain("foss", "2022b"), Toolchain("GCCcore", "12.2.0")
_PYTORCH = Module("PyTorch", "1.13.1", "-no-FBGEMM", _FOSS)
_EXCLUDED = "distributed/test_distributed_spawn"
# With RPATH, eb calls the compiler through a new path each time, and ccache finds nothing.
_EB = f"eb {RECIPE} --disable-rpath --rebuild --ignore-locks"
_HOOKS = "--hooks patches/fp8build_hooks.py"
_PROBE = """
import os
from easybuild.easyblocks.generic.pythonpackage import PythonPackage
def pre_fetch_hook(block):
    def show(*args, **kwargs):
        print(block.cfg["runtest"], flush=True)
        os._exit(0)
    PythonPackage.test_step = show
    block.test_step()
"""
_PAGE = ROOT / "docs" / "support.md"
_START, _END = "<!-- make pytorch-source writes from here -->\n", "<!-- to here -->\n"


def run(tools: HostTools) -> None:
    """Raise Failed unless all is as it should be, and else write the results into the docs."""
    site, start = prepare(tools), time.monotonic()
    for capability in ("8.0", "9.0", ""):
        command = _test_command(site, capability)
        wanted = f"-x {_EXCLUDED}" if capability == "8.0" else f"test_type_info {_EXCLUDED}"
        if not command.endswith(wanted):
            raise Failed(f"On capability {capability or 'none'}, eb would run: {command}")
    with progress.step(f"Building {_PYTORCH} without the hooks, at {site.root}"):
        site.shell(f"{_EB} --skip-test-step")
    if (without := _reproduce(site)) == "passes":
        raise Failed("The fp16 reproducer passes without the patch, so it proves nothing.")
    with progress.step(f"Building {_PYTORCH} with the hooks"):
        site.shell(f"{_with_gpu(site, '8.0')}\n{_EB} {_HOOKS}")
    if (outcome := _reproduce(site)) != "passes":
        raise Failed(f"With the hooks, the fp16 reproducer {outcome}.")
    (log,) = site.root.glob(f"software/{_PYTORCH}/easybuild/easybuild-*.log")
    if f"-x {_EXCLUDED}" not in read_text(log) or "Running test_type_info" not in read_text(log):
        raise Failed(f"{log} shows no run of PyTorch's tests that leaves out {_EXCLUDED}.")
    rows = {
        "Without the hooks, the fp16 reproducer": without,
        "With them, it": outcome,
        "PyTorch's `test_type_info`, run by the easyblock": "passes",
        f"`{_EXCLUDED}` on a mock A100": "left out",
        "The same on a mock H100, and without a GPU": "stays in the test command",
        "fp8ext's suite on this PyTorch": _test_fp8ext(site, tools),
    }
    minutes = round((time.monotonic() - start) / 60)
    progress.say(f"All passed in {minutes} minutes.")
    lines = [f"Run on {datetime.date.today()}.\n", "| Check | Result |"]
    lines += ["|---|---|", *(f"| {check} | {result} |" for check, result in rows.items()), ""]
    before, _, rest = read_text(_PAGE).partition(_START)
    write_atomically(_PAGE, before + _START + "\n".join(lines) + _END + rest.partition(_END)[2])


def _with_gpu(site: Site, capability: str) -> str:
    """Return a shell line that puts a mock nvidia-smi on PATH."""
    write_atomically(mock := site.root / "mock/nvidia-smi", f"#!/bin/sh\necho {capability}\n")
    mock.chmod(0o755)
    return f"PATH={mock.parent}:$PATH"


def _test_command(site: Site, capability: str) -> str:
    """Return what the easyblock would run on such a GPU. Its dry run stops before the tests."""
    write_atomically(probe := site.root / "mock/probe.py", _PROBE)
    said = site.shell(f"{_with_gpu(site, capability)}\nEASYBUILD_HOOKS={probe} {_EB} {_HOOKS}")
    return said.splitlines()[-1].strip()


def _reproduce(site: Site) -> str:
    script = f"module load {_PYTORCH}\npython -c 'import torch'\n"
    script += "python patches/PyTorch/reproduce_fp16_prepack.py || echo code $?"
    said = site.shell(script)
    if "packed wrongly" in said:
        return f"fails: {re.findall('.*packed wrongly', said)[0]}"
    if "code" in said and "code 139" not in said:
        raise Failed(f"The fp16 reproducer did not run:\n{said}")
    return "crashes" if "code 139" in said else "passes"


def _test_fp8ext(site: Site, tools: HostTools) -> str:
    """Generate fp8ext's easyconfigs for this PyTorch, and build them with stock eb."""
    remove_tree(folder := site.root / "fp8ext")
    package = read_text(ROOT / "fp8build/cli/builtin.toml")
    entry = f'[[pytorch]]\nfrom = "easyconfig"\neasyconfig = "{RECIPE}"\n'
    write_atomically(folder / "matrix.toml", f"format = 1\n{package}{entry}")
    committed.update(load_matrix(folder / "matrix.toml"), tools)
    sources = site.root / "sources"
    wheels.fetch(tools_lock().wheels, "3.10", sources, offline=False)
    site.shell(f"make dist\ncp easyconfigs/f/*/*.tar {sources}")
    with progress.step("Building and testing fp8ext on it"):
        site.shell(f"eb --rebuild --robot easyconfigs:{RECIPE.parent} easyconfigs/f/*/*.eb", folder)
        found = site.root.glob("modules/all/fp8[be]*/*.lua")
        return checks.test(site, " ".join(sorted(f"{p.parent.name}/{p.stem}" for p in found)))


def prepare(tools: HostTools) -> Site:
    """Return a stand-in for foss/2022b. Debian 12 has its GCC and its OpenBLAS."""
    top = tools.prefix.root
    site = Site.create(tools, top / "source-build")
    stand_in = StandIn(site, top / "downloads")
    ccache = ["env", f"CCACHE_DIR={top}/ccache", "CCACHE_DEPEND=1", "CCACHE_INODECACHE=1"]
    ccache += ["CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime"]
    compilers = {name: f"/usr/bin/{name}-12" for name in ("gcc", "g++")}
    for name in ("clang-14", "clang++-14"):
        compilers[name] = shlex.join([*ccache, "ccache", f"/usr/bin/{name}"])
    stand_in.add_toolchain(_FOSS, compilers)
    stand_in.add_cmake(Module("CMake", "3.24.3", "", _CORE))
    python = stand_in.add_python(module := Module("Python", "3.10.8", "", _CORE))
    bundle = Module("SciPy-bundle", "2023.02", "", Toolchain("gfbf", "2022b"))
    stand_in.add_packages(
        bundle, python, ["numpy==1.24.2", "pyyaml", "typing_extensions"], [module]
    )
    tests = Module("expecttest", "0.1.3", "", _CORE)
    stand_in.add_packages(tests, python, ["expecttest==0.1.3", "pytest<8"], [module])
    if not any((sources := site.root / "sources").glob("pytorch_*")):
        debian.fetch("1.13.1", sources)
    return site
