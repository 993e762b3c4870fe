"""A site in small: stock eb installs a toolchain and a PyTorch that wrap what this host has."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from fp8build.sources.package import SourceTar
from fp8build.sources.tree import File
from support import FP8BUILD, ROOT, mock_program, new_shell, write_files

HOOKS = """
def parse_hook(ec):
    ec["modextravars"] = {**ec["modextravars"], "HOOKED_" + ec.name[:7].upper(): "yes"}
"""


def _scripts(programs):
    """Commands that make bin/NAME stand for each command."""
    texts = {
        name: f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n' for name, words in programs.items()
    }
    writes = [f"printf '%b' {text!r} > bin/{name}" for name, text in texts.items()]
    return ["mkdir -p bin", *writes, "chmod +x bin/*"]


class ToySite:
    def __init__(self, folder, release, tool, scheme="EasyBuildMNS", *, cuda=False):
        """`release` gives the real torch, and `tool` is the command of the module tool."""
        self.root, self.recipes = folder / "apps", folder / "recipes"
        self.hierarchical, self._tool = scheme == "HierarchicalMNS", Path(tool)
        self._release, self._cuda = release, cuda
        self.gcc = self._host("GCC-8-13")["version"]
        self.python = self._host("Python-3.10")["version"]
        self.toolchain = f"GCCcore-{self.gcc}"
        self.toolkit = self._host("CUDA-12.4")["version"]
        self.suffix = f"-CUDA-{self.toolkit}" if cuda else ""
        self.pytorch = f"PyTorch-1.11.0-{self.toolchain}{self.suffix}.eb"
        lmod = self._tool.name == "lmod"
        settings = {
            "prefix": self.root,
            "robot-paths": self.recipes,
            "hooks": write_files(folder, {"hooks.py": HOOKS}) / "hooks.py",
            "module-naming-scheme": scheme,
            "modules-tool": "Lmod" if lmod else "EnvironmentModules",
            "module-syntax": "Lua" if lmod else "Tcl",
        }
        if os.getuid() == 0:
            settings["allow-use-as-root-and-accept-consequences"] = "1"
        lines = "".join(f"{key} = {value}\n" for key, value in settings.items())
        write_files(folder, {"config/easybuild/config.cfg": f"[config]\n{lines}"})
        self.env = {
            "XDG_CONFIG_HOME": folder / "config",
            "LMOD_CMD" if lmod else "MODULES_CMD": tool,
            "MODULEPATH": self.root / "modules/all" / ("Core" if self.hierarchical else ""),
            "FP8BUILD_PREFIX": "",
            "PATH": f"{mock_program(folder / 'no-slurm', 'sinfo', 'true').parent}:{os.defpath}",
        }
        self._write_recipes()

    def _host(self, name):
        return json.loads((self._release.prefix / f"fp8build/host/{name}-host.json").read_text())

    def _write(self, name, version, commands, moduleclass, *, system=False, **more):
        keys = {
            "easyblock": "Bundle",
            "name": name,
            "version": version,
            "homepage": "-",
            "description": "A wrapper",
            "toolchain": {"name": "system", "version": "system"}
            if system
            else {"name": "GCCcore", "version": self.gcc},
            "postinstallcmds": [f"cd %(installdir)s && {command}" for command in commands],
            "sanity_check_paths": {"files": [], "dirs": ["."]},
            "moduleclass": moduleclass,
            **more,
        }
        stem = f"{name}-{version}{'' if system else f'-{self.toolchain}'}"
        text = "".join(f"{key} = {value!r}\n" for key, value in keys.items())
        write_files(self.recipes, {f"{stem}{more.get('versionsuffix', '')}.eb": text})

    def _write_recipes(self):
        gcc, cmake, cuda = map(self._host, ("GCC-8-13", "CMake-3.20", "CUDA-12.4"))
        self._write("GCCcore", self.gcc, _scripts(gcc["programs"]), "compiler", system=True)
        self._write("CMake", cmake["version"], _scripts(cmake["programs"]), "devel")
        home = {"modextravars": {"CUDA_HOME": cuda["root"]}}
        self._write("CUDA", self.toolkit, _scripts(cuda["programs"]), "system", system=True, **home)

        code = "import torch, wheel; print(torch.__path__[0], wheel.__path__[0])"
        said = self._release.shell(f"python -c '{code}'", tools=True)
        self.torch, tools = (Path(path).parent for path in said.split())
        site = "lib/python3.10/site-packages"
        python = [
            f"{self._host('Python-3.10')['programs']['python'][0]} -m venv .",
            f"cp -r {tools}/wheel* {site}",  # EasyBuild's Python has it too
            f"mkdir lib/python && cp {ROOT}/fp8build/recipes/templates/sitecustomize.py.txt "
            "lib/python/sitecustomize.py",
        ]
        self._write(
            "Python", self.python, python, "lang", modextrapaths={"PYTHONPATH": "lib/python"}
        )
        toolkit = ("CUDA", self.toolkit, "", {"name": "system", "version": "system"})
        self._pytorch = {
            "commands": [f"mkdir -p {site} && ln -s {self.torch}/* {site}"],
            "moduleclass": "ai",
            "versionsuffix": self.suffix,
            "dependencies": [("Python", self.python), *([toolkit] if self._cuda else [])],
            "builddependencies": [("CMake", cmake["version"])],
            "modextrapaths": {"EBPYTHONPREFIXES": ""},
        }
        self._write("PyTorch", "1.11.0", **self._pytorch)

    def give_pytorch_a_source(self, files):
        """Its recipe then unpacks, patches and installs these, as a source build would."""
        tar = SourceTar("pytorch", {name: File(text, False) for name, text in files.items()})
        tar.write(self.root / "sources")
        source = {"easyblock": "Tarball", "sources": [tar.filename], "checksums": [tar.sha256]}
        self._write("PyTorch", "1.11.0", **self._pytorch, **source)

    def install(self, recipe):
        env = {name: str(value) for name, value in self.env.items()}
        env["PATH"] += f":{Path(sys.executable).parent}"  # eb looks for itself
        command = [sys.executable, "-m", "easybuild.main", "--robot", recipe]
        result = subprocess.run(command, env=env, capture_output=True, text=True, cwd="/")
        assert result.returncode == 0, result.stdout + result.stderr

    def shell(self, script, *options):
        """As a user of the site, after `fp8build env` with these options."""
        exports = "".join(f"export {name}='{value}'\n" for name, value in self.env.items())
        env = f'eval "$({shlex.join([*FP8BUILD, "env", *map(str, options)])})"\n'
        opening = f"module load GCCcore/{self.gcc}\n{env}" if self.hierarchical else ""
        return new_shell(f"{exports}{env}{opening}{script}")
