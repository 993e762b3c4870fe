"""The whole suite on each release, through fp8build itself."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Iterator

from fp8build.host.requirements import Cuda
from fp8build.matrix.cells import PyTorchEntry
from fp8build.results import load_results
from fp8build.store.builds import BuildStore
from fp8build.util.files import remove_tree
from fp8build.workspace import Workspace
from sweep import debian_cuda
from sweep.ledger import Finding, Step


def steps(workspace: Workspace, *, keep: bool) -> Iterator[Step]:
    for entry in workspace.matrix.entries:
        stack = workspace.known_stack(entry)
        recipes = [(r.text, r.checksums) for r in stack.portable_recipes()] if stack else []
        run = functools.partial(_run, workspace, entry, keep)
        yield Step("releases", entry.id, repr([recipes, workspace.matrix.package]), run)


def _run(workspace: Workspace, entry: PyTorchEntry, keep: bool) -> Finding:
    prefix, env = workspace.prefix, dict(os.environ)
    if entry.cuda == debian_cuda.VERSION and not workspace.host.find(Cuda(entry.cuda)):
        env["CUDA_HOME"] = str(debian_cuda.unpack(prefix.state / "host" / "debian-cuda"))
    remove_tree(run_dir := prefix.root / "runs" / entry.id)
    options = [f"--matrix={workspace.matrix.path}", f"--prefix={prefix.root}"]
    options += [f"--pytorch={entry.id}", f"--run-dir={run_dir}"]
    command = [sys.executable, "-m", "fp8build", "run", *options]
    code = subprocess.run(command, env=env, stdout=sys.stderr).returncode
    if code == 130:
        raise KeyboardInterrupt
    (cell,) = load_results(run_dir).cells
    if cell.verdict != "passed":  # its modules stay, to look at
        return Finding(cell=cell, error=f"{cell.verdict}: see {run_dir}")
    if not keep:
        _clean_up(workspace, entry)
    return Finding(cell=cell)


def _clean_up(workspace: Workspace, entry: PyTorchEntry) -> None:
    """Removes its PyTorch and all that stands on it, and the downloads that no later one needs."""

    def downloads(one: PyTorchEntry) -> set[str]:
        stack = workspace.known_stack(one)
        recipes = stack.portable_recipes() if stack else []
        return {file.filename for recipe in recipes for file in recipe.downloads}

    prefix, store = workspace.prefix, BuildStore(workspace.prefix)
    later = map(downloads, workspace.matrix.entries[entry.index + 1 :])
    with prefix.locked():
        for module in (workspace.matrix.module_of(entry), entry.module):
            file = prefix.module_file(module)
            for path in [*prefix.modules.glob(f"*/{module.name}/{file.name}"), file]:
                path.unlink(missing_ok=True)
            for build in list(store.builds(module)):
                store.discard(build)
        for name in downloads(entry).difference(*later):
            (prefix.sources / entry.module.folder / name).unlink(missing_ok=True)
