"""Hands out patched files in place of torch's own, and loads patched kernels after torch.

It is installed as the package fp8build_hotfix, which a .pth file starts.
"""

from __future__ import annotations

import ctypes
import glob
import importlib.machinery
import json
import os
import sys
import types
import warnings
import zlib
from collections.abc import Sequence

_HERE = os.path.dirname(os.path.abspath(__file__))
LIBRARY = "libhotfix.so"


def fingerprint(torch: str, paths: Sequence[str]) -> list[int]:
    """Changes when another build of torch is installed in that folder."""
    marks = [
        os.path.getsize(path)
        for path in sorted(glob.glob(f"{glob.escape(torch)}/lib/libtorch*.so"))
    ]
    for path in ("torch/version.py", *paths):
        if os.path.exists(original := os.path.join(torch, path.partition("/")[2])):
            with open(original, "rb") as file:
                marks.append(zlib.crc32(file.read()))
    return marks


class _Loader(importlib.machinery.SourceFileLoader):
    """The module keeps its __file__, from which torch finds its headers and libraries."""

    patched = ""

    def get_code(self, fullname: str) -> types.CodeType | None:
        if not self.patched:
            return super().get_code(fullname)
        return compile(self.get_data(self.patched), self.patched, "exec", dont_inherit=True)

    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        if module.__name__ == "torch" and os.path.exists(library := os.path.join(_HERE, LIBRARY)):
            _load_quietly(library)


def _load_quietly(library: str) -> None:
    """torch warns of each kernel that is replaced, which here is the purpose."""
    try:
        saved = os.dup(2)
    except OSError:  # there is no standard error
        ctypes.CDLL(library)
        return
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        ctypes.CDLL(library)
    finally:
        os.dup2(saved, 2)
        os.close(saved)


class _Finder:
    def __init__(self) -> None:
        with open(os.path.join(_HERE, "hotfix.json"), encoding="utf-8") as file:
            self._manifest = json.load(file)
        self._fits = False
        self._patched = {
            path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path
            for path in self._manifest["python"]
            if os.path.exists(os.path.join(_HERE, path))
        }

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" and not (self._fits and name in self._patched):
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if name == "torch" and not (spec and spec.origin and self._is_its_torch(spec.origin)):
            return None
        if spec is None:  # the patch adds this file
            origin = os.path.join(self._manifest["torch"], self._patched[name].partition("/")[2])
            is_package = origin.endswith("/__init__.py")
            spec = importlib.machinery.ModuleSpec(name, None, origin=origin, is_package=is_package)
            spec.has_location = True
        loader = spec.loader = _Loader(name, str(spec.origin))
        loader.patched = os.path.join(_HERE, self._patched[name]) if name in self._patched else ""
        return spec

    def _is_its_torch(self, origin: str) -> bool:
        torch, manifest = os.path.dirname(origin), self._manifest
        self._fits = fingerprint(torch, manifest["python"]) == list(manifest["fingerprint"])
        if not self._fits:
            warnings.warn(
                f"PyTorch-hotfix is not applied: it was built for another torch than that in "
                f"{torch}. Build it again with fp8build, or unload it.",
                RuntimeWarning,
                stacklevel=1,
            )
        return self._fits


def start() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
