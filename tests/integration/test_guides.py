"""The guides, word for word."""

import os
import re
import subprocess

import pytest

from support import ROOT, mock_program

ORDINARY_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@pytest.mark.long
def test_a_first_run(tmp_path):
    page = (ROOT / "docs/admins/tutorial.md").read_text()
    steps = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    # The first Python on this PATH has no torch, and what is offline gets no connection.
    subprocess.run(["/usr/bin/python3", "-m", "venv", tmp_path / "python"], check=True)
    (tmp_path / "python/bin/sinfo").symlink_to("/bin/true")
    mock_program(tmp_path / "python/bin", "nvcc", "exit 1")
    no_network = "https_proxy=http://127.0.0.1:9 http_proxy=http://127.0.0.1:9 no_proxy="
    script = re.sub(r"(?m)^(.*--offline)$", rf"{no_network} \1", "".join(steps))
    network = {k: v for k, v in os.environ.items() if re.search("(?i)proxy|cert|_CA_|index", k)}
    env = {**network, "HOME": str(tmp_path), "PATH": f"{tmp_path}/python/bin:{ORDINARY_PATH}"}

    result = subprocess.run(
        ["bash", "-ec", script], cwd=ROOT, env=env, capture_output=True, text=True
    )

    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"(?m)^(\S+)@local +passed", result.stdout) == 2 * ["2.14.1"] + 2 * ["1.13.1"]
    assert "torchsort 0.1.10: passed" in result.stdout
