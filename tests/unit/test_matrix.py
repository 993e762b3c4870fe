"""matrix.toml: what it means, and what its mistakes say."""

import codecs
import shutil

import pytest

from fp8build.host.cuda import Capability
from fp8build.matrix.load import load_matrix
from fp8build.util.errors import BadInput
from support import SAMPLES, WHEEL_ENTRY, fp8build, toy_matrix, toy_source

SAMPLE = (SAMPLES / "matrix-1.toml").read_text()


@pytest.fixture
def write(tmp_path):
    def write(text):
        path = tmp_path / "matrix.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def test_a_matrix_of_format_1_opens_whole(write):
    matrix = load_matrix(write(SAMPLE))
    assert [(str(cell.id), str(cell.target.module)) for cell in matrix.cells] == [
        ("1.11.0@local", "fp8ext/3.1-PyTorch-1.11.0-whl"),
        ("new@local", "fp8ext/3.1-PyTorch-2.14.1-new-CUDA-13.0"),
        ("new@a100", "fp8ext/3.1-PyTorch-2.14.1-new-CUDA-13.0"),
    ]
    assert list(map(str, matrix.packages[0].table.capabilities)) == ["8.0", "9.0"]
    assert matrix.cells[2].node.options == ("--partition=gpu",)
    assert (matrix.packages[0].table.timeout, matrix.packages[0].table.env) == (
        60,
        {"FP8EXT_CAST": "portable"},
    )
    assert list(matrix.packages[0].source.libraries) == ["fp8kernels"]


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + SAMPLE.encode(),
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.encode("utf-16"),
    ],
    ids=["bom", "crlf", "utf-16"],
)
def test_a_file_saved_on_windows(write, saved):
    assert len(load_matrix(write(saved)).cells) == 3


MISTAKES = [
    ("format = 1", "", "format: this key is missing", "format = 1"),
    ("format = 1", "format = 2", "format: this fp8build reads 1, not 2", "Upgrade"),
    ("format = 1", "format = 1\n[[bench]]", "bench: fp8build has no such", "Remove"),
    ("[package]", "[package", "not valid TOML", "line 4"),
    ("timeout", "timout", "package.timout: fp8build has no such key", "Did you mean timeout?"),
    ("timeout = 60", "timeout = 0", "package.timeout: it must be greater than 0", "timeout = 300"),
    ("timeout = 60", 'timeout = "1m"', "package.timeout: it must be a number", "timeout = 300"),
    ('name = "fp8ext"', 'name = "a b"', "package.name: 'a b' is not a name", "name ="),
    ('name = "fp8ext"', 'name = "PyTorch"', "package.name: another module", "Choose"),
    ("builtin:fp8ext", "nowhere", "package.source: ", "Name a folder or an archive"),
    ("builtin:fp8ext", "matrix.toml", "not a whole tar or zip archive", "Name a folder"),
    ("builtin:fp8ext", ".", "has no setup.py or pyproject.toml", "Name the top"),
    ('"kernels"', '"../x"', "package.libraries.source (entry 1)", "inside the package's source"),
    ('gpu_tests = "*cuda*"', "", "package.gpu_tests: nodes.a100 has a GPU", "gpu_tests ="),
    ('["--pyargs", "fp8ext.testing"]', "[]", "package.tests: it is empty", "tests = ["),
    ("FP8EXT_CAST =", '"A;B" =', "package.env.A;B: 'A;B' is not the name", "env = {"),
    ('python = "3.10"', "python = true", "pytorch.python (entry 1): it must be a str", '"3.10"'),
    ('python = "3.10"', "python = 3.1", "3.1 is older than 3.9", '"3.10"'),
    ('python = "3.10"', 'python = "3.10"\nbuild = "cpu*"', "takes no such key", '"conda"'),
    ('python = "3.10"', "", "pytorch.python (entry 1): from = ", 'python = "3.10"'),
    ('python = "3.10"', 'python = "3.8"', "3.8 is older than 3.9", 'python = "3.10"'),
    ('"1.11.0"', "2", "pytorch.version (entry 1): '2' is not a version", '"2.7.1"'),
    ('"1.11.0"', "2.99", "pytorch.version (entry 1): fp8build knows no release", '"2.99.0"'),
    ('"1.11.0"', '"1.10.2"', "1.10.2 is older than 1.11", '"2.7.1"'),
    ('from = "wheel"', 'from = "pip"', "pytorch.from (entry 1): it must be", '"interpreter"'),
    ('name = "new"', 'name = "1.11.0"', "pytorch (entry 2): entry 1 is also", "name of its own"),
    ('cuda = "13.0"', 'cuda = "11.7"', "CUDA 11.7 cannot build for capability 9.0", "toolkit"),
    ('"sm_90"', '"8.0a"', "package.capabilities (entry 2): '8.0a' has a suffix", 'Write "8.0"'),
    ('"sm_90"', '"9.0f"', "'9.0f' has a suffix that exists only from 10.0", 'Write "9.0"'),
    ('cuda = "13.0"', 'cuda = "13.0.2"', "13.0.2 names a CUDA module of the site", 'write "13.0"'),
    ("timeout = 60", 'homepage = "lab.org"', "package.homepage: it is not an", "homepage ="),
    ("timeout = 60", 'source_urls = "https://a:b@lab.org"', "it holds a login", "Remove that"),
    ('["8.0", "sm_90"]', "[]", "package.capabilities: it is empty", "capabilities = ["),
    ('capability = "8.0"', 'capability = "none"', "nodes.a100.capability: 'none'", "Use one of"),
    ('">=2.0"', '"newest"', "nodes.a100.pytorch: 'newest' is not a version", '">=1.13"'),
    ('">=2.0"', '">=9"', "nodes.a100.pytorch: >=9 matches none", "Widen"),
    ("[nodes.local]", "", "pytorch (entry 1): no node takes 1.11.0", "[nodes.local]"),
    ("[nodes.local]", '[nodes."../x"]', "nodes.../x: '../x' is not a name", "[nodes.local]"),
]


@pytest.mark.parametrize(("old", "new", "cause", "way_out"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_names_file_key_and_way_out(write, old, new, cause, way_out):
    path = write(SAMPLE.replace(old, new, 1))
    with pytest.raises(BadInput) as raised:
        load_matrix(path)
    first, _, rest = str(raised.value).partition("\n")
    assert first.startswith(f"{path}: ")
    assert cause in first
    assert way_out in first + rest
    assert rest


@pytest.mark.parametrize("command", ["run", "list", "doctor", "recipes", "fetch", "build", "test"])
def test_each_command_exits_2_and_writes_nothing(write, tmp_path, command):
    write(SAMPLE.replace("timeout", "timout"))
    result = fp8build(command, cwd=tmp_path, expect=2)
    assert result.stderr.startswith("matrix.toml: package.timout: ")
    assert result.stdout == ""
    assert [path.name for path in tmp_path.iterdir()] == ["matrix.toml"]


def test_no_matrix(tmp_path):
    assert "--matrix FILE" in fp8build("list", cwd=tmp_path, expect=2).stderr


@pytest.mark.parametrize("text", ["9.0", "90", "sm_90", " SM_90 ", "9.0a", "9.0+PTX"])
def test_spellings_of_a_capability(text):
    assert Capability.parse(text) == (9, 0)


@pytest.mark.parametrize(
    ("gpu", "code", "runs"),
    [
        ("8.6", "sm_80", True),
        ("8.0", "sm_86", False),
        ("9.0", "sm_80 sm_86", False),
        ("9.0", "sm_80 compute_80", True),
        ("9.0", "sm_90a", True),
        ("10.0", "sm_90 compute_90a", False),
        ("10.0", "sm_100", True),
        ("10.3", "sm_100f", True),
        ("10.3", "sm_100a compute_100a", False),
        ("12.0", "sm_100f compute_100f", False),
    ],
)
def test_which_code_a_gpu_runs(gpu, code, runs):
    assert Capability.parse(gpu).runs(code.split()) is runs


def test_a_node_s_capability_is_built_for(tmp_path):
    toy_source(tmp_path)
    rest = f'{WHEEL_ENTRY}cuda = "13.0"\n[nodes.b200]\ncapability = "10.0"\n'
    (entry,) = load_matrix(toy_matrix(tmp_path, rest, gpu_tests="*")).entries
    assert list(map(str, entry.capabilities)) == ["8.0", "8.9", "9.0", "10.0"]


@pytest.mark.parametrize(
    ("options", "cells"),
    [
        ("", "1.11.0@local new@local new@a100"),
        ("--pytorch 1.11", "1.11.0@local"),
        ("--pytorch new --node a100", "new@a100"),
        ("--pytorch >=2 --pytorch 1.11.0 --node local", "1.11.0@local new@local"),
    ],
)
def test_selecting_cells(write, options, cells):
    listed = fp8build("list", "--matrix", write(SAMPLE), *options.split()).stdout
    assert [line.split()[0] for line in listed.splitlines()[1:]] == cells.split()


@pytest.mark.parametrize(
    "options",
    ["--pytorch 1.1", "--node h100", "--pytorch 1.11 --node a100", "--pytorch new --pytorch x"],
)
def test_a_selector_that_matches_nothing_is_an_error(write, options):
    result = fp8build("list", "--matrix", write(SAMPLE), *options.split(), expect=2)
    assert "The cells are 1.11.0@local, new@local, new@a100" in result.stderr


@pytest.mark.parametrize(
    ("python", "cause"),
    [("nowhere/python", "is not a file"), (shutil.which("true"), "does not run as Python")],
)
def test_a_bad_interpreter(tmp_path, python, cause):
    toy_source(tmp_path)
    path = toy_matrix(tmp_path, f'[[pytorch]]\nfrom = "interpreter"\ninterpreter = "{python}"\n')
    with pytest.raises(BadInput, match=rf"pytorch.interpreter \(entry 1\): .* {cause}"):
        load_matrix(path)


@pytest.mark.parametrize(
    "words", ["run other.toml", "build other.toml", "test --run-dir=~nobody_here/x"]
)
def test_a_bad_command_line(words):
    assert fp8build(*words.split(), expect=2).stdout == ""


def test_a_string_of_sbatch_options_is_split_as_a_shell_would(tmp_path):
    toy_source(tmp_path)
    node = """[nodes.gpu]\nsbatch = "--partition=gpu -t 5 --comment='a b'"\n"""
    (cell,) = load_matrix(toy_matrix(tmp_path, WHEEL_ENTRY + node)).cells
    assert cell.node.options == ("--partition=gpu", "-t", "5", "--comment=a b")
