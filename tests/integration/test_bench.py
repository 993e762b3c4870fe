"""run --bench, and the benchmarks that come with fp8ext. No test here looks at a speed."""

import json
import shlex
from xml.etree import ElementTree

from fp8build.report.comment import to_comment
from fp8build.report.html import to_html
from fp8build.report.markdown import to_markdown
from fp8build.results import load_results
from lab import cells
from support import ROOT

SAMPLE = ROOT / "tests/samples/bench-1.json"
SMALL = "--size 128 --lengths 32 --heads 2 --dim 16 --rounds 3"


def test_ratios_reach_every_report_as_text(lab, tmp_path):
    secret, name = "ghp_" + "a1" * 18, "<b>@all|"
    printed = (
        f"import benched, json; print(json.dumps(dict(ratios={{{name!r}: .25, {secret!r}: 3}})))"
    )
    lab.project(tmp_path, "benched")
    assert "package.bench" in lab.run(tmp_path, "run", "--bench", expect=2).stderr

    lab.project(tmp_path, "benched", bench=f"python -c {shlex.quote(printed)}")
    assert "0.25" in lab.run(tmp_path, "run", "--bench").stdout  # slow, and it still passes
    assert cells(tmp_path)[0]["bench"]["ratios"] == {name: 0.25, "***": 3}
    results = load_results(tmp_path / "run")
    assert "| \\<b\\>\\@all\\| | 0.25 |" in to_markdown(results)
    assert "| `<b>@all\\|` | 0.25 |" in to_comment(results, "site", None, 60000)
    assert "<td>&lt;b&gt;@all|</td><td>0.25</td>" in "".join(to_html(results))

    lab.project(tmp_path, "benched", bench="false")
    assert "gave no ratios" in lab.run(tmp_path, "test", "--bench", expect=3).stdout


def bench(release, folder, arguments, **options):
    return release.shell(f"python -m fp8ext.bench {arguments}", cwd=folder, **options)


def test_every_group_runs_and_names_the_peers_that_cannot(oldest, tmp_path):
    said = bench(oldest, tmp_path, f"{SMALL} --json out.json --chart out.svg")
    assert "Left out torchao: torchao is not installed." in said
    assert "it failed" not in said
    document, sample = (json.loads(path.read_text()) for path in (tmp_path / "out.json", SAMPLE))
    assert document.keys() >= sample.keys()
    assert document["cases"][0].keys() >= sample["cases"][0].keys()
    outcomes = {(one["side"], one["measure"]): one["outcome"] for one in document["targets"]}
    assert outcomes["scale update", "kernel calls"] == "met"
    assert outcomes["rowwise weights, 1 token", "memory"] == "met"
    assert outcomes["block without fuse", "input casts"] == "met"
    assert outcomes["dequantize", "speed"] == "unmeasured"  # there is no torch.compile in 1.11
    labels = {text.text for text in ElementTree.parse(tmp_path / "out.svg").findall(".//{*}text")}
    assert labels > document["ratios"].keys() > {"linear, delayed / float32"}


def test_memory_grows_in_proportion(oldest, tmp_path):
    said = bench(
        oldest, tmp_path, f"casts linear weights attention {SMALL} --growth --json - 2>log"
    )
    growths = [one["memory"] for one in json.loads(said)["growth"]]
    assert len(growths) == 20
    assert growths.count(None) == 1  # the cast into a given result takes none
    assert max(filter(None, growths)) < 10.5


def test_a_peer_with_other_bytes_stops_the_benchmark(newest, tmp_path):
    code = f"""
from fp8ext.bench import casts
from fp8ext.bench.__main__ import main
arguments = "casts --peers eager {SMALL}".split()
assert main(arguments) == 0
casts._scale = lambda amax: 447 / amax.float()
assert main(arguments) == 1
"""
    assert "cast by 128 x 128" in newest.python(code)
