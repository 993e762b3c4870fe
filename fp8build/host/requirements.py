"""The programs that builds need: where a site keeps each, and its packages in conda-forge."""

from __future__ import annotations

import abc
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from packaging.version import Version
from pydantic import BaseModel

from fp8build.host.conda import subdir
from fp8build.host.interpreter import probe_python
from fp8build.host.module import Module
from fp8build.host.naming import ModuleNaming, current_module_path
from fp8build.util.process import capture, clean_environment, stderr_tail


class Tool(BaseModel):
    """A program on this host that meets a ToolRequirement."""

    version: str
    programs: dict[str, list[str]]  # the command line for each program name
    root: Optional[Path] = None

    @property
    def program(self) -> Path:
        return Path(next(iter(self.programs.values()))[0])


class ToolRequirement(abc.ABC):
    """A tool that builds need, with the versions that will do."""

    gigabytes = 0.3  # from conda-forge

    @property
    @abc.abstractmethod
    def module(self) -> Module: ...

    @abc.abstractmethod
    def candidates(self, software: list[Path]) -> Iterable[Path]:
        """Yield paths where the program may be. `software` lists EasyBuild's software folders."""

    @abc.abstractmethod
    def inspect(self, program: Path) -> Tool | None: ...

    @abc.abstractmethod
    def conda(self, arch: str) -> tuple[list[str], str]:
        """Return its conda-forge packages, and the path of the program in their environment."""

    def __str__(self) -> str:
        return f"{self.module.name} {self.module.version}"


def _on_path(*names: str) -> Iterator[Path]:
    for name in names:
        for folder in os.get_exec_path():
            if os.path.isabs(folder) and (found := shutil.which(name, path=folder)):
                yield Path(found)


def _under(folders: Iterable[Path], pattern: str) -> Iterator[Path]:
    for folder in folders:
        yield from sorted(folder.glob(pattern), reverse=True)


def _in_modules(names: Iterable[str], program: str) -> Iterator[Path]:
    """Yield the program's path under each of the site's modules with one of these names."""
    tool = os.environ.get("LMOD_CMD") or os.environ.get("MODULES_CMD")
    env = {**clean_environment(), "MODULEPATH": os.environ.get("MODULEPATH", "")}
    script = 'eval "$("$0" bash load "$1")" && command -v "$2"'
    for name in names if tool else ():
        for file in _under(current_module_path(), f"{name}/[0-9]*"):
            module = f"{name}/{file.name.removesuffix('.lua')}"
            if not module.endswith("-host"):
                output = capture(["bash", "-c", script, str(tool), module, program], env=env).stdout
                yield from map(Path, output.splitlines()[-1:])


def _version(program: Path, option: str, pattern: str) -> Version | None:
    result = capture([program, *option.split()])
    match = re.search(pattern, result.stdout + result.stderr)
    return Version(match[1]) if match and result.returncode == 0 else None


@dataclass(frozen=True)
class Lmod(ToolRequirement):
    module = Module("Lmod", "8", "-host")

    def candidates(self, software: list[Path]) -> Iterable[Path]:
        yield from map(Path, filter(None, [os.environ.get("LMOD_CMD")]))
        yield from _on_path("lmod")
        yield from _under([Path("/usr/share"), Path("/opt/apps")], "lmod/lmod/libexec/lmod")

    def inspect(self, program: Path) -> Tool | None:
        version = _version(program, "--version", r"Version (\d+(\.\d+)+)")
        if version is None or version.major < 8:
            return None
        root = program.resolve().parent.parent
        return Tool(version=str(version), programs={"lmod": [str(program)]}, root=root)

    def conda(self, arch: str) -> tuple[list[str], str]:
        return ["lmod>=8"], "lmod/lmod/libexec/lmod"


@dataclass(frozen=True)
class EnvironmentModules(ToolRequirement):
    module = Module("Modules", "4.3", "-host")

    def candidates(self, software: list[Path]) -> Iterable[Path]:
        yield from map(Path, filter(None, [os.environ.get("MODULES_CMD")]))
        homes = [os.environ.get("MODULESHOME"), "/usr/share/Modules", "/usr/local/Modules"]
        yield from _under(map(Path, filter(None, homes)), "libexec/modulecmd.tcl")
        yield from _under([Path("/usr/lib")], "*-linux-gnu/modulecmd.tcl")

    def inspect(self, program: Path) -> Tool | None:
        version = _version(program, "bash --version", r"Modules Release (\d+(\.\d+)+)")
        if version is None or version < Version(self.module.version):
            return None
        return Tool(version=str(version), programs={"modulecmd": [str(program)]})

    def conda(self, arch: str) -> tuple[list[str], str]:
        return ["environment-modules>=5"], "libexec/modulecmd.tcl"

    def __str__(self) -> str:
        return f"Environment Modules {self.module.version} or newer"


def module_tool(naming: ModuleNaming) -> ToolRequirement:
    return Lmod() if naming.tool == "Lmod" else EnvironmentModules()


@dataclass(frozen=True)
class Python(ToolRequirement):
    minor: str

    @property
    def module(self) -> Module:
        return Module("Python", self.minor, "-host")

    def candidates(self, software: list[Path]) -> Iterable[Path]:
        # The system's Python comes first, because every user of the module can read it.
        yield from _under([Path("/usr/bin")], f"python{self.minor}")
        yield from _on_path(f"python{self.minor}", "python3")
        yield Path(sys.executable)

    def inspect(self, program: Path) -> Tool | None:
        try:
            facts = probe_python(program)
        except ValueError:
            return None
        is_right_version = facts["version"].startswith(f"{self.minor}.")
        if not (is_right_version and facts["ensurepip"] and facts["headers"]):
            return None
        return Tool(version=facts["version"], programs={"python": [facts["base"]]})

    def conda(self, arch: str) -> tuple[list[str], str]:
        return [f"python={self.minor}"], "bin/python"


@dataclass(frozen=True)
class CMake(ToolRequirement):
    oldest: str = "3.20"

    @classmethod
    def for_suffixes(cls, suffixes: Container[str]) -> CMake:
        """Return the releases that take capabilities with these suffixes, as 9.0a has one."""
        return cls("3.31.8") if "f" in suffixes else cls("3.25.1") if "a" in suffixes else cls()

    @property
    def module(self) -> Module:
        return Module("CMake", self.oldest, "-host")

    def candidates(self, software: list[Path]) -> Iterable[Path]:
        return [*_on_path("cmake"), *_under(software, "CMake/*/bin/cmake")]

    def inspect(self, program: Path) -> Tool | None:
        version = _version(program, "--version", r"cmake version (\d+(\.\d+)+)")
        if version is None or version < Version(self.module.version):
            return None
        return Tool(version=str(version), programs={"cmake": [str(program)]})

    def conda(self, arch: str) -> tuple[list[str], str]:
        return [f"cmake>={self.oldest},<4"], "bin/cmake"

    def __str__(self) -> str:
        return f"{super().__str__()} or newer"


def why_not_compiling(compiler: list[str]) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cpp")
        source.write_text("#include <string>\nint main() { return std::string().size(); }\n")
        result = capture([*compiler, "-std=c++17", "-g", source, "-o", source.with_suffix("")])
    return stderr_tail(result) if result.returncode else None


@dataclass(frozen=True)
class Gcc(ToolRequirement):
    oldest: int
    newest: int | None
    gigabytes = 1.0

    @property
    def module(self) -> Module:
        return Module("GCC", f"{self.oldest}-{self.newest or 'up'}", "-host")

    def candidates(self, software: list[Path]) -> Iterable[Path]:
        if chosen := shutil.which(os.environ.get("CXX", "")):
            yield Path(chosen).absolute()
        versions = range(self.newest or 20, self.oldest - 1, -1)
        yield from _on_path("g++", *(f"g++-{major}" for major in versions))
        yield from _under([Path("/opt/rh")], "gcc-toolset-*/root/usr/bin/g++")
        yield from _under(software, "GCCcore/*/bin/g++")
        yield from _in_modules(("GCC", "gcc", "gnu"), "g++")

    def inspect(self, program: Path) -> Tool | None:
        version = _version(program, "-dumpfullversion", r"^(\d+(\.\d+)+)")
        gcc = program.with_name(program.name.replace("g++", "gcc").replace("c++", "cc"))
        if version is None or not self.oldest <= version.major <= (self.newest or version.major):
            return None
        # EasyBuild keeps a compiler's assembler and linker apart. The system's may be too old.
        root = program.parent.parent
        binutils = _under([root.parent.parent], f"binutils/*-GCCcore-{root.name}/bin")
        options = [f"-B{folder}" for folder in list(binutils)[:1]]
        cxx, c = [str(program), *options], [str(gcc), *options]
        if not gcc.exists() or why_not_compiling(cxx):
            return None
        if not str(program.resolve()).startswith(("/usr/bin/", "/usr/lib", "/opt/rh/")):
            # Its libstdc++ may be newer than the system's, which is the one that torch loads.
            # The copy is hidden, since a mix of the two crashes when a stream prints a number.
            cxx += ["-static-libstdc++", "-Wl,--exclude-libs,libstdc++.a"]
        return Tool(version=str(version), programs={"g++": cxx, "c++": cxx, "gcc": c, "cc": c})

    def conda(self, arch: str) -> tuple[list[str], str]:
        major = min(max(self.oldest, 12), self.newest or 99)
        program = f"bin/{arch.replace('ppc', 'powerpc')}-conda-linux-gnu-g++"
        return [f"gxx_impl_{subdir(arch)}={major}"], program

    def __str__(self) -> str:
        return f"g++ {self.oldest} " + (f"to {self.newest}" if self.newest else "or newer")


@dataclass(frozen=True)
class Cuda(ToolRequirement):
    toolkit: str
    gigabytes = 1.5

    @property
    def module(self) -> Module:
        return Module("CUDA", self.toolkit, "-host")

    def candidates(self, software: list[Path]) -> Iterable[Path]:
        homes = filter(None, map(os.environ.get, ("CUDA_HOME", "EBROOTCUDA", "CUDA_PATH")))
        yield from _under(map(Path, homes), "bin/nvcc")
        yield from (path.resolve() for path in _on_path("nvcc"))
        yield from _under(software, f"CUDA/{self.toolkit}*/bin/nvcc")
        yield from _under([Path("/usr/local"), Path("/opt")], "cuda*/bin/nvcc")

    def inspect(self, program: Path) -> Tool | None:
        version = _version(program, "--version", r", V(\d+(\.\d+)+)")
        root = program.parent.parent
        header = "include/cuda_runtime.h"
        if version is None or not str(version).startswith(f"{self.toolkit}."):
            return None
        if not (root / header).exists() and not any(root.glob(f"targets/*/{header}")):
            return None
        return Tool(version=str(version), programs={"nvcc": [str(program)]}, root=root)

    def conda(self, arch: str) -> tuple[list[str], str]:
        packages = ["nvcc-tools", "nvcc-impl", "cudart-dev", "cudart-static", "cccl"]
        packages += CudaBinaryTools.PROGRAMS
        return [f"cuda-version={self.toolkit}", *(f"cuda-{name}" for name in packages)], "bin/nvcc"


@dataclass(frozen=True)
class CudaBinaryTools(ToolRequirement):
    """The programs that read device code. Some toolkits are installed without them."""

    toolkit: str
    beside: Path | None = None
    gigabytes = 0.1
    PROGRAMS = ("cuobjdump", "nvdisasm")

    @property
    def module(self) -> Module:
        return Module("cuobjdump", self.toolkit, "-host")

    def candidates(self, software: list[Path]) -> Iterable[Path]:
        return [self.beside.with_name("cuobjdump")] if self.beside else []

    def inspect(self, program: Path) -> Tool | None:
        version = _version(program, "--version", r", V(\d+(\.\d+)+)")
        paths = [program.with_name(name) for name in self.PROGRAMS]
        if version is None or not all(path.exists() for path in paths):
            return None
        return Tool(version=str(version), programs={path.name: [str(path)] for path in paths})

    def conda(self, arch: str) -> tuple[list[str], str]:
        packages = [f"cuda-{name}" for name in self.PROGRAMS]
        return [f"cuda-version={max(self.toolkit, '12.0')}", *packages], "bin/cuobjdump"
