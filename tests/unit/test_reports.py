"""The comment, JUnit, the HTML page and compare."""

import html.parser
import json

import junitparser
import pytest
from markdown_it import MarkdownIt

from fp8build.matrix.load import load_matrix
from fp8build.report.comment import to_comment
from fp8build.report.html import to_html
from fp8build.report.junit import to_junit
from fp8build.results import BuildResult, CaseResult, CellResult, ExclusionResult, Gpu, Results
from fp8build.run.checkout import commit_of
from support import fp8build, new_shell, toy_matrix, toy_source, write_files

HOSTILE = "@all #1 </pre></details><script>x()</script> ``` \\| ![a](https://e.org/a) **b**"
HOSTILE += " \x1b\0\ud800\n# c\n~~~"


def cell(id="2.1@a100", *outcomes, **facts):
    tests = [CaseResult(id=f"t::{n}", outcome=one) for n, one in enumerate(outcomes or ["passed"])]
    return CellResult(**{"id": id, "tests": tests, **facts})


def run(*cells, **facts):
    results = Results(format=1, cells=list(cells), **facts)
    results.judge()
    return results


def hostile_run():
    test = CaseResult(id=HOSTILE, outcome="failed", message=HOSTILE, digests={HOSTILE: HOSTILE})
    facts = dict.fromkeys(["processor", "driver", "no_gpu", "error", "log_tail", "module"], HOSTILE)
    exclusion = ExclusionResult(tests=HOSTILE, reason=HOSTILE, expires=HOSTILE, state="active")
    cells = [
        cell(f"{HOSTILE}@{HOSTILE}", tests=[test], **facts),
        cell(build=BuildResult(status="failed", error=HOSTILE)),
    ]
    return run(*cells, package=HOSTILE, started=HOSTILE, exclusions=[exclusion])


def test_in_the_comment_foreign_text_is_only_ever_code():
    tokens = (
        MarkdownIt("commonmark")
        .enable("table")
        .parse(to_comment(hostile_run(), "north", None, 65536))
    )
    inline = [child for token in tokens for child in token.children or ()]
    prose = " ".join(child.content for child in inline if child.type == "text")
    assert not set("@#<!|`") & set(prose)
    assert {child.type for child in inline} <= {"text", "code_inline", "softbreak"}
    assert [token.type for token in tokens].count("table_open") == 3
    assert "html_block" not in {token.type for token in tokens}


def test_the_comment_has_only_allow_listed_facts():
    failure = CaseResult(
        id="t::a", outcome="failed", message="E  no /home/ada/data/x.pt on gpu17.hpc.example"
    )
    facts = {
        "host": "gpu17.hpc.example",
        "job": "987654",
        "module_file": "/apps/m.lua",
        "log": "/home/ada/log",
    }
    facts.update(processor="EPYC", driver="580.65", gpu=Gpu(name="A100", capability="8.0"))
    text = to_comment(
        run(cell(tests=[failure], log_tail="private", surprise="private", **facts)), "s", None, 9999
    )
    assert "E  no …/x.pt on (host)" in text
    assert "| `a100` | `EPYC` | `A100 (8.0)` | `580.65` |" in text
    assert not [word for word in ("ada", "gpu17", "987654", "/apps", "private") if word in text]


@pytest.mark.parametrize("limit", [4000, 65536])
def test_the_comment_fits_and_says_what_it_cut(limit):
    failing = [
        CaseResult(id=f"t::{'é' * 300}{n}", outcome="failed", message="€" * 5000)
        for n in range(900)
    ]
    cells = [
        cell(f"2.{n}@node{n % 3}", tests=failing, error="x\n" * 50, processor=f"p{n}")
        for n in range(300)
    ]
    text = to_comment(run(*cells, commit="a" * 40), "north", None, limit)
    assert len(text.encode()) <= limit
    listed = text.count(": failed in ")
    assert f"Cut to fit: {900 - listed} more failing tests" in text
    assert text.endswith("fp8build run\n```\n")


def test_the_page_has_no_markup_of_others_and_needs_no_other_file():
    tags, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed("".join(to_html(hostile_run())))
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in tags}
    assert [found["href"] for _, found in tags if "href" in found] == ["#cell-0", "#cell-1"]
    assert texts.count(HOSTILE) >= 4  # a test's id and message, the log, and the build's error


@pytest.mark.parametrize(
    ("results", "red"),
    [
        (run(cell("a@b", "passed", "skipped", "xfailed", "excluded")), 0),
        (run(cell("a@b", "failed", "flaky", "timeout", "crashed")), 4),
        (run(cell("a@b", "passed", "not-run")), 2),
        (run(cell("a@b", "skipped")), 1),
        (run(cell(capability="8.0")), 1),
        (run(cell(tests=[], build=BuildResult(status="failed"))), 1),
        (run(cell(), ended=False), 1),
        (run(), 1),
        (hostile_run(), 3),
    ],
)
def test_junit_is_red_unless_the_run_passed(results, red):
    suites = junitparser.JUnitXml.fromstring("".join(to_junit(results)).encode())
    assert sum(suite.failures + suite.errors for suite in suites) == red
    assert (
        sum(not case.is_passed and not case.is_skipped for suite in suites for case in suite) == red
    )


def test_compare(tmp_path):
    before = run(cell("a@n", "passed", "failed", "passed", driver="1.0"), cell("b@n"))
    after = run(cell("a@n", "passed", "passed", "skipped", "passed", driver="2.0"), cell("c@n"))
    before.cells[0].tests[0].digests, after.cells[0].tests[0].digests = {"cast": "1"}, {"cast": "2"}
    before.save(tmp_path / "a")
    after.save(tmp_path / "b")
    changes = json.loads(fp8build("compare", "a", "b", "--json", cwd=tmp_path, expect=1).stdout)
    assert [tuple(change.values()) for change in changes] == [
        ("a@n", "t::2", "passed", "skipped", True),
        ("a@n", "digest cast", "1", "2", True),
        ("b@n", "verdict", "passed", "absent", True),
        ("(run)", "verdict", "failed", "passed", False),
        ("a@n", "verdict", "failed", "passed", False),
        ("a@n", "Driver", "1.0", "2.0", False),
        ("a@n", "t::1", "failed", "passed", False),
        ("a@n", "t::3", "absent", "passed", False),
        ("c@n", "verdict", "absent", "passed", False),
    ]
    assert (
        "9 changes, 3 for the worse" in fp8build("compare", "a", "b", cwd=tmp_path, expect=1).stdout
    )
    assert fp8build("compare", "a", "a", cwd=tmp_path).stdout == "No change.\n"


def test_an_untracked_test_beside_the_matrix_is_no_commit_s(tmp_path):
    toy_source(tmp_path, "toy")
    entry = '[[pytorch]]\nfrom = "wheel"\nversion = "1.11.0"\npython = "3.10"'
    toy_matrix(tmp_path, entry, name="toy", tests=["checks"])
    write_files(tmp_path, {"checks/test_it.py": ""})
    new_shell(
        "git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a", cwd=tmp_path
    )
    write_files(tmp_path, {"notes": ""})
    assert not commit_of(load_matrix(tmp_path / "matrix.toml"))[1]
    write_files(tmp_path, {"checks/conftest.py": ""})
    assert commit_of(load_matrix(tmp_path / "matrix.toml"))[1]
