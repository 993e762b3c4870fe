"""What a source declares reaches its locks and its recipe, and the recipe checks the result."""

import json
import subprocess
import sys
from importlib import resources

import pytest

from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix.load import load_matrix
from fp8build.recipes.generate import package_recipe, portable_recipes
from fp8build.recipes.stacks import stacks_of
from fp8build.sources import pypi
from fp8build.sources.locks import PackageLock
from fp8build.store.sanity import SanityRecord, inputs_of
from fp8build.util.errors import BadInput, Failed
from fp8build.util.records import read_record, write_record
from support import SAMPLES, WHEEL_ENTRY, toy_matrix, toy_source, write_files

NEEDS = ["einops>=0.7", "torch", "sympy", "old; python_version < '3'"]
LINES = "".join(f"\n  {line}" for line in NEEDS)


def setup(arguments, before=""):
    return {"setup.py": f"{before}\nsetup(name='toy', version='1.0', {arguments})"}


def stack_of(folder, files=None, **package):
    toy_source(folder, files=files)
    return stacks_of(load_matrix(toy_matrix(folder, **package)), Prefix.at(folder / "prefix"))[0]


@pytest.fixture
def locked(monkeypatch):
    """Locks a stack with a mock of pip, which finds version 1.0 of whatever it is asked for."""

    def resolve(remote, version, asked, *_):
        lock = json.loads((SAMPLES / "lock-package-1.json").read_text())
        wheel = {"sha256": "0" * 64, "size": 1, "unpacked_size": 1, "imports": None}
        names = [name.split(">")[0].replace("-", "_") for name in asked if "==" not in name]
        wheels = [{**wheel, "filename": f"{name}-1.0-py3-none-any.whl"} for name in names]
        return PackageLock(**{**lock, "dependencies": asked, "wheels": wheels, "sdist": None})

    def lock(stack):
        stack.python_program = lambda tools: None
        stack.lock(HostTools(Prefix.at(stack.matrix.folder / "prefix")))
        return stack

    monkeypatch.setattr(pypi, "resolve", resolve)
    return lock


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": f"[project]\ndependencies = {json.dumps(NEEDS)}"},
        {
            "pyproject.toml": "tool.setuptools.dynamic.dependencies.file = ['needs.in']",
            "needs.in": LINES,
        },
        {"setup.cfg": f"[options]\ninstall_requires ={LINES}"},
        {"setup.cfg": "[options]\ninstall_requires = file: needs.in", "needs.in": LINES},
        {"PKG-INFO": "".join(f"Requires-Dist: {n}\n" for n in [*NEEDS, "x; extra == 'x'"])},
        setup(f"install_requires={NEEDS}"),
        setup("install_requires=NEEDS", f"NEEDS = {NEEDS}"),
        {
            **setup("install_requires=lines", "with open('requirements.txt') as f: lines = [*f]"),
            "requirements.txt": f"# ours\n--pre{LINES}  # why",
        },
    ],
)
def test_declared_dependencies_are_locked_unless_pytorch_brings_them(tmp_path, locked, files):
    stack = stack_of(tmp_path, files)
    assert not stack.is_locked
    assert [wheel.name for wheel in package_recipe(locked(stack)).wheels] == ["einops"]


def test_a_lock_of_the_matrix_s_dependencies_stays_while_it_has_the_declared(tmp_path, locked):
    locked(stack_of(tmp_path, dependencies=["einops"]))
    for needs, is_locked in (("einops>=0.7", True), ("einops>=2", False), ("other", False)):
        files = setup(f"install_requires=['{needs}']")
        assert stack_of(tmp_path, files, dependencies=["einops"]).is_locked == is_locked


def test_a_dependency_that_cannot_be_locked_is_named(tmp_path, locked):
    with pytest.raises(Failed, match=r"needs torch<2, and this entry has torch 2\.14\.1"):
        locked(stack_of(tmp_path, setup("install_requires=['torch<2']")))
    with pytest.raises(BadInput, match=r'(?s)needs far from an address.*dependencies = \["far"\]'):
        locked(stack_of(tmp_path, setup("install_requires=['far @ file:///far.whl']")))


def test_what_only_the_tests_or_the_check_need_compiles_nothing(tmp_path, locked):
    plain = stack_of(tmp_path)
    stack = locked(stack_of(tmp_path, test_dependencies=["pytest-mock"]))
    assert package_recipe(stack).text == package_recipe(plain).text
    assert plain.test_modules == [plain.test_tools]
    recipes = {recipe.module: recipe for recipe in portable_recipes(stack)}
    assert [wheel.name for wheel in recipes[stack.test_modules[1]].wheels] == ["pytest_mock"]

    checked = package_recipe(stack_of(tmp_path, imports=["toy.ops"], sanity=["true"]))
    assert "toy toy.ops" in checked.text
    assert inputs_of(checked) == inputs_of(package_recipe(plain))
    for change in ({"files": {"toy/more.py": ""}}, {"rest": "env.A = 1\n" + WHEEL_ENTRY}):
        assert inputs_of(package_recipe(stack_of(tmp_path, **change))) != inputs_of(checked)


@pytest.mark.parametrize(
    "files",
    [
        {"second/__init__.py": ""},
        setup("ext_modules=[CppExtension('toy_cpp', [])]"),
        setup("install_requires=compute()"),
        setup("**more"),
        {"setup.py": "setup(name='toy', version=compute())", "VERSION": "1.0"},
        {"pyproject.toml": "build-system.build-backend = 'other'"},
    ],
)
def test_a_source_that_leaves_a_doubt_is_checked(tmp_path, files):
    assert "local_check" not in package_recipe(stack_of(tmp_path)).text
    assert "local_check" in package_recipe(stack_of(tmp_path, files)).text


@pytest.mark.parametrize(
    ("metadata", "files", "imports", "said"),
    [
        ("1.0+cpu\nRequires-Dist: x; extra == 'x'", ["a.py", "tests/bad.py", "libv.so"], [], ""),
        ("1.0", ["a.py", "bad.py"], ["a"], ""),
        ("1.0", ["a.py", "space/bad/__init__.py"], [], "space.bad cannot be imported (NameError"),
        ("1.0", [], [], "nothing to import"),
        ("0.0.0", ["a.py"], [], "installed version 0.0.0, not 1.0"),
        ("1.0\nRequires-Dist: absent>1", ["a.py"], [], 'Add "absent>1" to dependencies'),
    ],
)
def test_the_check_of_an_installed_package(tmp_path, metadata, files, imports, said):
    installed = {name: "oops" if "bad" in name else "# fine" for name in files}
    installed["toy-1.dist-info/METADATA"] = f"Name: toy\nVersion: {metadata}\n"
    installed["toy-1.dist-info/RECORD"] = "".join(f"{name},,\n" for name in files)
    site = write_files(tmp_path / "lib/python3/site-packages", {**installed, "torch.py": ""})
    script = resources.files("fp8build.recipes") / "templates/check_package.py.txt"
    command = [sys.executable, script, tmp_path, "1.0", "toy", *imports]
    result = subprocess.run(command, env={"PYTHONPATH": site}, capture_output=True, text=True)
    assert (result.returncode, said in result.stderr) == (bool(said), True), result.stderr


def test_a_sanity_record_of_format_1_opens_whole(tmp_path):
    write_record(tmp_path / "again", read_record(SAMPLES / "sanity-1.json", SanityRecord))
    assert (tmp_path / "again").read_text() == (SAMPLES / "sanity-1.json").read_text().strip()
