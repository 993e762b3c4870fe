"""The product on FP8 tensor cores: finding cuBLASLt, and the padding and layouts that it needs."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from fp8ext._blocks import TENSOR
from fp8ext._formats import format_number
from fp8ext._library import ops
from fp8ext._recipe import BLOCK
from fp8ext._tensor import QuantizedTensor

# The values of fp8k_scaling, for an operand that is contracted along its rows.
_SCALINGS = {TENSOR: 0, (1, 0): 1, (1, BLOCK): 2, (BLOCK, BLOCK): 3}
_NAME = "libcublasLt.so"


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def has_fp8_cores(device: torch.device) -> bool:
    return capability(device) >= (8, 9)


def candidates() -> Iterator[str]:
    """torch's own comes first. Wheels keep it where the system's loader does not look."""
    if chosen := os.environ.get("FP8EXT_CUBLASLT"):
        yield chosen
        return
    yield from re.findall(rf"/\S*/{re.escape(_NAME)}\S*", Path("/proc/self/maps").read_text())[:1]
    places = [(folder, "nvidia/*/lib") for folder in sys.path if folder]
    if home := os.environ.get("CUDA_HOME"):
        places += [(home, "lib64"), (home, "targets/*/lib")]
    for folder, pattern in places:
        yield from map(str, sorted(Path(folder).glob(f"{pattern}/{_NAME}.*"), reverse=True))
    yield from (f"{_NAME}.{major}" for major in (13, 12, 11))


@functools.cache
def _version() -> int | str:
    """That of the first library that loads, or why none does."""
    refusals = []
    for path in candidates():
        answer: str = ops.load_cublaslt(path)
        if answer.isdigit():
            return int(answer)
        refusals.append(f"{path}: {answer}")
    return f"there is no usable cuBLASLt ({refusals[0]}). Name one in FP8EXT_CUBLASLT"


def why_unavailable(device: torch.device) -> str | None:
    if not has_fp8_cores(device):
        return f"{device} has no FP8 tensor cores"
    version = _version()
    if isinstance(version, str):
        return version
    if capability(device) == (8, 9) and version < 120100:
        return "FP8 on capability 8.9 needs the cuBLASLt of CUDA 12.1"
    return None


def _padded(x: torch.Tensor, rows: int, cols: int, value: float) -> torch.Tensor:
    """`x`, contiguous, and filled up to multiples of `rows` and `cols`."""
    below, right = -x.shape[0] % rows, -x.shape[1] % cols
    if below or right:
        x = torch.nn.functional.pad(x, (0, right, 0, below), value=value)
    return _aligned(x.contiguous())


def _aligned(x: torch.Tensor) -> torch.Tensor:
    return x.clone() if x.is_cuda and x.data_ptr() % 256 else x


def _laid_out(q: QuantizedTensor) -> list[torch.Tensor]:
    """Codes and inverse scales as fp8k_operand describes them."""
    rows, depth = max(16, q._block[0]), max(16, q._block[1])
    if q._block == TENSOR:
        scales = _aligned(q.scale_inv)
    elif q._block == (BLOCK, BLOCK):
        scales = _padded(q.scale_inv, 1, 4, 1)
    else:
        scales = _padded(q.scale_inv.t(), 1, rows, 1)
    return [_padded(q.codes, rows, depth, 0), scales]


def product(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    fast: bool,
) -> torch.Tensor | None:
    """`a @ b.T + bias`, or None if cuBLASLt has no kernel for it."""
    operands = [*_laid_out(a), *_laid_out(b)]
    settings = [number for q in (a, b) for number in (format_number(q.format), _SCALINGS[q._block])]
    shape = (a.shape[0], b.shape[0])
    out = a.codes.new_empty((len(operands[0]), len(operands[2])), dtype=dtype)
    fused = None
    # Beside a float32 result, cuBLASLt would want the bias in bfloat16.
    if bias is not None and dtype != torch.float32 and a._block == TENSOR:
        fused = _padded(bias.to(dtype)[None], 1, 16, 0)
    if not ops.cublaslt_matmul(operands, [*settings, int(fast)], fused, out):
        return None
    if out.shape != shape:
        out = out[: shape[0], : shape[1]].clone(memory_format=torch.contiguous_format)
    return out if bias is None or fused is not None else out.add_(bias)
