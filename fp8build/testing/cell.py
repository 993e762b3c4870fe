"""Runs one cell's tests in its loaded module."""

from __future__ import annotations

import fnmatch
import json
import os
import platform
import re
from pathlib import Path

from fp8build import progress
from fp8build.errors import Failed
from fp8build.files import read_text
from fp8build.lmod import loaded_environment
from fp8build.matrix import Cell
from fp8build.process import capture, last_words
from fp8build.results import CaseResult, CellResult, Gpu
from fp8build.sources.tree import write_tree
from fp8build.testing.paths import gather_tests
from fp8build.testing.supervisor import Job, Supervisor
from fp8build.workspace import Workspace

_PROBE = Path(__file__).with_name("probe.py")


def run_cell(workspace: Workspace, cell: Cell, folder: Path, result: CellResult) -> None:
    """Fills in `result`, as far as it gets. The cell's modules must be built."""
    package, prefix = workspace.matrix.package, workspace.prefix
    if cell.node.sbatch is not None:
        result.error = "Its node has sbatch options, and fp8build does not submit jobs to Slurm."
        return
    stack = workspace.stack(cell.entry)
    root = prefix.install_folder(stack.module)
    python = prefix.install_folder(stack.python) / "bin" / "python"
    with progress.step(f"Testing {cell.id}") as update:
        result.processor = processor()
        try:
            # What is loaded last is found first, so the tools shadow nothing that users get.
            env = loaded_environment(workspace.lmod().program, prefix, [stack.tools, stack.module])
            env["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
            env["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads crawl on a node that others use
            env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
            env.update(package.env)
            _find_gpu(python, env, result)
        except Failed as error:
            result.tests = [CaseResult(id="(module load)", outcome="failed", message=str(error))]
            return
        if result.gpu is None:
            env["CUDA_VISIBLE_DEVICES"] = ""  # so that tests skip a GPU that torch cannot use

        installed = _import_names(root)
        arguments, files = gather_tests(workspace.matrix, installed)
        job = Job(python, arguments, env, folder, package.timeout, root, installed)
        write_tree(files, job.work)
        result.log = str(job.log)
        supervisor = Supervisor(job, update)
        try:
            supervisor.run()
        finally:
            result.tests = supervisor.results
    if result.gpu and package.gpu_tests:
        passed = [test.id for test in result.tests if test.outcome == "passed"]
        result.gpu.tests_passed = len(fnmatch.filter(passed, package.gpu_tests))


def processor() -> str:
    model = re.search(r"^model name\s*: (.*)", read_text(Path("/proc/cpuinfo")), re.MULTILINE)
    return model[1] if model else platform.machine()


def _find_gpu(python: Path, env: dict[str, str], result: CellResult) -> None:
    probe = capture([python, _PROBE], env=env, timeout=600)
    lines = [line for line in probe.stdout.splitlines() if line.startswith('{"')]
    if probe.returncode or not lines:
        raise Failed(f"PyTorch does not work in the loaded module:\n{last_words(probe, 12)}")
    found = json.loads(lines[-1])
    result.no_gpu = found.get("no_gpu")
    result.gpu = None if result.no_gpu else Gpu(**found)


def _import_names(root: Path) -> list[str]:
    paths = root.glob("lib/python*/site-packages/*")
    names = {path.name.partition(".")[0] for path in paths}
    # Some projects install their tests by mistake. Those may come from the source.
    return sorted(name for name in names - {"test", "tests", "__pycache__"} if name.isidentifier())
