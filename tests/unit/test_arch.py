"""Nodes with another processor than this host's. Mocks of uname and fp8build stand in for one."""

import os
import subprocess

import pytest

from fp8build.host.prefix import Prefix
from fp8build.host.requirements import Gcc, Lmod, Tool
from fp8build.host.tools import HostTools
from fp8build.jobs.job import JobDir, JobSecrets
from fp8build.matrix.load import load_matrix
from fp8build.recipes.stacks import stacks_of
from fp8build.run import doctor
from fp8build.run.builds import by_prefix
from fp8build.sources.download import Index
from fp8build.util.errors import BadInput
from fp8build.util.records import write_record
from support import WHEEL_ENTRY, mock_program, toy_matrix, toy_source

ARM = '[nodes.local]\n[nodes.gh]\narch = "ARM64"\nprefix = "arm"\n'


def load(folder, rest=WHEEL_ENTRY + ARM):
    toy_source(folder)
    return load_matrix(toy_matrix(folder, rest))


def test_each_node_has_the_wheels_and_sources_of_its_processor(tmp_path):
    matrix, main = load(tmp_path), Prefix.at(tmp_path / "main")
    for stack, arch in zip(stacks_of(matrix, main), ["x86_64", "aarch64"]):
        (recipe,) = stack.portable_pytorch_recipes()
        compiled = [w.filename for w in recipe.wheels if not w.filename.endswith("-any.whl")]
        assert [name for name in compiled if not name.endswith(f"{arch}.whl")] == []
        assert compiled[-1].startswith("torch-2.14.1-")
        assert "sm_90" in stack.torch.architectures
    here, there = by_prefix(matrix, main, matrix.cells)
    assert (here.prefix, here.build_node) == (main, None)
    assert (there.prefix.sources, there.build_node.name) == (main.sources / "aarch64", "gh")


@pytest.mark.parametrize(
    "nodes",
    ['[nodes.gh]\narch = "aarch64"\n', ARM.replace("[nodes.local]", '[nodes.a]\nprefix = "arm"')],
)
def test_two_processors_do_not_share_a_prefix(tmp_path, nodes):
    matrix = load(tmp_path, WHEEL_ENTRY + nodes)
    with pytest.raises(BadInput, match=r"nodes\.gh\.prefix: modules for aarch64 cannot share"):
        by_prefix(matrix, Prefix.at(tmp_path / "main"), matrix.select(nodes=["gh"]))


@pytest.mark.parametrize(
    ("machine", "said"),
    [("aarch64", "the node's fp8build job"), ("x86_64", "This node is x86_64, not aarch64.")],
)
def test_a_job_runs_the_node_s_own_fp8build_and_only_on_its_processor(tmp_path, machine, said):
    mock_program(tmp_path / "bin", "uname", f"echo {machine}")
    mock_program(tmp_path / "bin", "fp8build", "echo the node\\'s fp8build $1")
    (job := JobDir(tmp_path / "job")).create(JobSecrets(), load(tmp_path).nodes[1])
    env = {"PATH": f"{tmp_path}/bin:{os.defpath}"}
    result = subprocess.run(["bash", job.script], env=env, capture_output=True, text=True)
    assert result.stdout.startswith(said)
    assert result.returncode == (machine != "aarch64")


@pytest.mark.parametrize("runs", [True, False])
def test_a_node_takes_the_main_prefix_s_tool_only_if_it_runs_there(tmp_path, runs):
    main, lmod = Prefix.at(tmp_path), mock_program(tmp_path, "lmod", "echo Version 8.7")
    if not runs:
        lmod.write_bytes(b"\x7fELF of another processor")
    tool = Tool(version="8.7", programs={"lmod": [str(lmod)]})
    write_record(main.state / "host/Lmod-8-host.json", tool)
    assert (HostTools(main.for_node(tmp_path / "arm")).on_this_host(Lmod()) == tool) == runs
    assert Gcc(9, 12).conda("aarch64")[0] == ["gxx_impl_linux-aarch64=12"]


def test_doctor_names_what_the_processor_lacks(tmp_path, monkeypatch):
    """A mock gives the index's list of files."""
    monkeypatch.setattr(Index, "files", lambda *_: ["torch-2.1.1-cp310-cp310-linux_x86_64.whl"])
    entry = '[[pytorch]]\nfrom = "wheel"\nversion = "2.1.1"\npython = "3.10"\n'
    matrix = load(tmp_path, WHEEL_ENTRY + entry + ARM)
    tools = HostTools(Prefix.at(tmp_path / "main"))
    said = "\n".join(f.text for f in doctor.examine(matrix, matrix.select(nodes=["gh"]), tools))
    assert "nodes.gh: pip's index has no wheel of PyTorch 2.1.1 for Python 3.10 on aarch64" in said
    assert "Node gh has no Lmod 8, Python 3.11, g++ 11 or newer for aarch64 yet" in said
    assert "Node gh is aarch64, and this host is x86_64.\nGive the node its sbatch" in said
