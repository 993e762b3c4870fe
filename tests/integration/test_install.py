"""The other ways in: pip for the extension, a wheel of fp8build, and stock eb with its tools."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from fp8build.host.prefix import Prefix
from fp8build.host.requirements import CMake, Gcc
from fp8build.host.tools import HostTools
from support import ROOT, fp8build, new_shell


def torch_only(release, *tools):
    """Shell lines that leave PyTorch and the build tools loaded, but nothing of fp8ext."""
    torch = re.search(r"PyTorch-(.*?-whl)", release.module)[1]
    modules = f"{release.tools} PyTorch/{torch} CMake/3.20-host {' '.join(tools)}"
    return f"{release.setup}\nmodule load {modules}\n"


@pytest.mark.long
def test_pip_builds_all_three_layers_without_nvcc(oldest, tmp_path):
    script = f"""
        cp -r {ROOT}/extension . && python -m venv venv
        venv/bin/pip install --no-index --no-build-isolation ./extension
        rm -r extension && venv/bin/python -m fp8ext
        """
    output = new_shell(torch_only(oldest, "GCC/8-13-host") + script, cwd=tmp_path)
    assert "cpu  portable  ok" in output
    assert ("built without CUDA" in output) == (shutil.which("nvcc", path=os.defpath) is None)


@pytest.mark.long
def test_gpu_check_builds_with_cuda_from_a_bare_checkout(newest, tmp_path):
    setup = torch_only(newest, "GCC/11-15-host", "CUDA/13.0-host")
    output = new_shell(f"{setup}GPU_CHECK_DIR={tmp_path} {ROOT}/ci/gpu-check build")
    assert "gpu-check: build passed" in output
    assert "without CUDA" not in output


def test_the_wheel_works_away_from_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--outdir", tmp_path, ROOT]  # by way of the sdist
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist()} == {
            "fp8build",
            "fp8build-0.1.0.dist-info",
        }
        wheel.extractall(tmp_path / "site")
    work, env = tmp_path / "work", {"PYTHONPATH": tmp_path / "site"}
    work.mkdir()
    matrix = (ROOT / "matrix.toml").read_text().replace('"extension"', '"builtin:fp8ext"')
    (work / "matrix.toml").write_text(matrix)
    shutil.copytree(ROOT / "ci/locks", work / "ci/locks")
    shutil.copy(ROOT / "ci/matrix.toml", work / "ci")

    fp8build("recipes", "--offline", cwd=work, env=env)

    def content(folder):
        paths = [*folder.rglob("*.eb"), *folder.rglob("*.json")]
        return {path.relative_to(folder): path.read_text() for path in paths}

    assert content(work / "easyconfigs") == content(ROOT / "easyconfigs")
    (tmp_path / "site/fp8build/_data/extension/setup.py").write_text(
        "# it is this copy that is read"
    )
    fp8build("recipes", "--check", cwd=work, env=env, expect=1)


@pytest.mark.long
def test_the_guide_s_lines_for_stock_eb_fill_an_empty_prefix(prefix, tmp_path):
    page = (ROOT / "docs/admins/how-to/stock-easybuild.md").read_text()
    (lines,) = re.findall(r"```sh\n(fp8build fetch\n.*?)```", page, re.S)
    fp8build("fetch", "--prefix", prefix)
    start = f'fp8build() {{ FP8BUILD_PREFIX={prefix} {sys.executable} -m fp8build "$@"; }}\n'
    new_shell(start + lines.replace("~/fp8-stock", str(tmp_path)), cwd=ROOT)
    use = f"{fp8build('env', '--eb', '--prefix', prefix).stdout}\nmodule use {tmp_path}/modules/all"
    modules = sorted(path.stem for path in (tmp_path / "modules/all/fp8ext").iterdir())
    assert len(modules) == 2
    for module in modules:
        assert "in use" in new_shell(f"{use}\nmodule load fp8ext/{module}\npython -m fp8ext")


@pytest.mark.long
def test_a_compiler_and_cmake_from_conda_forge_build_the_extension(prefix, tmp_path, monkeypatch):
    tree = Prefix.at(tmp_path / "prefix")
    for need in (CMake(), Gcc(8, 13)):
        monkeypatch.setattr(type(need), "candidates", lambda *_: [])  # a host that has neither
        assert HostTools(tree).provide(need).program.is_relative_to(tree.root)
    tree.sources.mkdir()
    (tree.sources / "p").symlink_to(prefix / "sources/p")
    assert "1 of 1 cells passed" in fp8build("run", "--pytorch", "1.11").stdout
