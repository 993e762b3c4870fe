"""Products of FP8 matrices: through cuBLASLt, or by decoding for torch's own GEMM."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from fp8ext import _compat, _cublaslt, _scratch
from fp8ext._blocks import TENSOR
from fp8ext._formats import format_number
from fp8ext._library import ops
from fp8ext._recipe import Role
from fp8ext._tensor import QuantizedTensor

BACKENDS = ("cublaslt", "bfloat16", "float32")  # the last two decode into that type


class Operand(NamedTuple):
    q: QuantizedTensor
    axis: int  # that the product contracts
    role: Role
    decoded: dict[torch.dtype, torch.Tensor] | None = None  # shared by operands with one `q`

    @property
    def size(self) -> int:
        """Along the axis that the product keeps."""
        return self.q.shape[1 - self.axis]


class Options(NamedTuple):
    dtype: torch.dtype  # that the layer works in
    power_of_two: bool  # all scales are
    fast: bool = False  # a short accumulator is good enough


def _checked(name: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"unknown matrix product {name!r}: choose from {', '.join(BACKENDS)}")
    return name


def _forced_by_environment() -> str | None:
    setting = os.environ.get("FP8EXT_GEMM", "").strip()
    try:
        return _checked(setting.lower()) if setting else None
    except ValueError as error:
        raise ValueError(f"FP8EXT_GEMM={setting}: {error}") from None


FORCED = _forced = _forced_by_environment()


@contextlib.contextmanager
def force_gemm(name: str) -> Iterator[None]:
    """Makes all threads use this back end. A product on a device that lacks it is an error."""
    global _forced
    before, _forced = _forced, _checked(name)
    try:
        yield
    finally:
        _forced = before


def prefers_transposed(device: torch.device) -> bool:
    """Whether operands are best stored with their contracted axis last, as tensor cores need."""
    return _cublaslt.has_fp8_cores(device)


@functools.cache
def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return _cublaslt.capability(device) >= (8, 0)
    native = re.search(r"\b(avx512_bf16|amx_bf16)\b", Path("/proc/cpuinfo").read_text())
    return bool(native) and _compat.onednn_has_bfloat16()


def why_unavailable(name: str, device: torch.device) -> str | None:
    if name == "cublaslt":
        return _cublaslt.why_unavailable(device)
    # Outside oneDNN, torch's bfloat16 GEMM is tens of times slower, and in old releases it also
    # sums in bfloat16.
    enabled = device.type == "cuda" or torch.backends.mkldnn.enabled
    if name == "bfloat16" and not (_has_bfloat16(device) and enabled):
        return f"{device} has no native bfloat16 products"
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"fp8ext is not using this GPU's FP8 tensor cores: {reason}.", stacklevel=2)


def product(
    a: Operand, b: Operand, bias: torch.Tensor | None, dtype: torch.dtype, options: Options
) -> tuple[torch.Tensor, str | None]:
    """The matrix of a.size x b.size in `dtype`, and the back end, if one was needed."""
    device = a.q.device
    if not (a.q.codes.numel() and b.q.codes.numel()):
        zeros = torch.zeros(a.size, b.size, dtype=dtype, device=device)
        return (zeros if bias is None else zeros.add_(bias)), None
    if _forced == "cublaslt" or (_forced is None and _cublaslt.has_fp8_cores(device)):
        reason = _cublaslt.why_unavailable(device)
        if reason is None:
            left, right = (x.q if x.axis else x.q.transposed() for x in (a, b))
            out = _cublaslt.product(left, right, bias, dtype, options.fast)
            if out is not None:
                return out, "cublaslt"
            scales = "one scale" if left._block == TENSOR else "row or block scales (CUDA 12.9)"
            reason = f"its cuBLASLt has no kernel for {dtype} results with {scales}"
        if _forced:
            raise _refusal(reason)
        _warn_once(reason)

    inner = _inner_dtype(a, b, options)
    (x, x_scale), (y, y_scale) = _decoded(a, inner), _decoded(b, inner)
    raw = x.new_empty((a.size, b.size))
    torch.mm(x if a.axis else x.t(), y.t() if b.axis else y, out=raw)  # autocast leaves out= alone
    if x_scale is not None or y_scale is not None or bias is not None or dtype != inner:
        wide_bias = None if bias is None else bias.float().contiguous()
        raw = ops.rescale(raw, x_scale, y_scale, wide_bias, dtype)
    return raw, "bfloat16" if inner == torch.bfloat16 else "float32"


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"the matrix product {_forced!r} cannot run here: {reason}")


def _inner_dtype(a: Operand, b: Operand, options: Options) -> torch.dtype:
    """Never float16, in which the unscaled sums overflow."""
    reason = why_unavailable("bfloat16", a.q.device)
    if reason and _forced == "bfloat16":
        raise _refusal(reason)
    if reason or _forced == "float32" or options.dtype == torch.float32:
        return torch.float32
    # Block scales go into the decoded values, which bfloat16 holds only for powers of two.
    exact = options.power_of_two or not (_in_blocks(a) or _in_blocks(b))
    small = a.q.codes.numel() * b.size <= 16**3  # torch does not give these to oneDNN
    return torch.bfloat16 if exact and not small else torch.float32


def _in_blocks(x: Operand) -> bool:
    return x.q._block[x.axis] != 0


def _decoded(x: Operand, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The values, and the inverse scales that are still to be applied to the product."""
    q, inside = x.q, _in_blocks(x)
    known = {} if x.decoded is None else x.decoded
    if dtype not in known:
        known[dtype] = _scratch.like(q.codes, dtype, x.role)
        scales = (q._block, q.scale_inv) if inside else (TENSOR, None)
        ops.dequantize_into(q.codes, format_number(q.format), *scales, known[dtype])
    return known[dtype], None if inside else q.scale_inv
