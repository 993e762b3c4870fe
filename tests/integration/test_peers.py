"""The installed suite's tests with transformers, PEFT and torchao, which the modules lack."""

import re
import subprocess

from support import ROOT


def test_the_suite_passes_with_its_peers(newest, tmp_path):
    subprocess.run(["make", "-s", "peers", f"PREFIX={newest.prefix}"], cwd=ROOT, check=True)
    pytest = f"{newest.prefix}/venvs/peers/bin/python -m pytest -q -p no:cacheprovider"
    command = f"{pytest} --pyargs fp8ext.testing.test_peers -k 'not cuda'"
    summary = newest.shell(command, tools=True, cwd=tmp_path).splitlines()[-1]
    assert "skipped" not in summary
    assert int(re.match(r"(\d+) passed", summary)[1]) >= 16
