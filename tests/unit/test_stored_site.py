"""An install prefix and a run folder of format 1, as 9047ba8 wrote them.

tests/samples/site-1 holds their records, modules and recipes, but none of the installed software.
The run had one cell on this host, and one that Slurm built and tested in a prefix of its own.
"""

import json
import os
import shutil
from dataclasses import replace

import pytest

from fp8build.build.builder import BuildSpec, StagedBuilds
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import Tool
from fp8build.host.tools import HostTools
from fp8build.jobs.job import Submission
from fp8build.matrix.load import load_matrix
from fp8build.recipes.render import Recipe
from fp8build.results import CellResult
from fp8build.run.plan import Plan
from fp8build.run.rundir import RunState
from fp8build.store.builds import BuildRecord, BuildStore
from fp8build.store.installed import find_current
from fp8build.store.prune import prune
from fp8build.testing.spec import CellSpec
from fp8build.util.errors import BadInput
from fp8build.util.records import fingerprint, read_record, write_record
from support import SAMPLES, fp8build, toy_matrix, toy_source, write_files

RECORDS = {
    "prefix/fp8build/builds/*/*/*/build.json": BuildRecord,
    "prefix/fp8build/host/*.json": Tool,
    "run/run.json": RunState,
    "run/trees/*/order.json": BuildSpec,
    "run/trees/*/result.json": StagedBuilds,
    "run/cells/*/order.json": CellSpec,
    "run/cells/*/progress.json": CellResult,
    "run/cells/*/result.json": CellResult,
    "run/*/*/ticket.json": Submission,
}
NAMES = ["GCC", "Python", "PyTorch", "fp8build-tools", "toy"]  # in build order


@pytest.fixture
def site(tmp_path):
    sample = SAMPLES / "site-1"
    for path in filter(os.path.isfile, sample.rglob("*")):
        copy = tmp_path / path.relative_to(sample)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(path.read_text().replace("@SITE@", str(tmp_path)))
    for name, time in json.loads((sample / "mtimes.json").read_text()).items():
        os.utime(tmp_path / name, (time, time))
    return tmp_path


@pytest.fixture
def store(site):
    return BuildStore(Prefix.at(site / "prefix"))


def recipes_of(store):
    records = {build.record.module.name: build.record for build in store.builds()}
    return [
        Recipe(
            record.module,
            next(record.root.glob("easybuild/*.eb")).read_text(),
            tuple(dependency.module for dependency in record.against),
        )
        for record in map(records.get, NAMES)
    ]


def without_new_keys(written, stored):
    """Optional keys that are empty say nothing that the stored record does not."""
    if not isinstance(written, dict):
        return written
    own = {key: value for key, value in written.items() if value or key in stored}
    return {key: without_new_keys(value, stored.get(key, {})) for key, value in own.items()}


@pytest.mark.parametrize("pattern", RECORDS)
def test_each_record_opens_whole_and_is_written_the_same(site, pattern):
    paths = list(site.glob(pattern))
    assert paths
    for path in paths:
        stored = {**json.loads(path.read_text()), "format": 1}
        if stored.pop("sbatch", None):  # a job's options, which its node in the matrix has
            stored["scheduler"] = "sbatch"
        write_record(site / "again.json", read_record(path, RECORDS[pattern]))
        assert without_new_keys(json.loads((site / "again.json").read_text()), stored) == stored


def test_its_modules_are_current_and_survive_pruning(site, store):
    recipes = recipes_of(store)
    assert prune(Prefix.at(site / "prefix"), 0) == []
    published = {recipe.module: store.published(recipe.module) for recipe in recipes}
    assert find_current(store, recipes) == published


@pytest.mark.parametrize(
    ("old", "new", "current"),
    [("Change matrix.toml", "Edit the matrix", NAMES), ("'lang'", "'devel'", ["GCC"])],
)
def test_a_changed_value_forces_a_rebuild_and_a_comment_does_not(store, old, new, current):
    gcc, python, *rest = recipes_of(store)
    assert old in python.text
    found = find_current(store, [gcc, replace(python, text=python.text.replace(old, new)), *rest])
    assert [module.name for module in found] == current


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "not JSON"), ("{}", "module: Field required"), ('{"format": 2}', "Upgrade fp8build")],
)
def test_a_broken_record_is_not_taken_for_absent(site, store, text, cause):
    (path,) = site.glob("prefix/fp8build/builds/toy/*/*/build.json")
    path.write_text(text)
    with pytest.raises(BadInput, match=f"(?s){path}: .*{cause}"):
        prune(Prefix.at(site / "prefix"), 0)
    assert sorted(os.listdir(site / "prefix/software")) == sorted(NAMES)


@pytest.mark.parametrize("interrupted", [False, True])
def test_its_run_is_reported(site, interrupted):
    stored = json.loads((site / "run/results.json").read_text())
    if interrupted:  # so that the cells' own files must tell
        cells = [{**cell, "ended": False, "tests": []} for cell in stored["cells"]]
        (site / "run/results.json").write_text(
            json.dumps({**stored, "ended": False, "cells": cells})
        )
        (site / "run/cells/lab@a100/result.json").unlink()
    report = json.loads(fp8build("report", site / "run", "--format", "json", expect=1).stdout)
    assert [cell["tests"] for cell in report["cells"]] == [c["tests"] for c in stored["cells"]]
    assert (report == stored) != interrupted


def test_status_says_unknown_for_what_it_did_not_record(site):
    def toy():
        said = fp8build("status", "--json", "--prefix", site / "prefix", cwd=site).stdout
        first, *others = json.loads(said)["modules"]
        assert len(others) == 4
        assert first["root"] == str(site / "prefix/software/toy/1.0-PyTorch-1.13.0-lab")
        assert (first["revision"], first["published"]) == ("unknown", "unknown")
        return first

    assert (toy()["verdict"], toy()["nodes"]) == ("unknown", [])  # the run had a --run-dir
    shutil.copytree(site / "run", site / "prefix/fp8build/runs/20261229-184500")
    stored = json.loads((site / "run/results.json").read_text())
    (test,) = toy()["nodes"]
    assert (test["node"], test["date"]) == ("local", stored["started"])
    assert test["verdict"] == toy()["verdict"] == stored["cells"][0]["verdict"]
    said = fp8build("rollback", "toy", "--prefix", site / "prefix", cwd=site, expect=1).stderr
    assert "no build or version before toy/1.0" in said


def test_a_run_s_identity_follows_its_inputs_alone(tmp_path):
    def identity(**options):
        matrix = load_matrix(tmp_path / "matrix.toml")
        return Plan(
            "run", HostTools(Prefix.at(tmp_path)), matrix, matrix.cells, **options
        ).checksum()

    toy_source(tmp_path)
    toy_matrix(tmp_path)
    first = identity()
    assert identity(eb_arguments=[]) == identity(site="north") == first
    others = {identity(eb_arguments=["--rebuild"]), identity(bench=True)}
    write_files(tmp_path, {"src/tests/test_toy.py": ""})
    assert len({first, identity(), *others}) == 4
    assert fingerprint({"b": (1,), "a": None}) == fingerprint({"a": None, "b": [1]})
