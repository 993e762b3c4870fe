"""Reading the ratios that a package's benchmark command prints."""

import json
import shlex

import pytest

from fp8build.testing.bench import run_bench
from fp8build.util.process import clean_environment
from lab import is_gone
from support import ROOT

SAMPLE = ROOT / "tests/samples/bench-1.json"


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ("echo out of luck >&2; exit 7", "code 7\nout of luck"),
        ("echo fast", "Invalid JSON"),
        ("echo '{}'", "ratios: Field required"),
        ("""echo '{"ratios": {}}'""", "at least 1 item"),
        ("""echo '{"ratios": {"a": "2"}}'""", "a: Input should be a valid number"),
        ("""echo '{"ratios": {"a": NaN}}'""", "a: Input should be a finite number"),
    ],
)
def test_a_benchmark_without_ratios_says_why(tmp_path, command, why):
    result = run_bench(command, clean_environment(), tmp_path, 60)
    assert not result.ratios
    assert why in result.error


def test_a_benchmark_that_hangs_is_ended(tmp_path):
    result = run_bench("sleep 600 & echo $! > pid; wait", clean_environment(), tmp_path, 2)
    assert "bench_timeout" in result.error
    assert is_gone((tmp_path / "work/pid").read_text())


def test_the_stored_format_is_read(tmp_path):
    result = run_bench(f"cat {shlex.quote(str(SAMPLE))}", clean_environment(), tmp_path, 60)
    assert result.ratios == json.loads(SAMPLE.read_text())["ratios"] != {}
