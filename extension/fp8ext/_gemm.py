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

from fp8ext import _compat, _cublaslt
from fp8ext._blocks import TENSOR
from fp8ext._formats import format_number
from fp8ext._library import ops
from fp8ext._recipe import Recipe
from fp8ext._tensor import QuantizedTensor

BACKENDS = ("cublaslt", "bfloat16", "float32")  # the last two decode into that type
DECODED = (None, "float32", "bfloat16")  # by the binding's numbers


class Operand(NamedTuple):
    q: QuantizedTensor
    axis: int  # that the product contracts

    @property
    def size(self) -> int:
        """Along the axis that the product keeps."""
        return self.q.shape[1 - self.axis]


class Options(NamedTuple):
    dtype: torch.dtype  # that the layer works in
    recipe: Recipe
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
    return _cublaslt.has_fp8_cores(device) and FORCED not in DECODED[1:]


def always_decodes(device: torch.device) -> bool:
    """Whether the binding can do a whole pass by itself, with no product for cuBLASLt."""
    return _forced != "cublaslt" and not prefers_transposed(device)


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


def allows_bfloat16(device: torch.device) -> bool:
    """Whether work on 16-bit tensors may be done in bfloat16 rather than float32."""
    return (
        _forced != "float32" and _has_bfloat16(device) and not why_unavailable("bfloat16", device)
    )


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

    operands = [tensor for x in (a, b) for tensor in (x.q.codes, x.q.scale_inv)]
    settings = [n for x in (a, b) for n in (format_number(x.q.format), *x.q._block, x.axis)]
    narrow = is_narrow(device, options.dtype, options.recipe)
    out, backend = ops.decoded_product(operands, settings, bias, dtype, narrow)
    return out, DECODED[backend]


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"the matrix product {_forced!r} cannot run here: {reason}")


def is_narrow(device: torch.device, dtype: torch.dtype, recipe: Recipe) -> bool:
    """Whether a layer that works in `dtype` decodes to bfloat16."""
    if _forced == "bfloat16" and (reason := why_unavailable("bfloat16", device)):
        raise _refusal(reason)
    # Block scales go into the decoded values, which bfloat16 holds only for powers of two.
    exact = recipe.power_of_two or recipe.scaling != "blockwise"
    return dtype != torch.float32 and exact and allows_bfloat16(device)
