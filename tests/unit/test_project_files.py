"""A project's tests get its settings, plugins and files, but never the source of its package."""

import subprocess
import sys

import pytest

from fp8build.matrix.load import load_matrix
from fp8build.matrix.pytest_paths import gather_tests
from fp8build.testing.workdir import write_workdir
from projects import NO_PLUGINS, counts_of, supervised
from support import ROOT, toy_matrix, toy_source, write_files

FIVE = """
    import pathlib, warnings, pytest
    def test_warns(): warnings.warn("old")
    @pytest.mark.xfail
    def test_xpasses(): pass
    @pytest.mark.slow
    def test_slow(): pass
    def test_files(): assert pathlib.Path("data/.hidden").read_text() == "1"
    """
STRICT = (
    "[pytest]\nfilterwarnings = error\nxfail_strict = 1\nmarkers = slow\naddopts = -m 'not slow'"
)


def failures(cell):
    return {test.id: test.message for test in cell.tests if test.outcome == "failed"}


def test_the_project_s_settings_and_files_apply(tmp_path):
    toy_source(tmp_path, files={"tests/test_it.py": FIVE, "tox.ini": STRICT, "data/.hidden": "1"})
    assert counts_of(supervised(tmp_path, ["tests"])) == {"passed": 2, "failed": 2, "deselected": 1}


def test_tests_beside_the_matrix_take_the_settings_there(tmp_path):
    toy_source(tmp_path, files={"pytest.ini": "[pytest]\naddopts = --no-such-option"})
    write_files(tmp_path, {"test_it.py": FIVE, "pytest.ini": STRICT})
    assert counts_of(supervised(tmp_path, ["test_it.py"])) == {"failed": 3, "deselected": 1}


def test_the_settings_of_a_folder_above_the_run_do_not(tmp_path):
    toy_source(tmp_path)
    write_files(
        tmp_path, {"pytest.ini": "[pytest]\naddopts = --no-such-option", "conftest.py": "!"}
    )
    assert counts_of(supervised(tmp_path, ["tests"])) == {"passed": 1}


def test_installed_plugins_load_once_and_xdist_starts_no_worker(tmp_path):
    test = (
        "import os\ndef test_a(worker_id): assert worker_id == 'master'\ndef test_b(): os.abort()"
    )
    toy_source(tmp_path, files={"tests/test_toy.py": test, "tox.ini": "[pytest]\naddopts = -n 2"})
    cell = supervised(tmp_path, ["-p", "xdist.plugin", "-pno:hypothesispytest", "tests"], env={})
    assert counts_of(cell) == {"passed": 1, "crashed": 1}


@pytest.mark.parametrize(
    ("package", "tests"), [("toy", "tests"), ("toy", "."), ("python/toy", "python/toy/tests")]
)
def test_what_the_build_forgot_is_not_found_in_the_source(tmp_path, package, tests):
    test = """
        import pathlib, toy.core
        def test_core(): pass
        def test_code(): import toy.sub.more
        def test_sibling(): (pathlib.Path(toy.core.__file__).parents[1] / "conftest.py").read_text()
        def test_data(): pathlib.Path(toy.core.__file__).with_name("table.csv").read_text()
        """
    files = {f"{package}/{name}": "#" for name in ("core.py", "sub/more.py", "table.csv")}
    files[f"{tests}/test_it.py"] = test
    write_files(tmp_path / "src", {**files, "setup.py": "", f"{package}/../conftest.py": ""})
    cell = supervised(tmp_path, [tests], package=package, forgotten=["sub", "*.csv", "tests"])
    failed = {id.partition("::")[2] for id in failures(cell)} - {""}
    assert (cell.counts["passed"], failed) == (1, {"test_code", "test_data", "test_sibling"})


@pytest.mark.parametrize(
    ("in_package", "in_test", "failed"),
    [
        ("def late(): import os, utils", "toy.late()", ["(import utils)"]),
        ("", "import toy_ops.core", ["(import toy_ops)"]),
        ("'from utils import'", "import utils, examples.demo", []),
    ],
)
def test_a_name_that_only_the_source_has(tmp_path, in_package, in_test, failed):
    files = dict.fromkeys(["conftest.py", "utils.py", "toy_ops/core.py", "examples/demo.py"], "")
    files["toy/__init__.py"] = in_package
    toy_source(tmp_path, files={**files, "tests/test_toy.py": f"import toy\ndef test(): {in_test}"})
    assert list(failures(supervised(tmp_path, ["tests"]))) == failed


def test_a_folder_of_tests_with_the_package_s_name(tmp_path):
    files = {"checks/toy/__init__.py": "", "checks/__init__.py": "", "checks/toy/helper.py": ""}
    files["checks/toy/test_it.py"] = "from . import helper\ndef test_it(): pass"
    toy_source(tmp_path, files=files)
    assert counts_of(supervised(tmp_path, ["checks"])) == {"passed": 1}


def test_settings_that_need_a_plugin_say_what_to_write(tmp_path):
    toy_source(tmp_path, files={"tox.ini": "[pytest]\naddopts = --cov=toy"})
    assert "test_dependencies = [" in failures(supervised(tmp_path, ["tests"]))["(pytest)"]


def test_a_test_that_reads_its_output_gets_all_of_it(tmp_path):
    test = """
        import logging, pytest
        @pytest.fixture
        def whole(capfd, caplog):
            yield
            assert capfd.readouterr().out.startswith("first")
            assert len(caplog.get_records("call")) == 3
        def test_it(whole):
            for _ in range(3): print("first" * 2**18), logging.warning("x" * 2**20)
        """
    toy_source(tmp_path, files={"tests/test_toy.py": test})
    assert counts_of(supervised(tmp_path, ["tests"])) == {"passed": 1}


def test_tests_inside_the_package_run_whether_installed_or_not(tmp_path):
    files = {
        "toy/test_installed.py": "from . import VALUE\ndef test_it(): pass",
        "toy/tests/__init__.py": "",
        "toy/tests/helper.py": "from .. import VALUE",
        "toy/tests/test_source.py": "from .helper import VALUE\ndef test_it(): pass",
        "toy/qa/test_data.py": "def test_it(): open('toy/qa/cases.json').close()",
        "toy/qa/cases.json": "",
        "toy/checks/other.py": "def test_it(): pass",
        "toy/guide.rst": "",
        "pytest.ini": "[pytest]\npython_files = test_* checks/*.py\naddopts = --doctest-glob=*.rst",
    }
    toy_source(tmp_path, files=files)
    cell = supervised(tmp_path, ["toy"], forgotten=["tests", "qa", "checks", "*.rst"])
    assert cell.counts["passed"] == 3
    assert set(failures(cell)) == {"(collect toy/checks/other.py)", "(collect toy/guide.rst)"}


def peak_megabytes(folder, tests, megabytes):
    """The peak memory of the supervisor or of pytest, when each test prints that much and fails."""
    test = f"""
        import logging, pytest, sys
        @pytest.mark.parametrize("n", range({tests}))
        def test_it(n):
            for _ in range({megabytes * 20}):
                print("x" * 25_000, file=[sys.stdout, sys.stderr][n % 2])
                logging.warning("x" * 25_000 + str(n))
            assert n % 10
        """
    settings = "[pytest]\naddopts = --capture=tee-sys"
    toy_source(folder, files={"tests/test_toy.py": test, "pytest.ini": settings})
    code = f"""if True:
        import pathlib, resource, projects
        assert projects.supervised(pathlib.Path({str(folder)!r}), ["tests"]).verdict == "failed"
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
        print(*(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
        """
    env = {**NO_PLUGINS, "PYTHONPATH": f"{ROOT}:{ROOT}/tests"}
    said = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, check=True)
    return max(map(int, said.stdout.split())) / 1024


def test_ten_times_the_output_takes_no_more_memory(tmp_path):
    small = peak_megabytes(tmp_path / "small", 1, 20)
    assert peak_megabytes(tmp_path / "one", 1, 200) < 1.5 * small
    assert peak_megabytes(tmp_path / "many", 200, 1) < 1.5 * small


@pytest.mark.parametrize(
    ("tests", "copied"),
    [
        (["tests", "-k", "toy"], "conftest.py setup.py tests/test_toy.py"),
        (["--pyargs", "toy"], "conftest.py setup.py tests/test_toy.py"),
        (["toy/test_own.py"], "conftest.py setup.py tests/test_toy.py toy/test_own.py"),
        (["site/gpu"], "site/conftest.py site/gpu/test_site.py"),
    ],
)
def test_which_files_are_copied(tmp_path, tests, copied):
    toy_source(tmp_path, files={"conftest.py": "", "toy/test_own.py": ""})
    write_files(tmp_path, {"site/conftest.py": "", "site/gpu/test_site.py": ""})
    write_files(tmp_path, {"lib/python3/site-packages/toy/__init__.py": ""})
    (package,) = load_matrix(toy_matrix(tmp_path, tests=tests)).packages
    suite, work = gather_tests(package), tmp_path / "work"
    assert write_workdir(suite, tmp_path, work).arguments == ["--rootdir=.", *tests]
    files = [path for path in work.rglob("*.py") if not path.is_symlink()]
    assert sorted(str(path.relative_to(work)) for path in files) == copied.split()
