"""What the tests share: the command line, a user's shell, and a toy project."""

import json
import os
import shlex
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SAMPLES = ROOT / "tests" / "samples"
FP8BUILD = [sys.executable, "-m", "fp8build"]


def fp8build(*arguments, cwd=ROOT, env=None, expect=0):
    """Runs the real command line, and checks its exit code."""
    result = subprocess.run(
        [*FP8BUILD, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        capture_output=True,
        text=True,
    )
    assert result.returncode == expect, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


def new_shell(script, cwd="/", expect=0):
    """Runs `script` as a user who has just logged in, and returns what it printed."""
    env = {"PATH": os.defpath, "HOME": os.environ["HOME"], "OMP_WAIT_POLICY": "PASSIVE"}
    command = ["bash", "-eo", "pipefail", "-c", script]
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == expect, result.stdout + result.stderr
    return result.stderr if expect else result.stdout


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


@dataclass
class Release:
    """A module of the committed matrix."""

    prefix: Path
    setup: str
    module: str
    tools: str

    def shell(self, script, *, tools=False, **options):
        modules = f"{self.tools} {self.module}" if tools else self.module
        return new_shell(f"{self.setup}\nmodule load {modules}\n{script}", **options)

    def python(self, code, **options):
        return self.shell(f"python -c {shlex.quote(textwrap.dedent(code))}", **options)


def toml(**keys):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def toy_source(folder, name="toy", files=None):
    """A small Python project in `folder`/src, with one test."""
    project = {
        "setup.py": f"""
            from setuptools import setup
            setup(name="{name}", version="1.0", packages=["{name}"])
            """,
        f"{name}/__init__.py": "VALUE = 1\n",
        "tests/test_toy.py": f"import {name}\ndef test_value(): assert {name}.VALUE == 1\n",
    }
    return write_files(folder / "src", {**project, **(files or {})})


OLD_ENTRY = '[[pytorch]]\nfrom = "wheel"\nversion = "1.11.0"\npython = "3.10"\ncuda = "12.4"\n'
WHEEL_ENTRY = '[[pytorch]]\nfrom = "wheel"\nversion = "2.14.1"\npython = "3.11"\n'


def toy_matrix(folder, rest=WHEEL_ENTRY, **package):
    """Writes `folder`/matrix.toml for the toy project. `rest` follows the [package] table."""
    keys = {"name": "toy", "source": "src", "tests": ["tests"], **package}
    path = folder / "matrix.toml"
    path.write_text(f"format = 1\n[package]\n{toml(**keys)}{textwrap.dedent(rest)}")
    return path
