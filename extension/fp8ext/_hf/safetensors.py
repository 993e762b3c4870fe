"""Reads and writes the safetensors format, one tensor at a time.

The safetensors library cannot serve: it gives and takes FP8 only as torch's float8 types, which
came with 2.1, and a PyTorch module need not have it.
"""

from __future__ import annotations

import ctypes
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

E4M3 = "F8_E4M3"  # read and written as uint8
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_VERSION_KEY, _VERSION = "fp8ext_format", "1"
_MOST_HEADER_BYTES = 100_000_000


class TensorInfo(NamedTuple):
    """Where a tensor is in its file. `kind` is the format's name for its type."""

    path: Path
    name: str
    kind: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def dtype(self) -> torch.dtype:
        if self.kind != E4M3 and self.kind not in _DTYPES:
            raise ValueError(f"{self.path}: {self.name} is {self.kind}, which fp8ext cannot read")
        return _DTYPES.get(self.kind, torch.uint8)

    def check(self) -> None:
        size = torch.empty(0, dtype=self.dtype).element_size()
        if math.prod(self.shape) * size != self.end - self.start:
            raise ValueError(f"{self.path}: the bytes of {self.name} do not fit its shape")

    def read(self) -> torch.Tensor:
        self.check()
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.start)
            if file.readinto(_memory_of(tensor)) != self.end - self.start:
                raise ValueError(f"{self.path} ends within {self.name}")
        return tensor


def _memory_of(tensor: torch.Tensor) -> Any:
    size = tensor.numel() * tensor.element_size()
    return (ctypes.c_char * size).from_address(tensor.data_ptr())


def read_header(path: Path) -> dict[str, TensorInfo]:
    with path.open("rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
        try:
            if length > min(size - 8, _MOST_HEADER_BYTES):
                raise ValueError
            header = json.loads(file.read(length))
            version = (header.pop("__metadata__", None) or {}).get(_VERSION_KEY, _VERSION)
            found = {name: _parse_info(path, name, header[name], 8 + length) for name in header}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(
                f"{path} is no safetensors file. If it came from git, run git lfs pull."
            ) from None
    if version != _VERSION:
        raise ValueError(f"{path} has format {version}, and this fp8ext reads {_VERSION}. Upgrade.")
    if any(info.end > size for info in found.values()):
        raise ValueError(f"{path} is cut short. Copy or download it again.")
    return found


def _parse_info(path: Path, name: str, record: Mapping[str, Any], base: int) -> TensorInfo:
    shape, (start, end) = tuple(record["shape"]), record["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
        raise ValueError
    return TensorInfo(path, name, str(record["dtype"]), shape, base + start, base + end)


def write(path: Path, tensors: Mapping[str, tuple[torch.Tensor, bool]]) -> None:
    """Write a file of `tensors`, each of which comes with whether it is E4M3 data."""
    kinds = {dtype: kind for kind, dtype in _DTYPES.items()}
    # The widest first, so that each is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1][0].element_size())
    header: dict[str, Any] = {"__metadata__": {"format": "pt", _VERSION_KEY: _VERSION}}
    end = 0
    for name, (tensor, is_fp8) in ordered:
        if tensor.dtype not in kinds:
            raise ValueError(f"{name} is {tensor.dtype}, which fp8ext cannot write")
        start, end = end, end + tensor.numel() * tensor.element_size()
        kind = E4M3 if is_fp8 else kinds[tensor.dtype]
        header[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, (tensor, _) in ordered:
            here = tensor.detach().cpu().contiguous()
            file.write(_memory_of(here))
