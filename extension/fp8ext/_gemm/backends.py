"""Chooses the back end for FP8 GEMMs: cuBLASLt, or decoding for torch's own GEMM."""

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

from fp8ext._gemm import cublaslt
from fp8ext._native import compat
from fp8ext._quant.recipe import Recipe

BACKENDS = ("cublaslt", "bfloat16", "float32")  # the last two decode into that type
_BY_NUMBER = (None, "float32", "bfloat16", "cublaslt")  # as the binding reports them


class Choice(NamedTuple):
    """The fields of the binding's LayerSettings that say how it multiplies."""

    cublaslt: bool
    cublaslt_row_scales: bool
    decode_to_bfloat16: bool


def _checked(name: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"unknown GEMM back end {name!r}: choose from {', '.join(BACKENDS)}")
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
    """Make all threads use this back end. A GEMM on a device that lacks it is an error."""
    global _forced
    before, _forced = _forced, _checked(name)
    try:
        yield
    finally:
        _forced = before


@functools.cache
def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return cublaslt.capability(device) >= (8, 0)
    native = re.search(r"\b(avx512_bf16|amx_bf16)\b", Path("/proc/cpuinfo").read_text())
    return bool(native) and compat.onednn_has_bfloat16()


def why_unavailable(name: str, device: torch.device) -> str | None:
    if name == "cublaslt":
        return cublaslt.why_unavailable(device)
    # Outside oneDNN, torch's bfloat16 GEMM is tens of times slower, and in old releases it also
    # sums in bfloat16.
    enabled = device.type == "cuda" or torch.backends.mkldnn.enabled
    if name == "bfloat16" and not (_has_bfloat16(device) and enabled):
        return f"{device} has no native bfloat16 GEMM"
    return None


def allows_bfloat16(device: torch.device) -> bool:
    """Return whether work on 16-bit tensors may be done in bfloat16 rather than float32."""
    return _forced != "float32" and not why_unavailable("bfloat16", device)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"fp8ext is not using this GPU's FP8 tensor cores: {reason}.", stacklevel=2)


def switches() -> tuple[str | None, bool]:
    """Return all that `choose` reads besides its arguments."""
    return _forced, torch._C._get_mkldnn_enabled()


def choose(device: torch.device, dtype: torch.dtype, recipe: Recipe) -> Choice:
    """Return the back end for a layer that works in `dtype`."""
    if _forced and (reason := why_unavailable(_forced, device)):
        raise _refusal(reason)
    # Block scales go into the decoded values, which bfloat16 holds only for powers of two.
    exact = recipe.power_of_two or recipe.scaling != "blockwise"
    to_bfloat16 = dtype != torch.float32 and exact and allows_bfloat16(device)
    if _forced in (None, "cublaslt") and cublaslt.has_fp8_cores(device):
        reason = cublaslt.why_unavailable(device)
        no_modes = reason or cublaslt.why_no_scale_modes(device)
        # Row scales can be applied to the sums instead, and block scales cannot.
        if not reason and no_modes and recipe.scaling == "blockwise":
            reason = f"the recipe has block scales, but {no_modes}"
        if not reason:
            return Choice(True, not no_modes, to_bfloat16)
        _report_fallback(reason)
    return Choice(False, False, to_bfloat16)


def checked_name(number: int, chose_cublaslt: bool) -> str | None:
    """Return the name of the back end that a pass has used, if it had anything to multiply."""
    name = _BY_NUMBER[number]
    if chose_cublaslt and name not in (None, "cublaslt"):
        _report_fallback("its cuBLASLt has no kernel for the shape and type of a layer")
    return name


def _report_fallback(reason: str) -> None:
    """Warn once that FP8 tensor cores go unused, or raise if they were forced."""
    if _forced:
        raise _refusal(reason)
    _warn_once(reason)


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"the GEMM back end {_forced!r} cannot run here: {reason}")
