"""Verdicts, stored runs and their Markdown. The GPUs here are made-up records."""

import json

import pytest
from markdown_it import MarkdownIt

from fp8build.host.prefix import Prefix
from fp8build.report.comment import to_comment
from fp8build.report.markdown import to_markdown
from fp8build.results import Results, load_results
from fp8build.run.rundir import RunDir
from fp8build.util.errors import BadInput
from support import SAMPLES, fp8build

SAMPLE = SAMPLES / "results-1.json"
H100 = {"name": "H100", "capability": "9.0", "tests_passed": 1}


def cell(*outcomes, digest=None, **fields):
    digests = {"d": digest} if digest else {}
    tests = [{"id": f"t{i}", "outcome": o, "digests": digests} for i, o in enumerate(outcomes)]
    return {"id": "a@n", "tests": tests, **fields}


def judged(*cells, **fields):
    results = Results(format=1, cells=list(cells), **fields)
    results.judge()
    return results


@pytest.mark.parametrize(
    ("one", "verdict"),
    [
        (cell("passed", "skipped", "xfailed", "excluded"), "passed"),
        *((cell("passed", bad), "failed") for bad in ("failed", "timeout", "crashed", "flaky")),
        (cell("failed", "not-run", ended=False), "failed"),
        (cell("passed", "not-run"), "incomplete"),
        (cell("skipped", "xfailed"), "incomplete"),
        (cell(), "incomplete"),
        (cell("passed", ended=False), "incomplete"),
        (cell(build={"status": "failed"}), "failed"),
        (cell(build={"status": "not-run"}), "incomplete"),
        (cell("passed", capability="9.0", gpu=H100), "passed"),
        (cell("passed", capability="9.0"), "incomplete"),
        (cell("passed", capability="8.0", gpu=H100), "incomplete"),
        (cell("passed", capability="9.0", gpu={**H100, "tests_passed": 0}), "incomplete"),
    ],
)
def test_the_verdict_of_a_cell(one, verdict):
    assert judged(one).verdict == verdict
    assert judged(cell("passed"), one).cells[0].verdict == "passed"


def test_a_run_without_cells_or_end_is_incomplete():
    assert judged().verdict == "incomplete"
    assert judged(cell("passed"), ended=False).verdict == "incomplete"


def test_digests_that_differ_fail_the_cells_that_have_them():
    results = judged(cell("passed", digest="1"), cell("passed", digest="2"), cell("passed"))
    assert [one.verdict for one in results.cells] == ["failed", "failed", "passed"]
    assert "Digest `d` differs" in to_markdown(results)
    assert judged(cell("passed", digest="1"), cell("passed", digest="1")).verdict == "passed"


def test_results_of_format_1_open_whole():
    stored = json.loads(SAMPLE.read_text())
    assert json.loads(fp8build("report", SAMPLE, "--format", "json", expect=1).stdout) == stored
    report = fp8build("report", SAMPLE, expect=1).stdout
    assert "| 2.14.1@example | passed | 1 passed, 1 skipped | Example GPU (9.0) |" in report
    assert "No GPU ran in 1.11.0@local." in report
    assert "toy.cpp:1:1: error: expected declaration" in report
    assert "run/build/toy.log" in report


@pytest.mark.parametrize(
    ("stored", "outcome", "verdict"),
    [("passed", "crashed", "failed"), ("incomplete", "passed", "incomplete")],
)
def test_a_stored_verdict_is_never_improved_or_believed(tmp_path, stored, outcome, verdict):
    document = {"format": 1, "verdict": stored, "cells": [cell(outcome, verdict=stored)]}
    (tmp_path / "results.json").write_text(json.dumps(document))
    assert load_results(tmp_path).verdict == verdict


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ('{"format": 1, "cel', "not JSON"),
        ("[]", "the whole file: Input should be"),
        ('{"format": 2}', "Upgrade fp8build"),
        (json.dumps({"format": 1, "cells": [cell("fine")]}), "cells.0.tests.0.outcome"),
    ],
)
def test_unreadable_results(tmp_path, text, cause):
    if text:
        (tmp_path / "results.json").write_text(text)
    assert cause in fp8build("report", tmp_path, expect=2).stderr


def test_50_failures_are_reported_as_50():
    report = to_markdown(judged(cell(*["failed"] * 50)))
    assert "| 50 failed |" in report
    assert all(f"failed: `t{number}`" in report for number in range(50))


def test_text_from_tests_stays_text():
    nasty = "<img src=x> | `a` ``` **b** _c_ [d](e) &amp; \\\n```\n# f"
    tests = [
        {"id": nasty, "outcome": outcome, "message": nasty, "digests": {nasty: outcome + nasty}}
        for outcome in ("failed", "skipped")
    ]
    results = judged({"id": nasty, "tests": tests, "no_gpu": nasty, "log": nasty}, package=nasty)
    html = MarkdownIt("commonmark").enable("table").render(to_markdown(results))
    for tag in ("<img", "<strong", "<em>", "<a "):
        assert tag not in html
    assert (html.count("<h1>"), html.count("<td>")) == (1, 5)
    assert "<td>&lt;img src=x&gt; | `a` ``` **b** _c_ [d](e) &amp;amp; \\ ``` # f</td>" in html


def test_a_run_folder_loses_nothing(tmp_path):
    prefix, folder = Prefix.at(tmp_path), tmp_path / "run"
    RunDir(folder, prefix).save(judged(cell("failed")))
    RunDir(folder, prefix).save(judged(cell("passed")))
    (earlier,) = (folder / "earlier").iterdir()
    assert [load_results(run).verdict for run in (earlier, folder)] == ["failed", "passed"]
    (tmp_path / "build").mkdir()
    with pytest.raises(BadInput, match="build is not from a run"):
        RunDir(tmp_path, prefix)


def test_a_run_that_cannot_start_does_not_leave_the_old_verdict(tmp_path):
    RunDir(tmp_path / "run", Prefix.at(tmp_path)).save(judged(cell("passed")))
    fp8build("run", "--run-dir", "run", cwd=tmp_path, expect=2)
    fp8build("report", "run", "--prefix", "unused", cwd=tmp_path, expect=2)


def test_only_digests_that_two_cells_have_count_as_compared():
    report = to_markdown(judged(cell("passed", digest="1"), cell("passed")))
    assert "agree" not in report
    assert "no other confirms them" in report


@pytest.mark.parametrize("depth", [40, 100_000])
def test_results_that_are_nested_too_deep(tmp_path, depth):
    text = f'{{"format": 1, "cells": [], "more": {"[" * depth}{"]" * depth}}}'
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(BadInput, match=r"results\.json: .* limit of 32 levels"):
        load_results(tmp_path)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("g++ -I/projects/x/include -isystem/projects/y/z", "g++ -I…/include -isystem…/z"),
        ("PATH=/usr/lib:/projects/x/lib", "PATH=…/lib:…/lib"),
        ("-Wl,-rpath,/projects/x/lib file:///projects/x/a.whl", "-Wl,-rpath,…/lib file:…/a.whl"),
        ("\x1b[K/projects/x/a.cpp t[cpu-/projects/x/w.pt]", "…/a.cpp t[cpu-…/w.pt]"),
        ("sqlite:////projects/x/db", "sqlite:…/db"),
        ("../../projects/x/a.py:3 ~/projects/b.py", "…/a.py:3 …/b.py"),
        (r"'in\n/projects/x/a.py'", r"'in\n…/a.py'"),
        ("https://example.org/a/b tests/sub/test_a.py 1/2/3", None),
    ],
)
def test_a_comment_leaves_out_the_site_s_folders(text, shown):
    results = judged({"id": "a@n", "tests": [{"id": "t", "outcome": "failed", "message": text}]})
    assert f"\n{shown or text}\n" in to_comment(results, "site", None, 10_000)
