"""Real pytest under the supervisor, with tests that misbehave."""

import sys

import psutil
import pytest

from fp8build.testing.supervisor import PytestRun, Supervisor
from fp8build.util.process import clean_environment
from support import write_files


@pytest.fixture
def run(tmp_path):
    def run(source, *arguments, files=None, timeout=60, **more):
        env = {**clean_environment(), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        job = PytestRun(
            sys.executable, arguments, env, tmp_path, timeout, tmp_path / "module", **more
        )
        write_files(job.work, {"test_it.py": source, **(files or {})})
        supervisor = Supervisor(job)
        supervisor.run()
        return {test.id.removeprefix("test_it.py::"): test for test in supervisor.results}

    return run


def outcomes(results):
    return {name: test.outcome for name, test in results.items()}


def test_each_outcome(run):
    results = run("""
        import pytest
        @pytest.fixture
        def bad_start(): raise OSError("start")
        @pytest.fixture
        def bad_end():
            yield
            raise OSError("end")
        def test_pass(record_property):
            record_property("digest:sum", 12)
            record_property("backend", "cpu")
        def test_fail(): assert 1 == 2
        def test_skip(): pytest.skip("no card")
        @pytest.mark.xfail
        def test_xfail(): assert False
        @pytest.mark.xfail(strict=True)
        def test_xpass(): pass
        def test_start(bad_start): pass
        def test_end(bad_end): pass
        def test_two_digests(record_property):
            record_property("digest:sum", 1)
            record_property("digest:sum", 2)
        """)
    failing = ["test_fail", "test_xpass", "test_start", "test_end", "test_two_digests"]
    assert outcomes(results) == {
        "test_pass": "passed",
        "test_skip": "skipped",
        "test_xfail": "xfailed",
        **dict.fromkeys(failing, "failed"),
    }
    assert (results["test_pass"].digests, results["test_pass"].backend) == ({"sum": "12"}, "cpu")
    assert "assert 1 == 2" in results["test_fail"].message
    assert results["test_skip"].message == "no card"


def test_a_hang_gets_a_stack_and_leaves_no_process(run, tmp_path):
    source = """
        import re, subprocess
        def test_hang():
            stubborn = "trap '' TERM; (setsid env -i sleep 600 & echo $! > pids); echo $$ >> pids"
            subprocess.Popen(["sh", "-c", stubborn + "; exec sleep 600"])
            re.match("(a+)+$", "a" * 100 + "b")  # a loop in C that holds the GIL
        def test_later(): pass
        """
    results = run(source, timeout=3)
    assert outcomes(results) == {"test_hang": "timeout", "test_later": "passed"}
    assert "line 6 in test_hang" in results["test_hang"].message
    pids = list(map(int, (tmp_path / "work" / "pids").read_text().split()))
    assert len(pids) == 2
    left = [process for process in psutil.process_iter(["status"]) if process.pid in pids]
    assert [process for process in left if process.info["status"] != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("os.abort()", "in test_crash"),
        ("ctypes.string_at(0)", "Segmentation fault"),
        ("os._exit(0)", "ended with code 0"),
    ],
)
def test_a_crash_loses_no_other_test(run, statement, said):
    results = run(f"""
        import ctypes, os
        def test_before(): pass
        def test_crash(): {statement}
        def test_after(): pass
        """)
    assert list(outcomes(results).values()) == ["passed", "crashed", "passed"]
    assert said in results["test_crash"].message


@pytest.mark.parametrize(
    ("source", "arguments", "expected"),
    [
        ("", (), {}),
        ("import os; os.abort()", (), {"test_it.py": "crashed"}),
        ("def test_a(): pass", ("--no-such-option",), {"(pytest)": "failed"}),
        ("def test_a(): pass", ("--collect-only",), {"test_a": "not-run"}),
        ("def test_a(): pass", ("--setup-only",), {"test_a": "not-run"}),
        ("def test_a(): pass\ndef test_b(): pass", ("-k", "test_b"), {"test_b": "passed"}),
        (
            "def test_a(): 1 / 0\ndef test_b(): pass",
            ("-x",),
            {"test_a": "failed", "test_b": "not-run"},
        ),
        (
            "import atexit, os; atexit.register(os.abort)\ndef test_a(): pass",
            (),
            {"test_a": "passed", "(pytest)": "crashed"},
        ),
        (
            "import pytest\ndef test_a(): pytest.exit('bye', 0)\ndef test_b(): pass",
            (),
            {"test_a": "not-run", "test_b": "not-run"},
        ),
    ],
)
def test_what_goes_wrong_around_the_tests(run, source, arguments, expected):
    assert outcomes(run(source, *arguments)) == expected


def test_a_file_that_does_not_import_hides_no_other(run):
    results = run("def test_a(): pass", files={"test_broken.py": "import nothing_like_it"})
    assert outcomes(results) == {"test_a": "passed", "test_broken.py": "failed"}
    assert "nothing_like_it" in results["test_broken.py"].message


def test_importing_the_package_from_elsewhere_fails(run):
    results = run("import toy\ndef test_a(): pass", files={"toy.py": ""}, installed=["toy"])
    assert outcomes(results) == {"test_a": "passed", "(import toy)": "failed"}


def test_what_passes_only_on_a_retry_is_flaky(run, tmp_path):
    source = """
        import os, pathlib, pytest, time
        def first(name):
            with open(name, "a") as file:
                return file.write("x") == os.path.getsize(name) + 1
        def test_steady(): first("steady")
        def test_fails_once(): assert not first("a"), "the first time"
        def test_crashes_once(): first("b") and os.abort()
        def test_hangs_once(): first("c") and time.sleep(600)
        def test_skips_later(): 1 / 0 if first("d") else pytest.skip()
        def test_always(): first("always"); os.abort()
        """
    results = run(source, timeout=2, retries=2)
    once = dict.fromkeys(["test_fails_once", "test_crashes_once", "test_hangs_once"], "flaky")
    rest = {"test_steady": "passed", "test_skips_later": "failed", "test_always": "crashed"}
    assert outcomes(results) == {**once, **rest}
    assert "the first time" in results["test_fails_once"].message
    assert [(tmp_path / "work" / name).read_text() for name in ("steady", "always")] == ["x", "xxx"]


def test_fifty_failures_are_fifty(run):
    source = "import pytest\n@pytest.mark.parametrize('n', range(50))\ndef test_it(n): 1 / 0"
    assert list(outcomes(run(source, retries=1)).values()) == ["failed"] * 50


@pytest.mark.parametrize("glob", ["*test_it[a]", "*test_it[[]a]", "*::test_i?[a*"])
@pytest.mark.parametrize("only", [False, True])
def test_an_exclusion_takes_brackets_as_pytest_prints_them(run, glob, only):
    source = "import pytest\n@pytest.mark.parametrize('n', 'ab')\ndef test_it(n): assert n == 'b'"
    results = run(source, exclusions=[(glob, "why")], only_excluded=only)
    plain = {"test_it[a]": "excluded", "test_it[b]": "passed"}
    assert outcomes(results) == ({"test_it[a]": "failed"} if only else plain)


def test_a_crash_under_an_id_that_changes_does_not_recur_for_ever(run):
    results = run("""
        import os, pytest
        @pytest.mark.parametrize("n", [os.getpid()])
        def test_crash(n): os._exit(7)
        def test_later(): pass
        """)
    assert list(outcomes(results).values()) == ["crashed", "passed"]
