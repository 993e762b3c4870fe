"""Hosts whose own compiler is too old for torch, or too new for nvcc."""

import os
import shutil

import pytest

from fp8build.host import conda
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import Gcc, Lmod
from fp8build.host.tools import HostTools
from lab import cells
from support import ROOT, fp8build, mock_program, seeded_prefix, write_files

REAL = {name: shutil.which(name, path=os.defpath) for name in ("g++", "gcc")}


def mock_compiler(folder, version):
    """The host's, but for the version that it tells."""
    for name, real in REAL.items():
        tell = f'[ "$1" != -dumpfullversion ] || exec echo {version}'
        mock_program(folder, name, f'{tell}\nPATH={os.defpath} exec {real} "$@"')
    return folder


def path_with(first, folder):
    """The system's programs, with the compilers in `first` in place of its own."""
    folder.mkdir()
    for program in os.scandir("/usr/bin"):
        if not program.name.startswith(("g++", "gcc", "c++", "cc")):
            (folder / program.name).symlink_to(program.path)
    return f"{first}:{folder}"


@pytest.mark.parametrize("on_path", ["8.5.0", "15.2.0"], ids=["too old", "too new"])
@pytest.mark.parametrize("kind", ["EasyBuild's", "hand-made"])
def test_the_site_s_gcc_module_is_taken(prefix, tmp_path, monkeypatch, on_path, kind):
    modules = tmp_path / ("apps/modules/all" if kind == "EasyBuild's" else "modulefiles")
    for version in ("9.5.0", "12.3.0", "14.2.0"):
        folder = mock_compiler(tmp_path / "apps/software/GCCcore" / version / "bin", version)
        write_files(modules, {f"gcc/{version}": f"#%Module\nprepend-path PATH {folder}\n"})
    if kind == "hand-made":
        monkeypatch.setenv("LMOD_CMD", str(HostTools(Prefix.at(prefix)).require(Lmod()).program))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("MODULEPATH", str(modules))
    monkeypatch.setenv(
        "PATH", path_with(mock_compiler(tmp_path / "own", on_path), tmp_path / "bin")
    )

    tool = HostTools(Prefix.at(tmp_path / "prefix"), offline=True).provide(Gcc(11, 13))

    assert tool.program == tmp_path / "apps/software/GCCcore/12.3.0/bin/g++"
    assert "-static-libstdc++" in tool.programs["g++"]


@pytest.mark.long
def test_a_real_gcc_8_builds_the_kernels_and_conda_forge_s_the_binding(prefix, tmp_path):
    """As on RHEL 8, with a PyTorch that needs C++20."""
    old = prefix / "test-data" / "gcc-8"
    conda.install("GCC 8", [f"gxx_impl_{conda.subdir()}=8"], old)
    for name in REAL:
        mock_program(tmp_path / "old", name, f'exec {next(old.glob(f"bin/*-conda-*-{name}"))} "$@"')
    tree = seeded_prefix(tmp_path / "prefix", prefix)
    for record in tree.glob("fp8build/host/GCC-*"):
        record.unlink()
    shutil.copytree(prefix / "modules/all", tree / "modules/all")  # so that torch is not installed
    matrix = (ROOT / "matrix.toml").read_text().replace('"extension"', '"builtin:fp8ext"')
    write_files(tmp_path, {"matrix.toml": matrix.replace('cuda = "13.0"', "")})
    env = {"PATH": path_with(tmp_path / "old", tmp_path / "bin"), "CXX": ""}

    fp8build("run", "--pytorch", "2.14", "--run-dir", "run", cwd=tmp_path, env=env)

    host = HostTools(Prefix.at(tree))
    assert host.require(Gcc(8, None)).version.startswith("8.")
    assert host.require(Gcc(11, None)).program.is_relative_to(tree)
    assert cells(tmp_path)[0]["build"]["status"] == "built"
