"""The whole suite on each release, through fp8build itself."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

from fp8build.host.prefix import Prefix
from fp8build.host.requirements import Cuda
from fp8build.host.tools import HostTools
from fp8build.recipes.generate import portable_recipes
from fp8build.recipes.stacks.base import Stack
from fp8build.results import load_results
from fp8build.store.builds import BuildStore
from fp8build.util.files import remove_tree
from sweep import debian_cuda
from sweep.ledger import Finding, Step


def steps(stacks: Sequence[Stack], tools: HostTools, *, keep: bool) -> Iterator[Step]:
    for index, stack in enumerate(stacks):
        recipes = (
            [(r.text, r.checksums) for r in portable_recipes(stack)] if stack.is_locked else []
        )
        run = functools.partial(_run, stack, tools, None if keep else stacks[index + 1 :])
        yield Step("releases", stack.entry.id, repr([recipes, stack.package.table]), run)


def _run(stack: Stack, tools: HostTools, later: Sequence[Stack] | None) -> Finding:
    """Afterwards, remove what the `later` stacks do not need. With None, keep it all."""
    entry, prefix, env = stack.entry, tools.prefix, dict(os.environ)
    if entry.cuda == debian_cuda.VERSION and not tools.find(Cuda(entry.cuda)):
        env["CUDA_HOME"] = str(debian_cuda.unpack(prefix.state / "host" / "debian-cuda"))
    remove_tree(run_dir := prefix.root / "runs" / entry.id)
    options = [f"--matrix={stack.matrix.path}", f"--prefix={prefix.root}"]
    options += [f"--pytorch={entry.id}", f"--run-dir={run_dir}"]
    command = [sys.executable, "-m", "fp8build", "run", *options]
    code = subprocess.run(command, env=env, stdout=sys.stderr).returncode
    if code == 130:
        raise KeyboardInterrupt
    (cell,) = load_results(run_dir).cells
    if cell.verdict != "passed":  # its modules stay, to look at
        return Finding(cell=cell, error=f"{cell.verdict}: see {run_dir}")
    if later is not None:
        _clean_up(stack, prefix, later)
    return Finding(cell=cell)


def _downloads(stack: Stack) -> set[str]:
    recipes = portable_recipes(stack) if stack.is_locked else []
    return {file.filename for recipe in recipes for file in recipe.downloads}


def _clean_up(stack: Stack, prefix: Prefix, later: Sequence[Stack]) -> None:
    entry, store = stack.entry, BuildStore(prefix)
    with prefix.locked():
        for module in (stack.module, entry.module):
            file = prefix.module_file(module)
            for path in [*prefix.modules.glob(f"*/{module.name}/{file.name}"), file]:
                path.unlink(missing_ok=True)
            for build in list(store.builds(module)):
                store.discard(build)
        for name in _downloads(stack).difference(*map(_downloads, later)):
            (prefix.sources / entry.module.folder / name).unlink(missing_ok=True)
