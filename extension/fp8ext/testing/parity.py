"""Exact comparisons of fp8ext with the reference, and digests to compare runs by."""

from __future__ import annotations

import functools
import hashlib
import math
import struct
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fp8ext
from fp8ext._quant.granularity import Granularity
from fp8ext.testing import reference
from fp8ext.testing.inputs import integer_type


def block_numbers(shape: Sequence[int], granularity: Granularity) -> Tensor:
    """Return the index of each element's scale, for a tensor of `shape`."""
    cols = shape[-1] if shape else 1
    rows = math.prod(shape[:-1])
    named = {"tensor": (rows, cols), "row": (1, cols), "column": (rows, 1)}
    height, width = named[granularity] if isinstance(granularity, str) else granularity
    down = torch.tensor([row // height for row in range(rows)], dtype=torch.int64)
    across = torch.tensor([col // width for col in range(cols)], dtype=torch.int64)
    return (down[:, None] * math.ceil(cols / max(width, 1)) + across).reshape(tuple(shape))


def _distinct(blocks: Tensor, numbers: Tensor) -> tuple[list[int], Tensor, Tensor]:
    """Return the distinct pairs of block and number as two columns, and each element's row."""
    pairs, where = torch.unique(blocks * 2**32 + numbers.long() + 2**31, return_inverse=True)
    return (pairs >> 32).tolist(), (pairs % 2**32 - 2**31).to(numbers.dtype), where


def assert_quantize_matches(x: Tensor, format: str, **options: Any) -> fp8ext.QuantizedTensor:
    """Call `fp8ext.quantize`, check every byte of the result, and return it."""
    q = fp8ext.quantize(x, format, **options)

    granularity = options.get("granularity", "tensor")
    bits = x.detach().cpu().contiguous().view(integer_type(x.dtype))
    blocks, distinct, where = _distinct(block_numbers(x.shape, granularity), bits)
    values = distinct.view(x.dtype).float().tolist()
    members: list[list[float]] = [[] for _ in range(max(blocks, default=-1) + 1)]
    for block, value in zip(blocks, values):
        members[block].append(value)
    if granularity == "tensor":
        members = members or [[]]
    given = options.get("scale")
    each = torch.as_tensor(given).flatten().tolist() if given is not None else [None] * len(members)
    shaping = {name: options[name] for name in ("margin", "power_of_two") if name in options}
    wanted = [
        (largest, *reference.scales(largest, format, scale=scale, **shaping))
        for largest, scale in zip(map(reference.amax, members), each)
    ]
    for column, name in enumerate(("amax", "scale", "scale_inv")):
        grid = getattr(q, name)
        shape = () if granularity == "tensor" else grid.shape
        _assert_kind(name, grid, torch.float32, shape, x.device)
        found, expected = grid.flatten().tolist(), [row[column] for row in wanted]
        if list(map(repr, found)) != list(map(repr, expected)):
            raise AssertionError(f"{name} is {found[:20]}, not {expected[:20]}")

    scales = array("d", [wanted[block][1] for block in blocks]).tobytes()
    data = _reference_data(array("d", values).tobytes(), scales, format)[where].reshape(x.shape)
    # First, since reading `codes` would have the transpose made anew.
    data_t = q.transposed().codes.cpu() if options.get("transpose") else None
    _assert_kind("codes", q.codes, torch.uint8, x.shape, x.device)
    _assert_equal(f"{format} bytes", q.codes.cpu(), data, x)
    if data_t is not None:
        _assert_equal("transposed bytes", data_t, data.t(), x.t())
    return q


def assert_dequantize_matches(q: fp8ext.QuantizedTensor, dtype: torch.dtype) -> Tensor:
    """Call `q.dequantize`, check every bit of the result (any NaN is one), and return it."""
    out = q.dequantize(dtype=dtype)
    _assert_kind("the result", out, dtype, q.shape, q.device)
    blocks, data, where = _distinct(block_numbers(q.shape, q.granularity), q.codes.cpu())
    grid = q.scale_inv.flatten().tolist()
    scales = array("d", [grid[block] for block in blocks]).tobytes()
    table = _reference_values(bytes(data.tolist()), scales, q.format, str(dtype).split(".")[-1])
    wanted = table[where].reshape(q.shape)
    _assert_equal("float32 bits", _canonical_bits(out), _canonical_bits(wanted), q.codes)
    return out


def digest(*results: fp8ext.QuantizedTensor | Tensor) -> str:
    """Return a hash of FP8 data, scales and values, for `record_property("digest:NAME", ...)`."""
    tensors: list[Tensor] = []
    for result in results:
        if isinstance(result, Tensor):
            tensors.append(result)
        else:
            tensors += [result.codes, result.scale, result.scale_inv]
    hashed = hashlib.sha256()
    for tensor in tensors:
        numbers = _canonical_bits(tensor) if tensor.is_floating_point() else tensor
        hashed.update(struct.pack(f"<{tensor.numel()}i", *numbers.flatten().tolist()))
    return hashed.hexdigest()


# These two take bytes, because as floats 0.0 and -0.0 would be one key.


@functools.lru_cache(maxsize=128)
def _reference_data(values: bytes, scales: bytes, format: str) -> Tensor:
    pairs = zip(array("d", values), array("d", scales))
    return torch.tensor([reference.quantize(*pair, format) for pair in pairs], dtype=torch.uint8)


@functools.lru_cache(maxsize=128)
def _reference_values(data: bytes, scales: bytes, format: str, dtype: str) -> Tensor:
    pairs = zip(data, array("d", scales))
    values = [reference.dequantize(*pair, format, dtype) for pair in pairs]
    return torch.tensor(values, dtype=torch.float32)


def _canonical_bits(values: Tensor) -> Tensor:
    wide = values.cpu().float().contiguous()
    return wide.view(torch.int32).masked_fill(wide.isnan(), 0x7FC00000)


def _assert_kind(
    name: str, x: Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> None:
    found, wanted = (x.dtype, tuple(x.shape), x.device), (dtype, tuple(shape), device)
    if found != wanted or not x.is_contiguous():
        raise AssertionError(f"{name}: {found} with strides {x.stride()}, not contiguous {wanted}")


def _assert_equal(name: str, found: Tensor, wanted: Tensor, x: Tensor) -> None:
    if found.shape != wanted.shape:
        raise AssertionError(f"{name} have the shape {found.shape}, not {wanted.shape}")
    wrong = (found != wanted).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{name}: {len(wrong)} of {found.numel()} are wrong. At {list(at)}, "
            f"{x[at].item()!r} gave {int(found[at]):#x}, not {int(wanted[at]):#x}."
        )
