"""What status and history say of recorded runs. Mock module files stand in for eb's."""

import json
import os
import socket
from xml.etree import ElementTree

import pytest

from fp8build.host import cuda
from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.report.html import to_html
from fp8build.report.junit import to_junit
from fp8build.report.markdown import to_markdown
from fp8build.report.terminal import print_results
from fp8build.results import BuildResult, CaseResult, CellId, CellResult, Results
from fp8build.run import records
from fp8build.store.builds import BuildStore
from fp8build.store.ledger import Publication
from fp8build.store.publish import StagedBuild, publish
from fp8build.store.status import status_of
from fp8build.store.switch import Pending
from fp8build.store.tested import LastTest, RunRecord
from fp8build.util.records import read_record, write_record
from support import SAMPLES, write_files

TORCH, OPS = Module("PyTorch", "2.1.2"), Module("ops", "1.0", "-PyTorch-2.1.2")


class Site:
    def __init__(self, folder):
        self.prefix, self.torch_file, self._day = Prefix.at(folder), folder / "version.py", 0
        self.torch_file.touch()
        self.stack = [torch := self.install(TORCH), self.install(OPS, torch)]

    def install(self, module, *below, published=True):
        build = (store := BuildStore(self.prefix)).begin(module, below)
        write_files(build.file.parent, {build.file.name: f'local root = "{build.record.root}"\n'})
        build.record.finished = True
        build.save()
        live = list(filter(None, [store.published(module)]))
        staged = StagedBuild(result=BuildResult(status="built"), live_before=live)
        staged.installations = [build.installation] * published
        publish(self.prefix, {"": staged}, {})
        return build.installation

    def run(self, outcome="passed", stack=None, node="a100", **facts):
        self._day += 1
        tests = [CaseResult(id="t", outcome=outcome)]
        cell = CellResult(id=CellId("2.1.2", node), tests=tests, **facts)
        results = Results(format=1, started=f"2027-01-{self._day:02}T02:00:00+01:00", cells=[cell])
        results.judge()
        own = records.TestedCell(cell, OPS, stack or self.stack, [self.torch_file])
        records.record_run(self.prefix, results, self.prefix.root, [own])
        return results

    def status(self):
        return status_of(self.prefix)[0]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_the_verdict_is_that_of_the_published_build_s_last_tests(site):
    assert site.status().verdict == "untested"
    site.run()
    site.run("failed", [site.install(OPS, published=False)])
    site.run(reused=True)
    site.run("not-run", ended=False)  # as after Ctrl-C
    assert (site.status().verdict, site.status().nodes[0].date[:10]) == ("passed", "2027-01-01")
    site.run("failed", node="h100", ended=False)
    assert [node.verdict for node in site.status().nodes] == ["passed", "failed"]
    assert site.status().verdict == "failed"
    site.install(OPS)
    assert site.status().verdict == "untested"


def test_it_names_what_has_changed_since_the_test(site):
    site.run(driver="550.54", host="gpu1")
    assert site.status().nodes[0].changed == []
    site.install(TORCH)
    os.utime(site.torch_file, (0, 0))
    site.run(stack=[site.install(OPS, published=False)], driver="580.65", host="gpu2")
    changed = ["PyTorch/2.1.2", "the environment's torch", "driver 550.54 to 580.65"]
    assert site.status().nodes[0].changed == changed


def test_this_host_s_driver_is_asked_for(site, monkeypatch):
    site.run(driver="550.54", host=socket.gethostname())
    monkeypatch.setattr(cuda, "driver", lambda: "580.65")  # a mock
    assert site.status().nodes[0].changed == ["driver 550.54 to 580.65"]


def test_every_report_has_its_date(site, capsys):
    print_results(results := site.run())
    for text in (to_markdown(results), "".join(to_html(results)), capsys.readouterr().out):
        assert "2027-01-01T02:00:00+01:00" in text
    (suite,) = ElementTree.fromstring("".join(to_junit(results)))
    assert suite.get("timestamp") == "2027-01-01T02:00:00"


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("publication", Publication),
        ("run", RunRecord),
        ("last-test", LastTest),
        ("pending", Pending),
    ],
)
def test_a_record_of_format_1_opens_whole(tmp_path, name, model):
    sample = SAMPLES / f"history-1/{name}.json"
    write_record(tmp_path / name, read_record(sample, model))
    assert json.loads((tmp_path / name).read_text()) == json.loads(sample.read_text())
