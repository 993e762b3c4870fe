"""Inspects a Python and its torch, without importing that torch."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from fp8build.host.torch_build import TorchBuild, read_torch_build, version_field
from fp8build.util.files import read_text
from fp8build.util.process import capture, stderr_tail

_PROBE = """
import importlib.util, json, os, site, sys, sysconfig
torch = importlib.util.find_spec("torch")
print(json.dumps({
    "version": "%d.%d.%d" % sys.version_info[:3],
    "base": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
    "ensurepip": bool(importlib.util.find_spec("ensurepip")),
    "headers": os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")),
    "sites": [folder for folder in site.getsitepackages() if folder in sys.path],
    "torch": torch and torch.origin and os.path.dirname(torch.origin),
}))
"""


def probe_python(program: Path) -> dict[str, Any]:
    result = capture([program, "-I", "-B", "-c", _PROBE])
    try:
        facts: dict[str, Any] = json.loads(result.stdout.splitlines()[-1])
        Version(facts["version"])
    except (IndexError, ValueError, TypeError, KeyError):
        raise ValueError(f"{program} does not run as Python: {stderr_tail(result, 1)}") from None
    return facts


@dataclass(frozen=True)
class Interpreter:
    """An environment that has torch."""

    program: Path
    python: str
    sites: tuple[str, ...]
    torch: Path
    torch_version: str

    @property
    def release(self) -> str:
        return self.torch_version.partition("+")[0]

    def torch_build(self) -> TorchBuild:
        def read(name: str) -> bytes:
            return path.read_bytes() if (path := self.torch / name).exists() else b""

        return read_torch_build(read)

    def packages(self) -> dict[str, str]:
        """Return the version of each installed package, also in folders that .pth files add."""
        folders, versions = [], {}
        for site in map(Path, self.sites):
            lines = (line for pth in site.glob("*.pth") for line in read_text(pth).splitlines())
            folders += [site, *(site / line.strip() for line in lines if line.strip())]
        for folder in filter(os.path.isdir, reversed(folders)):  # the first one wins
            for path in folder.glob("*-*.*-info"):
                name, version = path.stem.split("-")[:2]
                with contextlib.suppress(InvalidVersion):
                    versions[name] = str(Version(version))
        return versions

    def identity(self) -> str:
        """Return text that changes with the build of torch, even if its version does not."""
        commit = version_field(read_text(self.torch / "version.py"), "git_version")
        size = sum(path.stat().st_size for path in self.torch.glob("lib/libtorch*.so"))
        return f"{self.torch_version}, commit {commit}, libraries of {size} bytes"


def inspect_interpreter(program: Path) -> Interpreter:
    """Inspect the environment of this Python. Raise ValueError if it is not usable."""
    advice = "Name the bin/python of an environment that has torch, starting from this file."
    program = Path(os.path.normpath(program))  # not resolved: a venv's python is a link
    if not os.path.isfile(program):
        raise ValueError(f"{program} is not a file.\n{advice}")
    try:
        facts = probe_python(program)
    except ValueError as error:
        raise ValueError(f"{error}\n{advice}") from None
    python = Version(facts["version"])
    version_py = read_text(Path(facts["torch"], "version.py")) if facts["torch"] else ""
    found = version_field(version_py, "__version__")
    if not found:
        raise ValueError(f"{program} has no torch.\n{advice}")
    version = Version(found)
    if python < Version("3.9") or version.release < (1, 11):
        advice = "Use an environment with Python 3.9 and PyTorch 1.11, or newer ones."
        raise ValueError(f"{program} has Python {python} and PyTorch {version}.\n{advice}")
    if not facts["ensurepip"]:
        raise ValueError(f"{program} cannot make a venv.\nInstall the system's python3-venv.")
    # A source build calls 2.1.0 "2.1.0a0+git1234567".
    release = version.base_version + (f"+{version.local}" if version.local else "")
    minor = f"{python.major}.{python.minor}"
    return Interpreter(program, minor, tuple(facts["sites"]), Path(facts["torch"]), release)
