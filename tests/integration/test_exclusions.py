"""Exclusions: in a matrix, in the report, in an audit, and in a source build of PyTorch."""

import json
import sys

import pytest

from fp8build.matrix.load import load_matrix
from fp8build.util.errors import BadInput
from lab import cells, outcomes
from support import (
    WHEEL_ENTRY,
    fp8build,
    mock_program,
    new_shell,
    toml,
    toy_matrix,
    toy_source,
    write_files,
)

TESTS = """
    import pytest
    def test_fine(): pass
    def test_broken(): 1 / 0
    def test_mended(): pass
    def test_cuda(): pytest.skip("no GPU")
    """
# Prints what a recipe's excluded_tests is once the hooks have seen it.
PARSE = """
import json, sys
from easybuild.tools.options import set_up_configuration
set_up_configuration(args=["--hooks", sys.argv[1]], silent=True)
from easybuild.framework.easyconfig.easyconfig import EasyConfig
print(json.dumps(EasyConfig(sys.argv[2], validate=False)["excluded_tests"]))
"""


def exclusion(tests, **keys):
    return "[[exclusions]]\n" + toml(
        **{"tests": tests, "reason": "why", "expires": "2999-01-01", **keys}
    )


def project(lab, folder, *rest):
    lab.project(
        folder, "excluding", {"tests/test_toy.py": TESTS}, "".join(rest), gpu_tests="*cuda*"
    )
    lab.run(folder, "build")


def test_each_exclusion_is_applied_where_it_holds_and_reported(lab, tmp_path):
    project(
        *(lab, tmp_path, '[nodes.a100]\ncapability = "8.0"\n[nodes.h100]\ncapability = "9.0"\n'),
        exclusion("*test_broken", capability="8.0", reason="<b>hangs</b> | @all"),
        exclusion("*test_mended", expires="2020-01-01"),
        exclusion("*test_renamed"),
        exclusion("*test_fine", pytorch=">=2"),
        exclusion("*test_cuda", node="h100", pytorch="1.11"),
    )
    result = lab.run(tmp_path, "test", expect=1)
    a100, h100 = map(outcomes, cells(tmp_path))
    assert list(a100.values()) == ["passed", "excluded", "passed", "skipped"]
    assert list(h100.values()) == ["passed", "failed", "passed", "excluded"]
    listed = json.loads((tmp_path / "run/results.json").read_text())["exclusions"]
    states = ["active", "expired", "unmatched", "unmatched", "active", "hooks"]
    assert [one["state"] for one in listed] == states
    report = (tmp_path / "run/report.md").read_text()
    assert r"| \<b\>hangs\</b\> \| \@all |" in report
    for text in (report, result.stdout):
        assert "expired, so its tests run again" in text
        assert text.count("matches nothing") == 2


@pytest.mark.parametrize(
    ("rest", "verdicts", "code"),
    [
        (
            [exclusion("*broken"), exclusion("*mended"), exclusion("*gone")],
            ["needed", "not needed", "not needed"],
            1,
        ),
        (
            [exclusion("*broken"), exclusion("test_ops", suite="pytorch")],
            ["needed", "not audited"],
            0,
        ),
        (
            [
                '[nodes.x]\ncapability = "8.0"\n[nodes.y]\n',
                exclusion("*mended", node="x"),
                exclusion("*cuda", node="y"),
            ],
            ["unknown"] * 2,
            3,
        ),
    ],
)
def test_audit(lab, tmp_path, rest, verdicts, code):
    project(lab, tmp_path, *rest)
    arguments = ["exclusions", "audit", "--prefix", lab.prefix, "--run-dir", "run"]
    head, *rows = fp8build(*arguments, cwd=tmp_path, expect=code).stdout.splitlines()
    assert [row[head.index("Verdict") : head.index("Why")].strip() for row in rows] == verdicts
    assert all("test_fine" not in outcomes(cell) for cell in cells(tmp_path))
    assert json.loads((tmp_path / "run/results.json").read_text())["verdict"] != "passed"


@pytest.mark.parametrize(
    ("rest", "said"),
    [
        (
            '[[exclusions]]\ntests = "*"\nreason = "x"',
            "exclusions.expires (entry 1): this key is missing",
        ),
        (exclusion("*", reason=" "), "is not a reason"),
        (exclusion("*", expires="soon"), "'soon' is not a date"),
        (exclusion("*", node="a100"), "there is no node a100"),
        (exclusion("*", node="local", suite="pytorch"), "knows a node only by its GPU"),
        ('[nodes.x]\nsbatch = ["--array=1-9"]', "--array=1-9 is not for a job"),
        ('[nodes.x]\nsbatch = ["-p gpu"]', "is not one option"),
        ('[nodes.x]\nsbatch = ["job.sh"]', "is not one option"),
        ('[nodes.x]\nprefix = "a b"', "nodes.x.prefix: "),
    ],
)
def test_mistakes(tmp_path, rest, said):
    toy_source(tmp_path)
    with pytest.raises(BadInput) as error:
        load_matrix(toy_matrix(tmp_path, WHEEL_ENTRY + rest))
    assert said in str(error.value)


@pytest.mark.parametrize(
    ("nvidia_smi", "expected"),
    [
        ("echo 8.0; echo 8.0", ["own", "distributed/test_distributed_spawn"]),
        (
            "case $1 in *name) echo NVIDIA A100-SXM4-40GB;; *) exit 2;; esac",
            ["own", "distributed/test_distributed_spawn"],
        ),
        ("echo 9.0", ["own", "test_ops"]),
        ("exit 9", ["own"]),
    ],
    ids=["A100", "old driver", "H100", "no GPU"],
)
def test_the_hook_excludes_by_gpu(prefix, tmp_path, nvidia_smi, expected):
    """With EasyBuild's own parser and PyTorch easyblock, and a mock of nvidia-smi."""
    recipe = """
        name = 'PyTorch'
        version, homepage, description = '2.7.1', '-', '-'
        toolchain, sources = SYSTEM, ['pytorch.tar.gz']
        excluded_tests = {'': ['own'], 'POWER': ['other']}
        """
    toy_source(write_files(tmp_path, {"PyTorch.eb": recipe, "parse.py": PARSE}))
    rest = [
        '[nodes.h100]\ncapability = "9.0"\n',
        exclusion("test_ops", suite="pytorch", node="h100"),
        exclusion("test_old", suite="pytorch", pytorch="<2"),
        exclusion("test_expired", suite="pytorch", expires="2020-01-01"),
    ]
    toy_matrix(tmp_path, WHEEL_ENTRY + "".join(rest), gpu_tests="*")
    hooks = fp8build("hooks", cwd=tmp_path).stdout.strip()
    mock_program(tmp_path / "bin", "nvidia-smi", nvidia_smi)
    setup = fp8build("env", "--eb", "--prefix", prefix).stdout
    said = new_shell(
        f"{setup}\nPATH=$PWD/bin:$PATH {sys.executable} parse.py {hooks} PyTorch.eb", tmp_path
    )
    assert json.loads(said.splitlines()[-1]) == {"": expected, "POWER": ["other"]}
