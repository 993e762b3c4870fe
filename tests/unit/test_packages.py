"""Several packages in one matrix: their order, cells, recipes and digests."""

import pytest

from fp8build.host.prefix import Prefix
from fp8build.matrix import exclusions
from fp8build.matrix.load import load_matrix
from fp8build.recipes.generate import package_recipe
from fp8build.recipes.stacks import stacks_of
from fp8build.report import summary
from fp8build.results import CaseResult, CellId, CellResult, Results, load_results
from fp8build.util.errors import BadInput
from support import WHEEL_ENTRY, fp8build, several_packages, toy_source

STACK = {"app": {"requires": "Models"}, "models": {"requires": ["ops"]}, "ops": {}, "other": {}}


def load(folder, packages=STACK, rest=WHEEL_ENTRY, needs=()):
    """`needs` gives the requirement that each source declares."""
    for name in packages:
        needed = [dict(needs)[name]] if name in dict(needs) else []
        call = f"setup(name={name!r}, version='1.0', install_requires={needed})"
        toy_source(folder / name, name, {"setup.py": f"from setuptools import setup\n{call}\n"})
    return load_matrix(several_packages(folder, packages, rest))


def ids(cells):
    return [str(cell.id) for cell in cells]


def test_they_come_in_build_order_and_a_selection_takes_what_it_requires(tmp_path):
    matrix = load(tmp_path)
    names = [package.name for package in matrix.packages]
    assert names.index("ops") < names.index("models") < names.index("app")
    assert ids(matrix.cells) == [f"{name}:2.14.1@local" for name in names]
    assert ids(matrix.select(packages=["MODELS"])) == ["ops:2.14.1@local", "models:2.14.1@local"]
    with pytest.raises(BadInput, match="no cell for --package nope"):
        matrix.select(packages=["nope"])


def test_a_list_of_one_package_has_the_ids_of_a_single_one(tmp_path):
    assert ids(load(tmp_path, {"ops": {}}).cells) == ["2.14.1@local"]


def test_a_module_loads_those_that_it_requires_and_has_no_copy(tmp_path):
    matrix = load(tmp_path, needs={"app": "ops>=1"})
    stack = stacks_of(matrix, Prefix.at(tmp_path), matrix.select(packages=["app"]))[-1]
    recipe = package_recipe(stack)
    assert [module.name for module in recipe.dependencies][-2:] == ["ops", "models"]
    assert (stack.package_lock, recipe.wheels) == (None, ())


def test_a_required_package_of_the_wrong_version_is_refused(tmp_path):
    load(tmp_path, needs={"models": "ops>=2"})
    said = fp8build("recipes", "--offline", cwd=tmp_path, expect=1).stderr
    assert "The source needs ops>=2, and this entry has ops 1.0." in said


@pytest.mark.parametrize(
    ("packages", "needs", "message"),
    [
        (
            {**STACK, "ops": {"requires": "app"}},
            {},
            "app requires models, which requires ops, which requires app.",
        ),
        ({"a": {"requires": "a"}, "b": {}}, {}, "package.requires (entry 1): a requires a."),
        ({"a": {}, "b": {"requires": "c"}}, {}, "(entry 2): the matrix has no package c."),
        ({"a": {}, "A": {}}, {}, "package.name (entry 2): another module is called A."),
        ({"a": {}, "a-tests": {}}, {}, "another module is called a-tests."),
        ({"a": {}, "b": {"timeout": 0}}, {}, "package.timeout (entry 2): it must be greater"),
        ({"a_b": {}, "c": {}}, {"c": "A.B"}, 'which this matrix builds.\nWrite requires = ["a_b"]'),
        ({"a": {}, "b": {"dependencies": "a>1"}}, {}, 'Write requires = ["a"]'),
    ],
)
def test_a_mistake_is_named(tmp_path, packages, needs, message):
    with pytest.raises(BadInput) as caught:
        load(tmp_path, packages, needs=needs)
    assert message in str(caught.value)


def test_an_exclusion_may_be_for_one_package(tmp_path):
    rule = '[[exclusions]]\ntests = "*"\nreason = "slow"\nexpires = 2099-01-01\npackage = "{}"\n'
    matrix = load(tmp_path, rest=WHEEL_ENTRY + rule.format("OPS"))
    excluded = [cell for cell in matrix.cells if exclusions.may_apply(*matrix.exclusions, cell)]
    assert ids(excluded) == ["ops:2.14.1@local"]
    with pytest.raises(BadInput, match="there is no package nope"):
        load(tmp_path, rest=WHEEL_ENTRY + rule.format("nope"))


def test_digests_are_compared_within_a_package(tmp_path):
    def cell(package, node, value):
        test = CaseResult(id="t", outcome="passed", digests={"out": value})
        return CellResult(id=CellId("2.1.2", node, package), tests=[test])

    cells = [cell("a", "x", "1"), cell("a", "y", "1"), cell("b", "x", "2"), cell("b", "y", "3")]
    Results(format=1, cells=cells).save(tmp_path)
    results = load_results(tmp_path)
    assert [cell.id for cell in results.cells] == [cell.id for cell in cells]
    assert [cell.verdict for cell in results.cells] == ["passed", "passed", "failed", "failed"]
    assert list(summary.grid(results)[1]) == ["a:2.1.2", "b:2.1.2"]
