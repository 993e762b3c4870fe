"""Hides this host's CUDA from a build for the CPU."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fp8build.host.prefix import Prefix
from fp8build.util.process import clean_environment


@contextlib.contextmanager
def without_cuda(prefix: Prefix) -> Iterator[dict[str, str]]:
    """Yield variables under which eb finds no nvcc and no GPU, as many a setup.py looks for them.

    An nvcc may be in /usr/bin, so its folder is replaced by one with links to the other programs.
    """
    folders = clean_environment(prefix.software)["PATH"].split(os.pathsep)
    folders.append(str(Path(sys.executable).parent))  # eb looks for itself
    prefix.build.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=prefix.build) as scratch:
        for number, folder in enumerate(folders):
            if os.path.exists(os.path.join(folder, "nvcc")):
                folders[number] = os.path.join(scratch, str(number))
                os.mkdir(folders[number])
                for name in set(os.listdir(folder)) - {"nvcc"}:
                    os.symlink(os.path.join(folder, name), os.path.join(folders[number], name))
        yield {"PATH": os.pathsep.join(folders), "CUDA_VISIBLE_DEVICES": ""}
