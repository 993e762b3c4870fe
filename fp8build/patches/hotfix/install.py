"""Installs the patched files beside this script as a hotfix, into the folder that it is given."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

_HERE = Path(__file__).resolve().parent


def compile_kernels(sources: list[str], standard: int, library: Path) -> None:
    import torch

    root = Path(torch.__file__).parent
    includes = [root / "include", root / "include/torch/csrc/api/include"]
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *(f"-std=c++{standard}", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-fopenmp"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{folder}" for folder in [*includes, sysconfig.get_path("include")]),
        *(str(_HERE / source) for source in sources),
        "-Wl,-Bsymbolic",  # or its calls would reach the faulty functions of the same names
        *(f"-L{root / 'lib'}", "-ltorch_cpu", "-lc10", "-o", str(library)),
    ]
    print(shlex.join(command), flush=True)
    if subprocess.run(command).returncode:
        sys.exit("The hotfix does not compile. It needs torch's headers, and those that they need.")


def install(site: Path) -> None:
    manifest = json.loads((_HERE / "hotfix.json").read_text())
    package = site / "fp8build_hotfix"
    package.mkdir(parents=True)
    shutil.copyfile(_HERE / "loader.py", package / "__init__.py")
    for name in ("hotfix.json", *manifest["python"]):
        if (_HERE / name).exists():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(_HERE / name, package / name)
    if manifest["compiled"]:
        compile_kernels(manifest["compiled"], manifest["standard"], package / "libhotfix.so")
    (site / "fp8build_hotfix.pth").write_text("import fp8build_hotfix; fp8build_hotfix.start()\n")


if __name__ == "__main__":
    sys.path[:] = [folder for folder in sys.path if folder != str(_HERE)]  # it has a torch/ too
    install(Path(sys.argv[1]))
