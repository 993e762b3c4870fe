"""The installed suite's tests with transformers, PEFT and torchao, which the modules lack."""

import re
import subprocess

import pytest

from support import ROOT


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
