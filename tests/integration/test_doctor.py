"""doctor, the host's tools and the choice of prefix."""

import collections
import shutil

import pytest

from fp8build.host.prefix import Prefix
from fp8build.host.requirements import CMake, Gcc
from fp8build.host.tools import HostTools
from fp8build.matrix.load import load_matrix
from fp8build.run import doctor
from support import (
    OLD_ENTRY,
    WHEEL_ENTRY,
    fp8build,
    mock_program,
    toy_matrix,
    toy_source,
    write_files,
)

H100 = '[nodes.h100]\ncapability = "9.0"\n'


@pytest.fixture(autouse=True)
def _project(tmp_path):
    toy_source(tmp_path)
    toy_matrix(tmp_path)


def test_doctor_installs_and_writes_nothing(tmp_path):
    before = sorted(tmp_path.rglob("*"))
    assert "GB free" in fp8build("doctor", cwd=tmp_path).stdout
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("command", ["doctor", "run"])
@pytest.mark.parametrize(
    ("rest", "package", "cause"),
    [
        (OLD_ENTRY + H100, {}, "nodes.h100: PyTorch 1.11.0 (CUDA 10.2) has no code for capability"),
        (WHEEL_ENTRY + H100, {}, "nodes.h100: 2.14.1 is a build for the CPU only"),
        (
            f'{WHEEL_ENTRY}cuda = "13.0"\n[nodes.a100]\ncapability = "8.0"\n',
            {"capabilities": ["9.0"]},
            "nodes.a100: nothing is built for capability 8.0",
        ),
        (
            WHEEL_ENTRY + 'cuda = "11.1"\n',
            {},
            "pytorch.cuda (entry 1): PyTorch 2.14.1 needs GCC 11",
        ),
        (WHEEL_ENTRY, {"tests": ["test"]}, "package.tests: test is neither in the source nor"),
    ],
)
def test_what_the_matrix_cannot_work_with(tmp_path, command, rest, package, cause):
    toy_matrix(tmp_path, rest, gpu_tests="*", **package)
    assert f"matrix.toml: {cause}" in fp8build(command, cwd=tmp_path, expect=2).stderr
    assert not (tmp_path / "prefix").exists()


def test_doctor_names_the_files_that_an_offline_build_lacks(tmp_path):
    said = fp8build("doctor", "--offline", cwd=tmp_path, expect=3).stderr
    assert "files for PyTorch, fp8build-tools." in said


def test_a_broken_compiler(tmp_path):
    result = fp8build("doctor", cwd=tmp_path, env={"CXX": "false"}, expect=1)
    assert "The compiler CXX=false does not work" in result.stderr


def test_a_full_disk(tmp_path, monkeypatch):
    usage = collections.namedtuple("usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(2e9))  # a mock of a small disk
    matrix = load_matrix(tmp_path / "matrix.toml")
    findings = doctor.examine(matrix, matrix.cells, HostTools(Prefix.at(tmp_path / "prefix")))
    (error,) = [finding for finding in findings if finding.level == "error"]
    assert "GB needed, 2.0 GB free" in error.text
    assert doctor.exit_code(findings) == 1


@pytest.mark.parametrize(
    ("folder", "cause"), [("a b", "with ' ' in it"), ("matrix.toml/x", "write")]
)
def test_a_prefix_that_cannot_work(tmp_path, folder, cause):
    for command in ("doctor", "build"):
        assert cause in fp8build(command, "--prefix", folder, cwd=tmp_path, expect=2).stderr


def test_the_default_prefix_is_the_site_s_or_else_the_user_s(tmp_path):
    env = {"FP8BUILD_PREFIX": "", "XDG_DATA_HOME": tmp_path / "data", "XDG_CONFIG_HOME": tmp_path}
    assert f"free at {tmp_path}/data/fp8build\n" in fp8build("doctor", cwd=tmp_path, env=env).stdout
    write_files(tmp_path, {"easybuild/config.cfg": f"[config]\nprefix = {tmp_path}/site\n"})
    assert f"free at {tmp_path}/site\n" in fp8build("doctor", cwd=tmp_path, env=env).stdout


def test_the_first_fitting_tool_is_chosen_and_kept(tmp_path, monkeypatch):
    mock_program(tmp_path / "old", "cmake", "echo cmake version 3.16.3")
    first = mock_program(tmp_path / "first", "cmake", "echo cmake version 3.20.1")
    second = mock_program(tmp_path / "second", "cmake", "echo cmake version 4.0.0")

    def chosen(*folders):
        monkeypatch.setenv("PATH", ":".join(str(tmp_path / folder) for folder in folders))
        return HostTools(Prefix.at(tmp_path / "prefix"), offline=True).provide(CMake()).program

    assert chosen("old", "first", "second") == first
    assert chosen("second") == first
    first.unlink()
    assert chosen("second") == second


def test_a_compiler_outside_the_range_is_not_taken(tmp_path):
    compiler = mock_program(tmp_path, "g++", "echo 14.2.0")
    mock_program(tmp_path, "gcc", "")
    assert Gcc(11, 15).inspect(compiler).version == "14.2.0"
    assert Gcc(8, 13).inspect(compiler) is None
