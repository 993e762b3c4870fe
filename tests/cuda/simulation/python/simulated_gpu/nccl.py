"""A stand-in for NCCL: a group of gloo, to which torch/ops.cpp hands CUDA tensors."""

from __future__ import annotations

import types
from typing import Any


def install(c10d: Any) -> None:
    class ProcessGroupNCCL(c10d.ProcessGroupGloo):  # type: ignore[misc]
        Options = types.SimpleNamespace
        _group_start = _group_end = staticmethod(lambda: None)  # around sends, in PyTorch 1.11

        def __init__(self, store: Any, rank: int, size: int, options: Any) -> None:
            super().__init__(store, rank, size, timeout=options._timeout)

    c10d.ProcessGroupNCCL, c10d._NCCL_AVAILABLE = ProcessGroupNCCL, True
