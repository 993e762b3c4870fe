"""CUDA 11, whose compiler conda-forge lacks, from the host's mirror of Debian."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from pathlib import Path

from fp8build.patches import debian
from fp8build.util import progress
from fp8build.util.errors import Unavailable
from fp8build.util.files import remove_tree

VERSION = "11.8"
_SUITES = {"11.2": "bullseye", VERSION: "bookworm"}
_PACKAGES = ("nvidia-cuda-toolkit", "nvidia-cuda-dev")
_OWN = "usr/lib/nvidia-cuda-toolkit"
# Debian spreads the toolkit over /usr. These put it back into NVIDIA's layout.
_MOVES = {
    "usr/bin/*": "bin",
    f"{_OWN}/bin/cicc": "nvvm/bin",
    f"{_OWN}/bin/nvcc": "bin",
    f"{_OWN}/bin/crt": "bin",
    f"{_OWN}/libdevice/*": "nvvm/libdevice",
    "usr/include/*": "include",
    "usr/lib/*-linux-gnu/libcuda*.a": "lib64",
}
_PROFILE = """\
TOP = $(_HERE_)/..
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(TOP)/nvvm/bin:$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64"
"""


def unpack(folder: Path, version: str = VERSION) -> Path:
    profile = folder / "bin" / "nvcc.profile"
    if profile.exists():
        return folder
    remove_tree(folder)
    folder.mkdir(parents=True)
    with (
        progress.step(f"Unpacking CUDA {version} from Debian"),
        tempfile.TemporaryDirectory(dir=folder) as name,
    ):
        scratch = Path(name)
        debian.run_apt("deb", f"{_SUITES[version]} non-free", ["download", *_PACKAGES], scratch)
        for package in scratch.glob("*.deb"):
            if subprocess.run(["dpkg-deb", "--extract", package, scratch]).returncode:
                raise Unavailable(f"dpkg-deb cannot unpack {package.name}.\nSet CUDA_HOME instead.")
        for pattern, target in _MOVES.items():
            (folder / target).mkdir(parents=True, exist_ok=True)
            for path in list(scratch.glob(pattern)):
                shutil.move(path, folder / target / path.name)
    profile.write_text(_PROFILE)
    return folder
