"""`fp8build init` with a real torch and a real Slurm, and an ordinary user's first run."""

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
from fp8build.matrix.load import load_matrix
from support import ROOT, fp8build, new_shell

NO_TORCH = {"PATH": "/nonexistent"}


def init(folder, *more, env=NO_TORCH):
    fp8build("init", *more, cwd=folder, env=env)
    return load_matrix(folder / "matrix.toml")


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
    assert [str(cell.id) for cell in on_gpus] == ["1.11.0@a100", "2.14.1@a100", "2.14.1@h100"]
    assert on_gpus[0].entry.origin == "conda"
    assert on_gpus[2].node.options[:2] == ("--partition=h100", "--gres=gpu:h100:1")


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
