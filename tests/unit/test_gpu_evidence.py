"""When a GPU counts as tested. The GPU and the test results are made-up records."""

from types import SimpleNamespace

import pytest
import tomli

from fp8build.matrix.load import load_matrix
from fp8build.results import CellResult, Results
from fp8build.testing.evidence import count_gpu_tests
from fp8build.util.errors import BadInput
from support import ROOT, toy_matrix, toy_source

RAN = {"t.py::cast[cuda]": "passed", "t.py::cast[cpu]": "passed"}


def judged(tests, gpu_tests="*cuda*", expected=(), capability="9.0"):
    """`tests` has each outcome, and after a colon its message."""
    cases = [
        dict(zip(["id", "outcome", "message"], [id, *o.split(":")])) for id, o in tests.items()
    ]
    gpu = {"name": "H100", "capability": "9.0"}
    cell = CellResult(id="a@n", tests=cases, gpu=gpu, capability=capability)
    count_gpu_tests(SimpleNamespace(gpu_tests=gpu_tests, expected_skips=expected), cell)
    Results(format=1, cells=[cell]).judge()
    return cell


def test_brackets_are_no_set_of_characters():
    assert judged(RAN, "*[cuda]*").verdict == "passed"
    cell = judged({**RAN, "t.py::cast[cuda]": "skipped:no"}, "*[cuda]*", [("*", "*")])
    assert (cell.verdict, cell.gpu_ran) == ("incomplete", False)


@pytest.mark.parametrize(
    "skips",
    [
        {"t.py::gemm[cuda]": "skipped:no libfoo"},
        {"t.py::gemm[cuda]": "passed:no libfoo"},  # a subtest has skipped
        {f"t.py::gemm[cuda-{n}]": "xfailed:no libfoo" for n in range(500)},
        {"test_kernels.py": "skipped:no libfoo"},
        {f"t.py::other[{n}]": "skipped:no libfoo" for n in range(500)},
    ],
)
def test_a_skip_on_a_gpu_must_be_expected(skips):
    cell = judged({**RAN, **skips})
    assert cell.verdict == "incomplete"
    assert cell.problems()[0].endswith('expected_skips = ["no libfoo"]')
    assert judged({**RAN, **skips}, expected=[("*", "no lib*")]).verdict == "passed"
    for other in [("*", "no libbar"), ("*ring*", "*")]:
        assert judged({**RAN, **skips}, expected=[other]).verdict == "incomplete"
    assert judged({**RAN, **skips}, capability=None).verdict == "passed"


def test_a_few_skips_of_other_tests_need_no_word():
    assert judged({**RAN, "t.py::windows": "skipped:not Windows"}).verdict == "passed"


def test_a_known_failure_has_run_unless_it_is_marked_not_to():
    assert judged({**RAN, "t.py::a[cuda]": "xfailed:a bug"}).verdict == "passed"
    assert judged({**RAN, "t.py::a[cuda]": "xfailed:[NOTRUN] a bug"}).verdict == "incomplete"


def test_the_forms_of_expected_skips(tmp_path):
    def rules(text):
        matrix = toy_matrix(tmp_path)
        matrix.write_text(matrix.read_text().replace("[[pyt", f"expected_skips = {text}\n[[pyt"))
        return load_matrix(matrix).packages[0].table.expected_skips

    toy_source(tmp_path)
    assert rules('"a"') == rules('["a"]') == rules('[{ reason = "a", tests = "*" }]')
    assert str(rules('[{ reason = "a", capability = "a100" }]')[0].capability[0]) == "8.0"
    with pytest.raises(BadInput, match="Did you mean reason"):
        rules('[{ reasons = "a" }]')


def test_every_matrix_of_fp8ext_expects_the_same_skips():
    names = ["matrix.toml", "ci/matrix.toml", "fp8build/cli/builtin.toml"]
    own, *others = (tomli.loads((ROOT / name).read_text())["package"] for name in names)
    assert [package["expected_skips"] for package in others] == [own["expected_skips"]] * 2
