"""Stand-ins for a toolchain generation, whose own sources cannot be fetched everywhere.

Each module has upstream's exact name, and wraps a prebuilt program of the same version. Those of
MPI, BLAS and FFTW are empty, since fp8ext links none of them.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from packaging.version import Version

from fp8build.host import conda
from fp8build.host.arch import host_arch
from fp8build.host.module import Module, Toolchain
from fp8build.host.requirements import Cuda
from fp8build.sources.upstream import find_recipes
from fp8build.util import progress
from fp8build.util.errors import Unavailable
from fp8build.util.files import read_text, remove_tree, write_atomically
from fp8build.util.process import capture, stderr_tail
from stock_eb.site import Site
from sweep import debian_cuda

_IN_FOSS = ("GCC", "OpenMPI", "FlexiBLAS", "FFTW", "FFTW.MPI", "ScaLAPACK")
_SEARCH_PATHS = {
    "PATH": "bin",
    "CPATH": "include",
    "LIBRARY_PATH": "lib64",
    "LD_LIBRARY_PATH": "lib64",
    "PYTHONPATH": "packages",
}


class StandIn:
    def __init__(self, site: Site, downloads: Path) -> None:
        """`downloads` keeps the programs, which several sites may share."""
        self._site, self._downloads = site, downloads
        self.differences: list[str] = []  # each program that is not of its module's version

    def add_toolchain(
        self, toolchain: Toolchain, compilers: Mapping[str, str] | None = None
    ) -> None:
        """Add foss and its parts. `compilers` are shell commands, by default conda-forge's GCC."""
        modules = self._site.resolve(f"{toolchain}.eb")
        parts = {module.partition("/")[0]: module for module in modules}  # the last of each name
        core, root = parts["GCCcore"], self._root(parts["GCCcore"])
        if compilers is None:
            specs = [f"gxx_impl_{conda.subdir()}={core.partition('/')[2]}", "sysroot_linux-64=2.28"]
            gcc = self._conda(core, specs)
            compilers = {
                n: str(next(gcc.glob(f"bin/*-conda-linux-gnu-{n}"))) for n in ("gcc", "g++")
            }
            runtime = [*gcc.glob("lib/libstdc++.so*"), *gcc.glob("lib/libgcc_s.so*")]
            _link(root / "lib64", [*runtime, *gcc.glob("lib/libgomp.so*")])
        _scripts(root, {**compilers, "cc": compilers["gcc"], "c++": compilers["g++"]})
        _scripts(
            self._root(parts["FlexiBLAS"]), {"flexiblas": "echo library = libflexiblas_none.so"}
        )
        self.add_module(core)
        self.add_module(parts["GCC"], loads=[core], root=root)
        listed = [name for name in _IN_FOSS if name in parts]  # FFTW.MPI came with 2022a
        for name in ("binutils", "gompi", *listed[1:]):
            self.add_module(parts[name])
        self.add_module(parts[toolchain.name], loads=[parts[name] for name in listed])

    def add_python(self, python: Module) -> Path:
        """Add Python, with upstream's releases of pip, setuptools and wheel. Return its program."""
        root = self._conda(str(python), [f"python={python.version}", "pip"])
        recipe = read_text(find_recipes([self._site.upstream], python)[0])
        pinned = re.findall(r"\('(pip|setuptools|wheel)', '(.*?)'", recipe)
        self._pip(root / "bin/python", [f"{name}=={version}" for name, version in pinned], root)
        # conda's Python is set up for the system's compiler, and this one has another.
        remove_tree(root / "compiler_compat")
        for path in root.glob("lib/python3*/_sysconfigdata_*.py"):
            write_atomically(path, read_text(path).replace("-Wl,--sysroot=/", ""))
        _link(self._root(str(python)), [root / "bin"])
        self.add_module(str(python))
        return root / "bin/python"

    def add_cmake(self, cmake: Module) -> None:
        root = self._conda(str(cmake), [f"cmake={'.'.join(cmake.version.split('.')[:2])}"])
        self._compare(cmake, next(root.glob("conda-meta/cmake-*")).name.split("-")[1])
        _scripts(self._root(str(cmake)), {"cmake": f"{root}/bin/cmake"})
        self.add_module(str(cmake))

    def add_cuda(self, cuda: Module) -> None:
        toolkit = ".".join(cuda.version.split(".")[:2])
        if Version(toolkit) < Version("12"):
            nearest = "11.2" if Version(toolkit) < Version("11.4") else "11.8"  # for the same GCCs
            root = debian_cuda.unpack(self._downloads / f"CUDA-{nearest}", nearest)
            self._compare(cuda, nearest)
        else:
            programs = self._conda(str(cuda), Cuda(toolkit).conda(host_arch())[0])
            root = self._root(str(cuda))
            _scripts(root, {n: f"{programs}/bin/{n}" for n in ("nvcc", "cuobjdump", "nvdisasm")})
            _link(root, programs.glob("targets/*/include"))
        self.add_module(str(cuda), root=root, variables={"CUDA_HOME": root})

    def add_packages(
        self, module: Module, python: Path, requirements: Sequence[str], loads: Sequence[Module]
    ) -> None:
        """Add a module with these wheels from pip's index."""
        folder = self._downloads / module.stem
        self._pip(python, [f"--target={folder}", "--only-binary=:all:", *requirements], folder)
        _link(self._root(str(module)) / "packages", folder.iterdir())
        self.add_module(str(module), loads=list(map(str, loads)))

    def add_pytorch(
        self, pytorch: Module, python: Path, numpy: str, loads: Sequence[Module]
    ) -> None:
        """Add a CUDA build: the index's, or for 1.x conda-forge's, which has code for the A100."""
        if Version(pytorch.version) >= Version("2"):
            wanted = [f"torch=={pytorch.version}", f"numpy=={numpy}"]
            return self.add_packages(pytorch, python, wanted, loads)
        minor = next(python.parents[1].glob("lib/python3.*[0-9]/os.py")).resolve().parent.name[6:]
        specs = [f"pytorch =={pytorch.version} cuda11*", f"python={minor}", f"numpy={numpy}"]
        os.environ["CONDA_OVERRIDE_CUDA"] = "11.8"  # so that it installs without a driver
        site = self._conda(str(pytorch), specs) / f"lib/python{minor}/site-packages"
        names = ("torch", "caffe2", "numpy", "typing_extensions")
        found = [path for path in site.iterdir() if path.name.startswith(names)]
        _link(self._root(str(pytorch)) / "packages", found)
        return self.add_module(str(pytorch), loads=list(map(str, loads)))

    def add_module(
        self,
        module: str,
        *,
        loads: Sequence[str] = (),
        root: Path | None = None,
        variables: Mapping[str, Path] | None = None,
    ) -> None:
        (name, _, version), root = module.partition("/"), root or self._root(module)
        root.mkdir(parents=True, exist_ok=True)
        upper = name.upper().replace(".", "").replace("-", "MIN")
        values = {f"EBROOT{upper}": root, f"EBVERSION{upper}": version.partition("-")[0]}
        lines = ['whatis("A stand-in")', *(f'load("{other}")' for other in loads)]
        lines += [
            f'setenv("{key}", "{value}")' for key, value in {**values, **(variables or {})}.items()
        ]
        lines += [
            f'prepend_path("{variable}", "{root / folder}")'
            for variable, folder in _SEARCH_PATHS.items()
            if (root / folder).exists()
        ]
        write_atomically(self._site.root / f"modules/all/{module}.lua", "\n".join(lines) + "\n")

    def _root(self, module: str) -> Path:
        return self._site.root / "software" / module

    def _conda(self, module: str, specs: Sequence[str]) -> Path:
        conda.install(module, specs, folder := self._downloads / module.replace("/", "-"))
        return folder

    def _compare(self, module: Module, version: str) -> None:
        if version != module.version:
            self.differences.append(f"{module.name} {version}")

    def _pip(self, python: Path, arguments: Sequence[str], folder: Path) -> None:
        """Install once into `folder`, with this process's pip."""
        if (done := folder / ".pip-complete").exists():
            return
        command = [sys.executable, "-m", "pip", f"--python={python}", "install", "--no-cache-dir"]
        env = {**os.environ, "PIP_CONSTRAINT": os.devnull}
        with progress.step(f"Installing {arguments[-1]} for {folder.name}"):
            result = capture([*command, *arguments], env=env, timeout=None)
        if result.returncode:
            raise Unavailable(f"pip cannot install {' '.join(arguments)}:\n{stderr_tail(result)}")
        done.touch()


def _scripts(root: Path, commands: Mapping[str, str]) -> None:
    for name, command in commands.items():
        write_atomically(path := root / "bin" / name, f'#!/bin/sh\nexec {command} "$@"\n')
        path.chmod(0o755)


def _link(folder: Path, targets: Iterable[Path]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for target in targets:
        (folder / target.name).unlink(missing_ok=True)
        (folder / target.name).symlink_to(target)
