"""Exact comparisons of fp8ext with the reference, and digests to compare runs by."""

from __future__ import annotations

import functools
import hashlib
import math
import struct
from array import array
from typing import Any

import torch

import fp8ext
from fp8ext.testing import reference
from fp8ext.testing.inputs import integer_type


def assert_quantize_matches(x: torch.Tensor, format: str, **options: Any) -> fp8ext.QuantizedTensor:
    """Calls `fp8ext.quantize`, checks every byte of the result, and returns it."""
    q = fp8ext.quantize(x, format, **options)

    bits = x.detach().cpu().contiguous().view(integer_type(x.dtype))
    distinct, where = torch.unique(bits.to(torch.int32), return_inverse=True)
    values = distinct.to(bits.dtype).view(x.dtype).float().tolist()
    largest = reference.amax(values)
    given = options.get("scale")
    scale, scale_inv = reference.scales(
        largest,
        format,
        scale=None if given is None else float(given),
        margin=options.get("margin", 0),
        power_of_two=options.get("power_of_two", False),
    )
    for name, wanted in (("amax", largest), ("scale", scale), ("scale_inv", scale_inv)):
        scalar = getattr(q, name)
        _assert_kind(name, scalar, torch.float32, (), x.device)
        if not _same(scalar.item(), wanted):
            raise AssertionError(f"{name} is {scalar.item()!r}, not {wanted!r}")

    codes = _reference_codes(array("d", values).tobytes(), scale, format)[where].reshape(x.shape)
    _assert_kind("codes", q.codes, torch.uint8, x.shape, x.device)
    _assert_equal(f"{format} codes at scale {scale!r}", q.codes.cpu(), codes, x)
    if options.get("transpose"):
        _assert_equal("transposed codes", q.transposed().codes.cpu(), codes.t(), x.t())
    return q


def assert_dequantize_matches(q: fp8ext.QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    """Calls `q.dequantize`, checks every bit of the result (any NaN is one), and returns it."""
    out = q.dequantize(dtype=dtype)
    _assert_kind("the result", out, dtype, q.shape, q.device)
    name, scale_inv = str(dtype).split(".")[-1], q.scale_inv.item()
    table = [reference.dequantize(code, scale_inv, q.format, name) for code in range(256)]
    wanted = torch.tensor(table, dtype=torch.float32)[q.codes.cpu().long()]
    _assert_equal("float32 bits", _canonical_bits(out), _canonical_bits(wanted), q.codes)
    return out


def digest(*results: fp8ext.QuantizedTensor | torch.Tensor) -> str:
    """A hash of codes, scales and values, for `record_property("digest:NAME", ...)`."""
    tensors: list[torch.Tensor] = []
    for result in results:
        if isinstance(result, torch.Tensor):
            tensors.append(result)
        else:
            tensors += [result.codes, result.scale, result.scale_inv]
    hashed = hashlib.sha256()
    for tensor in tensors:
        numbers = _canonical_bits(tensor) if tensor.is_floating_point() else tensor
        hashed.update(struct.pack(f"<{tensor.numel()}i", *numbers.flatten().tolist()))
    return hashed.hexdigest()


@functools.lru_cache(maxsize=64)
def _reference_codes(doubles: bytes, scale: float, format: str) -> torch.Tensor:
    """Takes bytes, because as floats 0.0 and -0.0 would be one key."""
    codes = [reference.quantize(value, scale, format) for value in array("d", doubles)]
    return torch.tensor(codes, dtype=torch.uint8)


def _same(a: float, b: float) -> bool:
    return a == b or (math.isnan(a) and math.isnan(b))


def _canonical_bits(values: torch.Tensor) -> torch.Tensor:
    wide = values.cpu().float().contiguous()
    return wide.view(torch.int32).masked_fill(wide.isnan(), 0x7FC00000)


def _assert_kind(
    name: str, x: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> None:
    found, wanted = (x.dtype, tuple(x.shape), x.device), (dtype, tuple(shape), device)
    if found != wanted or not x.is_contiguous():
        raise AssertionError(f"{name}: {found} with strides {x.stride()}, not contiguous {wanted}")


def _assert_equal(name: str, found: torch.Tensor, wanted: torch.Tensor, x: torch.Tensor) -> None:
    if found.shape != wanted.shape:
        raise AssertionError(f"{name} have the shape {found.shape}, not {wanted.shape}")
    wrong = (found != wanted).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{name}: {len(wrong)} of {found.numel()} are wrong. At {list(at)}, "
            f"{x[at].item()!r} gave {int(found[at]):#x}, not {int(wanted[at]):#x}."
        )
