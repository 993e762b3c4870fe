"""The main job on its CUDA path: eb, Slurm and Gitea are real, and the GPUs are simulated."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from fp8build.util.files import write_atomically
from gitea import Project
from lab import built, cells
from support import ROOT, fp8build, toml

EXCLUDED = "test_a_whole_step_replays_from_a_graph"
NODES = f"""
[nodes.cpu]

[nodes.a100]
capability = "8.0"
sbatch = ["--gres=gpu:a100:2"]
setup = ["export SIMULATED_GPU=a100"]

[nodes.h100]
capability = "9.0"
sbatch = ["--gres=gpu:h100:2"]
setup = ["export SIMULATED_GPU=h100"]

[[exclusions]]
tests = "*{EXCLUDED}*blockwise*"
node = "a100"
reason = "shows that an exclusion holds on one node alone"
expires = 2999-01-01
"""


@pytest.fixture
def variables(simulation):
    """Those that ci/simulated-gpu gives its command."""
    return json.loads(
        simulation.python("h100", "import json, os; print(json.dumps({**os.environ}))")
    )


@pytest.fixture
def interpreter(simulation, variables):
    """A twin of the CPU environment, whose torch passes for a CUDA build even in its files."""
    with tempfile.TemporaryDirectory(dir=simulation.folder) as folder:
        twin = Path(folder, "env")
        shutil.copytree(simulation.env, twin, symlinks=True, copy_function=os.link)
        site = twin / "lib/python3.11/site-packages"
        version = site / "torch/version.py"
        write_atomically(version, re.sub(rb"(?m)^cuda\b.*", b'cuda = "13.0"', version.read_bytes()))
        start = (
            f"import simulated_gpu; simulated_gpu.activate({variables['SIMULATED_GPU_LIBRARY']!r})"
        )
        (site / "simulated_gpu.pth").write_text(f"{ROOT}/tests/cuda/simulation/python\n{start}\n")
        yield twin / "bin/python"


def matrix(variables, interpreter):
    """The committed matrix's package. nvcc builds its kernels, but it links the emulator's."""
    wanted = ("CUDA_HOME", "FP8KERNELS_ROOT", "CPPFLAGS", "LDFLAGS")
    package = (ROOT / "matrix.toml").read_text().partition("[[pytorch]]")[0]
    package = package.replace("skips = [", 'skips = ["needs * GiB of free GPU memory",')
    env = toml(**{name: variables[name] for name in wanted})
    entry = toml(interpreter=str(interpreter), cuda="13.0", name="simulated")
    return f'{package}[package.env]\n{env}[[pytorch]]\nfrom = "interpreter"\n{entry}{NODES}'


@pytest.mark.own_target
@pytest.mark.usefixtures("cluster")
def test_fp8ext_is_built_tested_on_both_gpus_and_reported(variables, interpreter, gitea, tmp_path):
    repository, run = tmp_path / "repo", tmp_path / "run"
    shutil.copytree(ROOT / "extension", repository / "extension")
    project = Project(gitea, repository, "fp8ext")
    (repository / "matrix.toml").write_text(matrix(variables, interpreter))
    project.open()

    arguments = ["--prefix", tmp_path / "prefix", "--run-dir", run, "--site", "simulated"]
    result = fp8build("run", *arguments, "--pr", project.pr, cwd=repository, env=gitea.env("north"))
    print(result.stdout)

    assert "fp8ext/0.1.0-PyTorch-2.13.0-simulated-CUDA-13.0" in built(result)
    cpu, a100, h100 = cells(tmp_path)
    assert [cell["verdict"] for cell in (cpu, a100, h100)] == ["passed"] * 3
    assert (cpu["gpu"], bool(a100["job"]), bool(h100["job"])) == (None, True, True)
    assert {"cuda-integer", "cuda-gemm-bfloat16", "nccl-2-ranks"} <= set(a100["backends"])
    assert {"cuda-hardware", "cuda-gemm-cublaslt", "nccl-2-ranks"} <= set(h100["backends"])

    def digests(cell, on_gpu):
        tests = [test for test in cell["tests"] if ("cuda" in test["id"]) == on_gpu]
        return {pair for test in tests for pair in test.get("digests", {}).items()}

    def of_excluded(cell):
        tests = [test for test in cell["tests"] if EXCLUDED in test["id"]]
        return {test["outcome"] for test in tests if "integer-blockwise" in test["id"]}

    assert digests(a100, True) == digests(h100, True) == digests(cpu, False) != set()
    assert (of_excluded(a100), of_excluded(h100)) == ({"excluded"}, {"passed"})

    ((_, comment),) = project.reports()
    (status,) = gitea.call("owner", "GET", f"{project.path}/statuses/{project.head}")[:1]
    assert set(project.statuses().values()) == {"success"}
    formats = ("md", "html", "junit", "json")
    files = [fp8build("report", run, "--format", one).stdout for one in formats]
    for report in (result.stdout, comment, status["description"], *files):
        assert "Simulated A100" in report
        assert "Simulated H100" in report
