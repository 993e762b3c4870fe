"""What `make sweep` concludes from its findings. The sweep itself takes too long for CI."""

from fp8build.host.prefix import Prefix
from fp8build.host.torch_releases import KNOWN
from fp8build.matrix.load import load_matrix
from fp8build.recipes.stacks import stacks_of
from fp8build.results import BuildResult, CaseResult, CellResult
from fp8build.util.errors import Failed
from support import ROOT
from sweep import table
from sweep.ledger import Finding, Ledger, Step

SWEEP = load_matrix(ROOT / "ci/sweep/matrix.toml")


def finding(release, digest):
    (entry,) = (entry for entry in SWEEP.entries if entry.id == release)
    cell = CellResult(id=release, verdict="passed", module=str(SWEEP.packages[0].module(entry)))
    cell.build = BuildResult(status="built")
    cell.tests = [CaseResult(id="t", outcome="passed", digests={"cast": digest})]
    return Finding(cell=cell)


def test_every_minor_release_has_an_entry_and_a_lock(tmp_path):
    minors = {release.rpartition(".")[0] for release in KNOWN} - {"1.9", "1.10"}
    assert {entry.release.rpartition(".")[0] for entry in SWEEP.entries} == minors
    assert all(stack.is_locked for stack in stacks_of(SWEEP, Prefix.at(tmp_path)))


def test_only_what_has_passed_on_the_same_inputs_is_skipped(tmp_path):
    calls = []

    def run():
        calls.append(None)
        if len(calls) == 1:
            raise Failed("at first")
        return Finding()

    errors = [Ledger(tmp_path).take(Step("releases", "x", inputs, run)).error for inputs in "aaab"]
    assert (errors, len(calls)) == (["at first", None, None, None], 3)


def test_the_table_claims_no_more_than_has_run(tmp_path):
    findings = {"1.11.0": finding("1.11.0", "a"), "2.7.1": finding("2.7.1", "b")}
    text = table.tables(stacks_of(SWEEP, Prefix.at(tmp_path)), findings)
    assert "2 of 18 releases passed.\n1 digests differ" in text
    assert "| 2.6.0 | conda, CPU | 3.11 | CPU | no | not run | no |" in text


def test_one_release_does_not_agree_with_itself():
    findings = {"1.11.0": finding("1.11.0", "a"), "aarch64": Finding()}
    assert "No digests were compared" in table.agreement(findings)
    findings["2.7.1"] = finding("2.7.1", "a")
    assert "all 2 tested releases give agree" in table.agreement(findings)
