"""What is read from EasyBuild's log."""

import tracemalloc

import pytest

from fp8build.build.log import failed_tests, first_error

AT = "== 2026-12-01 10:00:00,000 easyblock.py:1"


@pytest.mark.parametrize(
    ("log", "names"),
    [
        (
            "FAILED t/test_a.py::test_b[a b] - assert 0\nERROR t/test_c.py",
            ["t/test_a.py::test_b[a b]", "t/test_c.py"],
        ),
        (
            "FAIL: test_b (a.Case.test_b)\nERROR: Could not find a version",
            ["test_b (a.Case.test_b)"],
        ),
        ("PASS: one\nFAIL: two\n# FAIL:  1\nXFAIL: three", ["two"]),
        (
            "The following tests FAILED:\n\t  3 - gemm (Failed)\n\t 12 - io (SEGFAULT)",
            ["gemm", "io"],
        ),
        (f"FAILED a.py::test_retried - 0\n{AT} INFO Detected 0 failed tests (out of 9)", []),
        (f"{AT} INFO Detected 3 failed tests (out of 9)", ["(unnamed)"]),
        (f"{AT} WARNING Test failure ignored: shell command failed", ["(unnamed)"]),
    ],
    ids=["pytest", "unittest", "Automake", "CTest", "retried", "only counted", "ignored"],
)
def test_failed_tests_are_named(tmp_path, log, names):
    (tmp_path / "log").write_text(f"{log}\n")
    assert list(failed_tests(tmp_path / "log")) == names


def test_a_log_is_never_in_memory_as_a_whole(tmp_path):
    log = tmp_path / "log"
    log.write_text(f"{'ok ' * 3000}\n" * 400 + "No space left on device\nFAIL: two\n")
    tracemalloc.start()
    try:
        found = first_error(log, log, tmp_path), list(failed_tests(log))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == ("No space left on device", ["two"])
    assert peak < log.stat().st_size / 4
