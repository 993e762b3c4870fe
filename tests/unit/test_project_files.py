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
        def test_data(): pathlib.Path(toy.core.__file__).with_name("table.csv").read_text()
        """
    files = {f"{package}/{name}": "" for name in ("core.py", "sub/more.py", "table.csv")}
    files[f"{tests}/test_it.py"] = test
    write_files(tmp_path / "src", {**files, "setup.py": "", f"{package}/../conftest.py": ""})
    cell = supervised(tmp_path, [tests], package=package, forgotten=["sub", "*.csv", "tests"])
    assert counts_of(cell) == {"passed": 1, "failed": 2}


def test_a_package_of_the_source_that_the_module_needs_and_lacks(tmp_path):
    files = {
        "conftest.py": "",
        "toy_extra.py": "",
        "toy/__init__.py": "import toy_extra\nVALUE = 1",
    }
    toy_source(tmp_path, files=files)
    assert list(failures(supervised(tmp_path, ["tests"]))) == ["(import toy_extra)"]


def test_tests_inside_the_package_run_whether_installed_or_not(tmp_path):
    files = {
        "toy/test_installed.py": "from . import VALUE\ndef test_it(): pass",
        "toy/tests/__init__.py": "",
        "toy/tests/helper.py": "from .. import VALUE",
        "toy/tests/test_source.py": "from .helper import VALUE\ndef test_it(): pass",
        "toy/check_other.py": "def test_it(): pass",
        "pytest.ini": "[pytest]\npython_files = test_*.py check_*.py",
    }
    toy_source(tmp_path, files=files)
    cell = supervised(tmp_path, ["toy"], forgotten=["tests", "check_*"])
    assert (cell.counts["passed"], list(failures(cell))) == (2, ["toy/check_other.py"])


def peak_megabytes(folder, tests, megabytes):
    """The peak memory of the supervisor or of pytest, when each test prints that much and fails."""
    test = f"""
        import pytest, sys
        @pytest.mark.parametrize("n", range({tests}))
        def test_it(n):
            for _ in range({megabytes * 20}):
                print("x" * 50_000, file=[sys.stdout, sys.stderr][n % 2])
            assert n % 10
        """
    toy_source(folder, files={"tests/test_toy.py": test})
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
    suite, work = gather_tests(load_matrix(toy_matrix(tmp_path, tests=tests))), tmp_path / "work"
    assert write_workdir(suite, tmp_path, work).arguments == ["--rootdir=.", *tests]
    files = [path for path in work.rglob("*.py") if not path.is_symlink()]
    assert sorted(str(path.relative_to(work)) for path in files) == copied.split()
