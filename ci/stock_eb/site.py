"""A site that has stock EasyBuild, upstream's easyconfigs and Lmod, and nothing of fp8build."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from fp8build.host import easybuild
from fp8build.host.requirements import Lmod
from fp8build.host.tools import HostTools
from fp8build.sources import upstream
from fp8build.util.errors import Failed
from fp8build.util.files import read_text, tail
from fp8build.util.process import started

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Site:
    root: Path  # EasyBuild's prefix
    version: str  # of EasyBuild
    venv: Path
    upstream: Path
    lmod: Path

    @classmethod
    def create(cls, tools: HostTools, root: Path, version: str | None = None) -> Site:
        """Return the site at `root`. Its programs are kept in the prefix of `tools`."""
        version = version or easybuild.version()
        with tools.prefix.locked():
            venv = upstream.easybuild_venv(tools, version).python.parents[1]
            recipes = upstream.easyconfigs(tools.prefix, version, offline=False)
            lmod = tools.provide(Lmod()).root
        assert lmod
        (root / "modules/all").mkdir(parents=True, exist_ok=True)
        return cls(root, version, venv, recipes, lmod)

    def shell(self, script: str, cwd: Path = ROOT) -> str:
        """Run the script in a clean shell of this site, and return its output."""
        env = {
            "PATH": f"{self.venv}/bin:/usr/bin:/bin",
            "HOME": str(self.root),
            "LC_ALL": "C.UTF-8",
            "EB_PYTHON": f"{self.venv}/bin/python",
            "EASYBUILD_PREFIX": str(self.root),
            "EASYBUILD_ROBOT_PATHS": str(self.upstream),
            "EASYBUILD_OUTPUT_STYLE": "no_color",
            "EASYBUILD_TMP_LOGDIR": f"{self.root}/logs",
        }
        if os.getuid() == 0:
            env["EASYBUILD_ALLOW_USE_AS_ROOT_AND_ACCEPT_CONSEQUENCES"] = "1"
        start = f". {self.lmod}/init/bash; module use {self.root}/modules/all; set -eo pipefail"
        command, log = ["bash", "-c", f"{start}\n{script}"], self.root / "shell.log"
        with (
            log.open("wb") as file,
            started(command, env=env, output=file, errors=subprocess.STDOUT, cwd=cwd) as child,
        ):
            if child.wait():
                raise Failed(f"This failed at {self.root}:\n{script}\n{tail(log)}")
        return read_text(log)

    def resolve(self, *arguments: str | Path, cwd: Path = ROOT) -> list[str]:
        """Return the modules that `eb -Dr` lists."""
        output = self.shell(f"eb -Dr {shlex.join(map(str, arguments))}", cwd)
        return re.findall(r"(?m)^ \* \[.\] .* \(module: (\S+)\)$", output)
