"""What the tests share: the command line, a user's shell, and a toy project."""

import difflib
import json
import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from fp8build.host.prefix import user_folder

ROOT = Path(__file__).resolve().parent.parent
PREFIX = Path(os.environ.get("FP8BUILD_PREFIX") or user_folder()).resolve()
SAMPLES = ROOT / "tests" / "samples"
PATCHES = ROOT / "patches" / "PyTorch"
FP16 = PATCHES / "PyTorch-1.11.0_fix-fp16-prepack-without-fbgemm.patch"
HOPPER = PATCHES / "PyTorch-1.11.0_build-extensions-for-hopper.patch"
PKG_RESOURCES = PATCHES / "PyTorch-1.11.0_build-extensions-without-pkg_resources.patch"
PREPACK = "aten/src/ATen/native/quantized/cpu/qembeddingbag_prepack.cpp"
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


def mock_program(folder, name, script):
    write_files(folder, {name: f"#!/bin/sh\n{script}\n"})
    (folder / name).chmod(0o755)
    return folder / name


def content_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def diff(path, old, new, context=3):
    lines = (textwrap.dedent(text).splitlines(keepends=True) for text in (old, new))
    return "".join(difflib.unified_diff(*lines, f"a/{path}", f"b/{path}", n=context))


def fits(*arguments, **options):
    """The rows of `patches check`."""
    return json.loads(fp8build("patches", "check", "--json", *arguments, **options).stdout)


def seeded_prefix(folder, built):
    """An empty prefix that has the host tools of `built`, so that it needs no network."""
    tools = Path("sources/f/fp8build-tools")
    shutil.copytree(built / tools, folder / tools)
    records = folder / "fp8build" / "host"
    records.mkdir(parents=True)
    for record in (built / "fp8build" / "host").glob("*.json"):
        shutil.copy(record, records)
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


def several_packages(folder, packages, rest=WHEEL_ENTRY):
    """Writes a matrix with a [[package]] for each name, by default from `folder`/NAME/src."""
    tables = "".join(
        "[[package]]\n" + toml(**{"name": name, "source": f"{name}/src", "tests": "tests", **keys})
        for name, keys in packages.items()
    )
    (path := folder / "matrix.toml").write_text(f"format = 1\n{tables}{textwrap.dedent(rest)}")
    return path


def toy_matrix(folder, rest=WHEEL_ENTRY, **package):
    """Writes `folder`/matrix.toml for the toy project. `rest` follows the [package] table."""
    keys = {"name": "toy", "source": "src", "tests": ["tests"], **package}
    path = folder / "matrix.toml"
    path.write_text(f"format = 1\n[package]\n{toml(**keys)}{textwrap.dedent(rest)}")
    return path
