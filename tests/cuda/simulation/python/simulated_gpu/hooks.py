"""Steps in while torch is imported. A process that never imports torch pays nothing."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType

from simulated_gpu import device

# After each of torch's modules has run, `install` of ours gets it.
_AFTER = {
    "torch._C": "simulated_gpu.bindings",
    "torch.distributed.distributed_c10d": "simulated_gpu.nccl",
    "torch": "simulated_gpu.completion",
}


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, library: str) -> None:
        self.library = library

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _AFTER else None
        if spec is None or spec.loader is None:
            return None
        if name == "torch._C":
            device.load(self.library)  # torch looks for CUDA's hooks only once
        execute = spec.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            execute(module)
            importlib.import_module(_AFTER[name]).install(module)

        vars(spec.loader)["exec_module"] = execute_and_install
        return spec


def activate(library: str) -> None:
    """Give a torch that this process imports from now on the GPU in build.py's `library`."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(library))
