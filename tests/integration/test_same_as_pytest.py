"""A verdict is pytest's own or stricter, on generated suites and on published packages."""

import random
import shutil
import subprocess
import tarfile
import zipfile

import pytest

from fp8build.results import load_results
from projects import NO_PLUGINS, counts_in, counts_of, plain_pytest, supervised
from support import fp8build, toy_matrix, toy_source

HEADER = "import os, sys, unittest, warnings, pytest, toy\n"
CASE = "class Test{n}(unittest.TestCase):\n    def test_it(self):\n        for i in range(3):\n"
CASE += "            with self.subTest(i=i): "
HIDDEN_BY_A_SKIP = CASE + "self.skipTest('first') if i == 0 else self.fail()"
# Each passes or skips, unless the settings make it fail.
HARMLESS = [
    "def test_{n}(): assert toy.VALUE",
    "def test_{n}(): pytest.skip('inside')",
    "@pytest.mark.skip\ndef test_{n}(): pass",
    "@pytest.mark.skipif(True, reason='class')\nclass Test{n}:\n    def test_a(self): pass",
    "@pytest.fixture\ndef f{n}(): pytest.skip('fixture')\ndef test_{n}(f{n}): pass",
    "@unittest.skip('case')\nclass Test{n}(unittest.TestCase):\n    def test_a(self): pass",
    "@pytest.mark.xfail\ndef test_{n}(): assert False",
    "@pytest.mark.xfail\ndef test_{n}(): pass",
    "@pytest.mark.xfail(run=False)\ndef test_{n}(): pass",
    "def test_{n}(): pytest.xfail('inside')",
    "class Test{n}(unittest.TestCase):\n    @unittest.expectedFailure\n    def test_a(self): 1 / 0",
    "def test_{n}(): warnings.warn('old', DeprecationWarning)",
    "@pytest.mark.slow\ndef test_{n}(): pass",
    "def test_{n}(cache): assert open('tests/.data').read() == open('VERSION').read()",
    "@pytest.mark.parametrize('x', ['a::b', 'a b', '[', 'é', '\\n', '', 1, '1', 'x' * 300])\n"
    "def test_{n}(x): pass",
    "@pytest.mark.parametrize('x', [])\ndef test_{n}(x): pass",
    "def check_{n}():\n    '''>>> 1\n    1\n    '''",
    CASE + "pass",
    CASE + "i == 1 and self.skipTest('second')",
    CASE + "i == 1 and pytest.skip('second')",
]
HARMFUL = [
    "def test_{n}(): assert not toy.VALUE",
    "@pytest.mark.xfail(strict=True)\ndef test_{n}(): pass",
    "@pytest.mark.xfail(raises=KeyError)\ndef test_{n}(): 1 / 0",
    "@pytest.fixture\ndef f{n}(): 1 / 0\ndef test_{n}(f{n}): pass",
    "@pytest.fixture\ndef f{n}():\n    yield\n    1 / 0\ndef test_{n}(f{n}): pytest.skip()",
    "@pytest.fixture(scope='session')\ndef f{n}():\n    yield\n    1 / 0\ndef test_{n}(f{n}): pass",
    "class Test{n}(unittest.TestCase):\n    @unittest.expectedFailure\n    def test_a(self): pass",
    "def test_{n}(no_such_fixture): pass",
    "def test_{n}(): sys.exit(0)",
    "import no_such_module_{n}",
    CASE + "self.assertLess(i, 2)",
    CASE + "self.fail() if i == 0 else self.skipTest('later')",
    HIDDEN_BY_A_SKIP,
]
SETTINGS = [
    ("filterwarnings", "error::DeprecationWarning"),
    ("xfail_strict", "true"),
    ("python_functions", "test_* check_*"),
    ("empty_parameter_set_mark", "fail_at_collect"),
    *(("addopts", o) for o in ("-m 'not slow'", "--strict-markers", "--doctest-modules", "-x")),
    *(("addopts", o) for o in ("--runxfail", "--ff", "--import-mode=importlib")),
    ("addopts", "--deselect tests/test_0.py::test_0"),
]
CONFIG_FILES = {
    **dict.fromkeys(["pytest.ini", ".pytest.ini", "tox.ini", "tests/pytest.ini"], "pytest"),
    "setup.cfg": "tool:pytest",
    "pyproject.toml": "tool.pytest.ini_options",
}


def generate(folder, seed):
    """Write a project, and return whether a skipping subtest hides a failing one in it."""
    rng, files, numbers = random.Random(seed), {"VERSION": "1", "tests/.data": "1"}, iter(range(99))
    chosen = []
    for name in ("tests/test_0.py", "tests/sub/test_1.py", "shared/test_2.py"):
        parts = rng.sample(HARMLESS, 4) + rng.sample(HARMFUL, int(rng.random() < 0.15))
        if rng.random() < 0.1:
            parts = ["pytest.importorskip('no_such_module')"]
        chosen += parts
        files[name] = HEADER + "\n".join(part.format(n=next(numbers)) for part in parts) + "\n"
    name, section = rng.choice(sorted(CONFIG_FILES.items()))
    quote = '"' * name.endswith(".toml")
    settings = dict(rng.sample(SETTINGS, rng.randrange(3)))
    lines = [f"{key} = {quote}{value}{quote}\n" for key, value in settings.items()]
    files[name] = f"[{section}]\n{''.join(lines)}"
    if rng.random() < 0.5:
        files[rng.choice(["conftest.py", "tests/conftest.py"])] = "collect_ignore = ['sub']\n"
    source = toy_source(folder, files=files)
    (source / "tests/shared").symlink_to("../shared")
    if rng.random() < 0.5:
        shutil.make_archive(folder / "toy", "tar", folder, "src")
    return HIDDEN_BY_A_SKIP in chosen


@pytest.fixture(scope="module", params=["pinned", "newest"])
def env(request, prefix, tmp_path_factory):
    """The variables under which this Python has that pytest."""
    if request.param == "newest":
        return NO_PLUGINS
    folder = tmp_path_factory.mktemp("pinned")
    (wheel,) = prefix.glob("sources/f/fp8build-tools/**/pytest-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return {**NO_PLUGINS, "PYTHONPATH": str(folder)}


MANY = [pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 80)]


@pytest.mark.parametrize("seed", [*range(4), *MANY])
def test_a_generated_suite(env, seed, tmp_path):
    hides_a_failure = generate(tmp_path, seed)
    source = "toy.tar" if (tmp_path / "toy.tar").exists() else "src"
    cell = supervised(tmp_path, ["tests"], env=env, source=source)
    code, output = plain_pytest(tmp_path / "src", ["tests"], env)
    if code:
        assert cell.verdict != "passed", output
    elif not (hides_a_failure and cell.verdict == "failed"):
        assert (cell.verdict, counts_of(cell)) == ("passed", counts_in(output)), output


def test_a_subtest_that_skips_hides_no_failure(env, tmp_path):
    toy_source(tmp_path, files={"tests/test_it.py": HEADER + HIDDEN_BY_A_SKIP.format(n=0)})
    assert counts_of(supervised(tmp_path, ["tests"], env=env)) == {"passed": 1, "failed": 1}


@pytest.mark.parametrize("name", ["pytest.toml", "pyproject.toml"])
def test_settings_in_the_newest_form_are_never_ignored(env, name, tmp_path):
    section = "pytest" if name == "pytest.toml" else "tool.pytest"
    test = "import warnings\ndef test_it(): warnings.warn('old')"
    settings = f'[{section}]  # native\nfilterwarnings = ["error"]\n'
    toy_source(tmp_path, files={name: settings, "tests/test_toy.py": test})
    (failure,) = supervised(tmp_path, ["tests"], env=env).tests
    assert failure.outcome == "failed"
    assert ("pytest>=9" if "PYTHONPATH" in env else "UserWarning: old") in failure.message


PUBLISHED = {  # each with its folder of tests, and what its build and its tests need
    "toolz==1.0.0": ("toolz", [], []),
    "itsdangerous==2.2.0": ("tests", ["flit_core<4"], ["freezegun"]),
    "pluggy==1.5.0": ("testing", ["setuptools_scm"], []),
}


@pytest.mark.long
@pytest.mark.parametrize("release", PUBLISHED)
def test_a_published_package(lab, tmp_path, release):
    name, (tests, to_build, to_test) = release.partition("==")[0], PUBLISHED[release]
    keys = {"name": name, "source": f"pypi:{release}", "tests": [tests], "dependencies": to_build}
    toy_matrix(tmp_path, f'{lab.entry}name = "lab"\n', **keys, test_dependencies=to_test)
    fp8build("run", "--prefix", lab.prefix, "--run-dir", "run", cwd=tmp_path)
    (cell,) = load_results(tmp_path / "run").cells

    (sdist,) = lab.prefix.glob(f"sources/**/{name}-*.tar.gz")
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path, filter="data")
    (project,), bin = tmp_path.glob(f"{name}-*"), tmp_path / "venv/bin"
    subprocess.run([lab.env / "bin/python", "-m", "venv", bin.parent], check=True)
    subprocess.run([bin / "pip", "install", "pytest==8.4.2", *to_test, sdist], check=True)
    plain = subprocess.run([bin / "pytest", tests], cwd=project, capture_output=True, text=True)
    print(release, counts_of(cell))
    assert (plain.returncode, counts_in(plain.stdout)) == (0, counts_of(cell))
