"""The installed suite's tests with transformers, PEFT and torchao, which the modules lack."""

import re
import subprocess

import pytest

from support import ROOT

# The sample is the export of this model, and never changes.
CHECK_FORMAT_2 = """
import sys
import fp8ext
from fp8ext.testing.models import assert_same_state, filled
from fp8ext.testing.test_peers_exports import converted, tiny

_, plain = converted(filled(tiny("Mixtral", hidden=16, inner=16)))
loaded = fp8ext.load_pretrained(sys.argv[1])
count = len(fp8ext.stats(loaded).layers)
assert_same_state(fp8ext.revert(loaded), plain)
print(count, "FP8 weights")
"""


@pytest.mark.long
def test_the_suite_passes_with_its_peers(newest, tmp_path):
    subprocess.run(["make", "-s", "peers", f"PREFIX={newest.prefix}"], cwd=ROOT, check=True)
    pytest = f"{newest.prefix}/venvs/peers/bin/python -m pytest -q -p no:cacheprovider"
    files = sorted(ROOT.glob("extension/fp8ext/testing/test_peers*.py"))
    modules = " ".join(f"fp8ext.testing.{file.stem}" for file in files)
    command = f"{pytest} -rA --pyargs {modules} -k 'not cuda'"
    output = newest.shell(command, tools=True, cwd=tmp_path)
    source = "".join(file.read_text() for file in files)
    assert "skipped" not in output.splitlines()[-1]
    passed = set(re.findall(r"(?m)^PASSED \S*::(\w+)", output))
    assert passed == set(re.findall(r"(?m)^def (test_\w+)", source))


@pytest.mark.long
def test_an_export_of_format_2_opens(newest, tmp_path):
    subprocess.run(["make", "-s", "peers", f"PREFIX={newest.prefix}"], cwd=ROOT, check=True)
    (tmp_path / "check.py").write_text(CHECK_FORMAT_2)
    command = f"{newest.prefix}/venvs/peers/bin/python check.py {ROOT}/tests/samples/fp8ext-2"
    assert newest.shell(command, tools=True, cwd=tmp_path).splitlines()[-1] == "6 FP8 weights"
