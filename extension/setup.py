"""Compiles the binding for the installed torch.

It links the fp8kernels of the loaded module (or of $FP8KERNELS_ROOT). Without one, it builds
kernels/ with CMake and puts the library into the package.

torch.utils.cpp_extension is not used: in old releases it needs pkg_resources and rejects
capability 9.0, and nothing here passes through nvcc.
"""

from __future__ import annotations

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HERE = Path(__file__).resolve().parent


def find_number(path: Path, name: str) -> int:
    """The number that follows `name` in a header or CMake file."""
    match = re.search(rf"\b{name} (\d+)", path.read_text())
    if match is None:
        sys.exit(f"error: {path} does not set {name}")
    return int(match[1])


def cuda_root() -> Path | None:
    nvcc = shutil.which("nvcc")
    candidates = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parent.parent]
    for root in filter(None, [*candidates, "/usr/local/cuda" if nvcc else None]):
        if Path(root, "bin", "nvcc").exists() and cuda_headers(Path(root)):
            return Path(root)
    return None


def cuda_headers(root: Path) -> Path | None:
    folders = [root / "include", *root.glob("targets/*/include")]
    return next((path for path in folders if (path / "cuda_runtime_api.h").exists()), None)


def build_kernels(build: Path, toolkit: Path | None) -> Path:
    if shutil.which("cmake") is None:
        sys.exit("error: building fp8kernels needs CMake 3.20 or newer: pip install cmake")
    prefix = build / "installed"
    nvcc = toolkit / "bin" / "nvcc" if toolkit else "NOTFOUND"
    options = [f"-DCMAKE_INSTALL_PREFIX={prefix}", f"-DCMAKE_CUDA_COMPILER={nvcc}"]
    jobs = str(len(os.sched_getaffinity(0)))
    subprocess.run(["cmake", "-S", str(HERE / "kernels"), "-B", str(build), *options], check=True)
    subprocess.run(["cmake", "--build", str(build), "-j", jobs, "--target", "install"], check=True)
    return prefix


class BuildBinding(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """The binding is a plain library for torch to load, so its name has no Python tag."""
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        try:
            torch = importlib.import_module("torch")
        except ModuleNotFoundError as error:
            sys.exit(f"error: {error}. Install PyTorch, then use pip install --no-build-isolation.")

        package = Path(self.get_ext_fullpath(ext.name)).parent
        package.mkdir(parents=True, exist_ok=True)
        toolkit = cuda_root() if torch.version.cuda else None
        module = os.environ.get("FP8KERNELS_ROOT") or os.environ.get("EBROOTFP8KERNELS")
        kernels = Path(module or build_kernels(Path(self.build_temp, "kernels").resolve(), toolkit))
        abi = find_number(kernels / "include" / "fp8kernels.h", "define FP8K_ABI_VERSION")
        if not module:
            shutil.copy(kernels / "lib" / f"libfp8kernels.so.{abi}", package)
        kernels_have_cuda = find_number(kernels / "include/fp8kernels_config.h", "FP8K_WITH_CUDA")
        cuda = bool(kernels_have_cuda and torch.version.cuda)

        torch_root = Path(torch.__path__[0])
        standard = find_number(torch_root / "share/cmake/Torch/TorchConfig.cmake", "CXX_STANDARD")
        cxx11_abi = int(torch.compiled_with_cxx11_abi())
        ext.define_macros += [
            ("_GLIBCXX_USE_CXX11_ABI", str(cxx11_abi)),
            ("FP8EXT_WITH_CUDA", str(int(cuda))),
        ]
        ext.include_dirs += [str(kernels / "include"), str(torch_root / "include")]
        ext.library_dirs += [str(kernels / "lib"), str(torch_root / "lib")]
        ext.libraries += ["fp8kernels", "c10", "torch_cpu"]
        ext.runtime_library_dirs += [str(kernels / "lib") if module else "$ORIGIN"]
        # -fopenmp is not passed to the linker: the OpenMP runtime must be the one that torch loads.
        ext.extra_compile_args += [f"-std=c++{standard}", "-O1", "-g0", "-fopenmp"]
        if cuda:
            if toolkit is None:
                sys.exit("error: fp8kernels has CUDA, but no toolkit was found. Set CUDA_HOME.")
            ext.include_dirs.append(str(cuda_headers(toolkit)))
            ext.libraries.append("c10_cuda")

        self.force = True  # a build folder may be left from another torch
        super().build_extension(ext)
        built_for = {
            "torch": str(torch.__version__),
            "torch_commit": torch.version.git_version,
            "torch_cuda": torch.version.cuda,
            "cxx11_abi": cxx11_abi,
            "kernels_abi": abi,
            "cuda": cuda,
        }
        (package / "_build.json").write_text(json.dumps(built_for))


setup(
    ext_modules=[Extension("fp8ext._binding", ["binding/ops.cpp"], language="c++")],
    cmdclass={"build_ext": BuildBinding},
)
