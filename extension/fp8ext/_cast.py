"""Casts to and from FP8."""

from __future__ import annotations

import numbers

import torch

from fp8ext._formats import format_number
from fp8ext._library import ops
from fp8ext._tensor import QuantizedTensor

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FLOAT32 = torch.finfo(torch.float32)


def quantize(
    x: torch.Tensor,
    format: str = "e4m3",
    *,
    scale: float | torch.Tensor | None = None,
    granularity: str = "tensor",
    power_of_two: bool = False,
    margin: int = 0,
    transpose: bool = False,
) -> QuantizedTensor:
    """Casts `x` to FP8: `code = round_to_nearest_even(clamp(float32(x) * scale))`.

    Args:
        x: float32, float16 or bfloat16, with any strides, on the CPU or a CUDA device.
        format: "e4m3" or "e5m2".
        scale: A positive float, or a float32 tensor of one element on the device of `x`. With
            it, `x` is read once and the result's `amax` comes from that same pass. Without it,
            `scale = fp8_max / max(amax, 2**-40) / 2**margin`.
        granularity: What shares a scale: "tensor".
        power_of_two: Round the computed scale down to a power of two.
        margin: Binades of headroom in the computed scale, from 0 to 23.
        transpose: Write the transposed codes of a matrix in the same pass, for `transposed()`.
    """
    x = _checked(x)
    number = format_number(format)
    if granularity != "tensor":
        raise ValueError(f"granularity must be 'tensor', not {granularity!r}")
    if not isinstance(margin, int):
        raise TypeError(f"margin must be an integer, not {margin!r}")
    if scale is None:
        outputs = ops.quantize(x, number, margin, power_of_two, transpose)
    elif margin or power_of_two:
        raise ValueError("margin and power_of_two shape a computed scale: leave them or scale out")
    else:
        outputs = ops.quantize_with_scale(x, number, _scale_tensor(scale, x), transpose)
    codes, codes_t, used, scale_inv, largest = outputs
    result = QuantizedTensor(codes, used, scale_inv, format, amax=largest)
    if transpose:
        result._cache_transpose(codes_t)
    return result


def dequantize(q: QuantizedTensor, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The same as `q.dequantize(dtype=dtype)`."""
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"expected a QuantizedTensor, not {type(q).__name__}")
    return q.dequantize(dtype=dtype)


def amax(x: torch.Tensor) -> torch.Tensor:
    """The largest magnitude in `x` as a float32 scalar: NaN if `x` has one, 0 if it is empty."""
    largest: torch.Tensor = ops.amax(_checked(x))
    return largest


def _checked(x: torch.Tensor) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in _DTYPES:
        raise TypeError(f"expected float32, float16 or bfloat16, not {x.dtype}. Use x.float().")
    if x.layout != torch.strided or not (x.is_cuda or x.device.type == "cpu"):
        raise ValueError(f"expected a dense CPU or CUDA tensor, not {x.layout} on {x.device}")
    return x.detach() if x.requires_grad else x


def _scale_tensor(scale: float | torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if isinstance(scale, torch.Tensor):
        # Reading a scale on a GPU would wait for it. There a bad one shows as a NaN scale_inv.
        if scale.device.type == "cpu" and scale.numel() == 1:
            _check_scale(scale.item())
        return scale.detach()
    if isinstance(scale, bool) or not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a float or a tensor, not {type(scale).__name__}")
    _check_scale(float(scale))
    return torch.full((), float(scale), dtype=torch.float32, device=x.device)


def _check_scale(value: float) -> None:
    if not _FLOAT32.tiny <= value <= _FLOAT32.max:
        raise ValueError(f"scale must be positive and within float32's normal range, not {value}")
