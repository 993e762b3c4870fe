"""The arithmetic of cuBLASLt's double, as a library for host memory."""

from __future__ import annotations

import ctypes
import subprocess
from pathlib import Path

_SOURCE = Path(__file__).parent / "simulation/cublaslt/tensor_core.cpp"
_SMALLEST_NORMAL = {"e4m3": 2.0**-6, "e5m2": 2.0**-14}


class Operand(ctypes.Structure):
    _fields_ = (
        ("values", ctypes.c_void_p),
        ("rows", ctypes.c_int64),
        ("stride", ctypes.c_int64),
        ("smallest_normal", ctypes.c_float),
    )

    @classmethod
    def at(cls, address: int, rows: int, stride: int, format: str) -> Operand:
        """`address` is that of float32 values."""
        return cls(address, rows, stride, _SMALLEST_NORMAL[format])


class TensorCores:
    def __init__(self, folder: Path) -> None:
        """Compiles the model into `folder`."""
        path = folder / "libtensor_core.so"
        flags = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-shared", "-fPIC"]
        subprocess.run(["g++", *flags, str(_SOURCE), "-o", str(path)], check=True)
        self._library = ctypes.CDLL(str(path))
        self.promotion_interval: int = self._library.tensor_core_promotion_interval()

    def accumulate(self, a: Operand, b: Operand, depth: int, capability: int, sums: int) -> None:
        """Adds `a @ b.T` to the float32 matrix at `sums`, by one chain of instructions."""
        group = self._library.tensor_core_group(capability)
        operands = ctypes.byref(a), ctypes.byref(b), ctypes.c_int64(depth)
        self._library.tensor_core_accumulate(*operands, group, ctypes.c_void_p(sums))
