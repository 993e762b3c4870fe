"""Reads and writes the safetensors format, one tensor at a time.

The safetensors library cannot serve: it gives and takes FP8 only as torch's float8 types, which
came with 2.1, and a PyTorch module need not have it.
"""

from __future__ import annotations

import ctypes
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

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
# The bits of each type that the format has.
_BITS = {
    "F4": 4,
    **dict.fromkeys(["F6_E2M3", "F6_E3M2"], 6),
    **dict.fromkeys(["BOOL", "U8", "I8", E4M3, "F8_E5M2", "F8_E8M0"], 8),
    **dict.fromkeys(["F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8),
    **dict.fromkeys(["I16", "U16", "F16", "BF16"], 16),
    **dict.fromkeys(["I32", "U32", "F32"], 32),
    **dict.fromkeys(["I64", "U64", "F64", "C64"], 64),
}
_VERSION_KEY = "fp8ext_format"
# The tensors are those of the model in memory, or have gone through transformers' conversions.
OWN_NAMES, CONVERTED_NAMES = "1", "2"
_MOST_HEADER_BYTES = 100_000_000


class TensorInfo(NamedTuple):
    """Where a tensor is in its file. `kind` is the format's name for its type."""

    path: Path
    name: str
    kind: str
    shape: tuple[int, ...]
    start: int
    end: int
    version: str | None = None  # of the file, if fp8ext wrote it

    @property
    def dtype(self) -> torch.dtype:
        if self.kind != E4M3 and self.kind not in _DTYPES:
            raise ValueError(f"{self.path}: {self.name} is {self.kind}, which fp8ext cannot read")
        return _DTYPES.get(self.kind, torch.uint8)

    def read(self) -> torch.Tensor:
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
    """Return the file's tensors, after the checks that the safetensors library makes."""
    with path.open("rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
        if length > min(size - 8, _MOST_HEADER_BYTES):
            raise ValueError(
                f"{path} is no safetensors file. If it came from git, run git lfs pull."
            )
        text = file.read(length)
    try:
        header = json.loads(text.decode(), object_pairs_hook=_unique, parse_constant=_no_constant)
        if not isinstance(header, dict):
            raise ValueError("it is no JSON object")
        metadata = _checked_metadata(header.pop("__metadata__", None))
        found = {name: _parse_info(path, name, header[name], 8 + length) for name in header}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} has a bad safetensors header: {error}") from None
    if (version := metadata.get(_VERSION_KEY)) not in (None, OWN_NAMES, CONVERTED_NAMES):
        raise ValueError(f"{path} has format {version}, and this fp8ext reads 1 and 2. Upgrade.")
    _check_layout(path, found.values(), 8 + length, size)
    return {name: info._replace(version=version) for name, info in found.items()}


def _unique(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has {key} twice")
        found[key] = value
    return found


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _checked_metadata(metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(x, str) for x in metadata.values()):
        raise ValueError("its __metadata__ must map names to strings")
    return metadata


def _parse_info(path: Path, name: str, record: object, base: int) -> TensorInfo:
    fields = record if isinstance(record, dict) else {}
    kind, shape, offsets = (fields.get(key) for key in ("dtype", "shape", "data_offsets"))
    if not isinstance(kind, str) or kind not in _BITS:
        raise ValueError(f"{name} has the unknown dtype {kind!r}")
    if not (isinstance(shape, list) and isinstance(offsets, list) and len(offsets) == 2):
        raise ValueError(f"{name} needs a shape and two data_offsets")
    if not all(type(number) is int and 0 <= number < 2**64 for number in (*shape, *offsets)):
        raise ValueError(f"{name} has a size or offset that is no 64-bit count")
    if math.prod(shape) * _BITS[kind] != 8 * (offsets[1] - offsets[0]):
        raise ValueError(f"the bytes of {name} do not fit its shape")
    return TensorInfo(path, name, kind, tuple(shape), base + offsets[0], base + offsets[1])


def _check_layout(path: Path, infos: Iterable[TensorInfo], start: int, size: int) -> None:
    """Raise unless the tensors fill the file from `start` on, each with bytes of its own."""
    end, last = start, "the header"
    for info in sorted(infos, key=lambda info: (info.start, info.end)):
        if info.start < end:
            raise ValueError(f"{path}: {last} and {info.name} lie on the same bytes")
        if info.start > end:
            raise ValueError(f"{path} has a gap between {last} and {info.name}")
        end, last = info.end, info.name
    if end != size:
        fault = "is cut short" if end > size else f"has {size - end} bytes after its last tensor"
        raise ValueError(f"{path} {fault}. Copy or download it again.")


def write(path: Path, tensors: Mapping[str, tuple[torch.Tensor, bool]], version: str) -> None:
    """Write a file of `tensors`, each of which comes with whether it is E4M3 data."""
    kinds = {dtype: kind for kind, dtype in _DTYPES.items()}
    # The widest first, so that each is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1][0].element_size())
    header: dict[str, Any] = {"__metadata__": {"format": "pt", _VERSION_KEY: version}}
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
