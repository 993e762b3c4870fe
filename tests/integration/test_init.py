"""`fp8build init`. tests/test_toolchains.py runs it at a site that has a PyTorch module."""

import os
import pwd
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fp8build.host import conda
from fp8build.matrix import load_matrix
from support import ROOT, fp8build, mock_program, new_shell, toy_source, write_files

NO_TORCH = {"PATH": "/nonexistent"}


def init(folder, *more, env=NO_TORCH):
    fp8build("init", *more, cwd=folder, env=env)
    return load_matrix(folder / "matrix.toml")


def test_with_nothing_it_takes_the_newest_and_overwrites_nothing(tmp_path):
    matrix = init(tmp_path)
    assert [(cell.id, cell.entry.cuda) for cell in matrix.cells] == [("2.14.1@local", None)]
    assert list(matrix.source.libraries) == ["fp8kernels"]
    text = matrix.path.read_text()
    assert "is there already" in fp8build("init", cwd=tmp_path, expect=2).stderr
    assert matrix.path.read_text() == text


def test_in_a_project_it_takes_that(tmp_path):
    matrix = init(toy_source(tmp_path), "--pytorch", "2.7")
    assert (matrix.title, matrix.package.tests) == ("toy 1.0", ["tests"])
    assert [(entry.version, entry.origin) for entry in matrix.entries] == [("2.7.1", "conda")]


def test_a_matrix_that_would_not_load_is_not_left_behind(tmp_path):
    write_files(tmp_path, {"pyproject.toml": '[project]\nname = "python"'})
    assert "another module" in fp8build("init", cwd=tmp_path, env=NO_TORCH, expect=2).stderr
    assert not (tmp_path / "matrix.toml").exists()


def test_a_torch_on_the_path_is_wrapped_with_its_patches(tmp_path):
    (tmp_path / "python3").symlink_to("/usr/bin/python3")  # Debian's
    (entry,) = init(tmp_path, env={"PATH": tmp_path}).entries
    assert (entry.interpreter.program, entry.hotfix) == (tmp_path / "python3", True)


def test_the_gpu_nodes_of_a_real_slurm_get_only_entries_that_run_there(tmp_path):
    env = {"SLURM_CONF": tmp_path / "slurm/slurm.conf"}
    subprocess.run([ROOT / "ci/slurm", "start", tmp_path / "slurm"], check=True)
    try:
        matrix = init(tmp_path, "--pytorch", "1.11", "--pytorch", "2.14", env=env)
        fp8build("doctor", cwd=tmp_path, env=env)  # which asks Slurm whether it takes the jobs
    finally:
        subprocess.run([ROOT / "ci/slurm", "stop", tmp_path / "slurm"], check=True)
    on_gpus = [cell for cell in matrix.cells if cell.node.capability]
    assert [cell.id for cell in on_gpus] == ["1.11.0@a100", "2.14.1@a100", "2.14.1@h100"]
    assert on_gpus[0].entry.origin == "conda"
    assert on_gpus[2].node.sbatch[:2] == ("--partition=h100", "--gres=gpu:h100:1")


def test_other_ways_to_name_a_gpu_from_a_mock_of_sinfo(tmp_path):
    rows = [
        "up|cpu|(null)|zen2",
        "up|big|gpu:NVIDIA_A100-SXM4-80GB:4(S:0,1),gpu:a100_1g.10gb:7,tmp:100|zen3",
        "up|new|gpu:8(S:0-1)|ib,H200",
        "up|gpu-l40s|gpu:2|(null)",
        "up|odd|gpu:tesla:1|(null)",
        "down|old|gpu:v100:4|(null)",
    ]
    mock_program(tmp_path / "bin", "sinfo", "\n".join(f"echo '{row}'" for row in rows))
    nodes = [cell.node for cell in init(tmp_path, env={"PATH": tmp_path / "bin"}).cells[1:]]
    assert [(node.name, node.capability, node.sbatch[1:-2]) for node in nodes] == [
        ("nvidia_a100-sxm4-80gb", (8, 0), ("--gres=gpu:NVIDIA_A100-SXM4-80GB:1",)),
        ("gpu-l40s", (8, 9), ("--gres=gpu:1",)),
        ("h200", (9, 0), ("--gres=gpu:1", "--constraint=H200")),
        ("tesla", None, ("--gres=gpu:tesla:1",)),
    ]


@pytest.mark.long
@pytest.mark.parametrize(("python", "way"), [("3.9", "wheel"), ("3.13", "git")])
def test_an_ordinary_user_installs_it_and_runs_in_an_empty_folder(python, way):
    """With a PyTorch that needs patches. Under root, the user is nobody."""
    with tempfile.TemporaryDirectory() as name:
        home, user = (
            Path(name),
            pwd.getpwuid(os.getuid()) if os.getuid() else pwd.getpwnam("nobody"),
        )
        conda.install("Python", [f"python={python}"], home / "python")
        subprocess.run(["git", "clone", "--quiet", ROOT, home / "clone"], check=True)
        source = f"git+file://{home}/clone"
        if way == "wheel":
            new_shell(f"{sys.executable} -m build --wheel --outdir {home} {home}/clone")
            source = next(home.glob("*.whl"))
        subprocess.run(["chown", "-R", str(user.pw_uid), home], check=True)
        (home / "bin").mkdir()
        for program in Path("/usr/bin").iterdir():  # a host without Python, torch and Slurm
            if not re.fullmatch(r"python.*|sinfo", program.name):
                (home / "bin" / program.name).symlink_to(program)
        script = f"""
            python/bin/python -m venv venv && venv/bin/pip install --quiet {source}
            rm -rf clone && mkdir empty && cd empty
            ../venv/bin/fp8build init --pytorch 1.12 && ../venv/bin/fp8build run
            """
        network = {k: v for k, v in os.environ.items() if re.search("(?i)proxy|cert|_CA_|index", k)}
        result = subprocess.run(
            [shutil.which("bash"), "-ec", script],
            cwd=home,
            env={**network, "HOME": name, "PATH": f"{home}/bin"},
            user=user.pw_uid,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "1 of 1 cells passed" in result.stdout
        software = home / ".local/share/fp8build/software"
        (patched,) = software.glob("PyTorch/*/env/lib/python3.10/*/torch/utils/cpp_extension.py")
        assert "'9.0a'" in patched.read_text()
