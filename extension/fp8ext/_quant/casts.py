"""Casts to and from FP8."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8ext._native.compat import CAN_COMPILE, bump_version, is_compiling
from fp8ext._native.library import is_capturing, ops
from fp8ext._quant.formats import format_number
from fp8ext._quant.granularity import TENSOR, Block, Granularity, block_of, granularity_of
from fp8ext._quant.recipe import Recipe, Role
from fp8ext._quant.tensor import QuantizedTensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FLOAT32 = torch.finfo(torch.float32)


class CastConfig(NamedTuple):
    """The arguments that the binding's casts take after `x`."""

    format: str
    block: Block
    margin: int
    power_of_two: bool
    scale: Tensor | None = None
    delayed: bool = False
    skip: Tensor | None = None

    @staticmethod
    def for_weight(recipe: Recipe, axis: int, scale: Tensor | None = None) -> CastConfig:
        """Return that of a weight whose `axis` a GEMM contracts. A `scale` is a delayed one."""
        block, delayed = recipe.block_of(Role.WEIGHT, axis), scale is not None
        return CastConfig("e4m3", block, recipe.margin, recipe.power_of_two, scale, delayed)

    def arguments(self) -> tuple[object, ...]:
        return format_number(self.format), *self[1:]


def quantize(
    x: Tensor,
    format: str = "e4m3",
    *,
    scale: float | Tensor | None = None,
    granularity: Granularity = "tensor",
    power_of_two: bool = False,
    margin: int = 0,
    transpose: bool = False,
    out: QuantizedTensor | None = None,
    skip: Tensor | None = None,
) -> QuantizedTensor:
    """Cast `x` to FP8: `code = round_to_nearest_even(clamp(float32(x) * scale))`.

    Args:
        x: float32, float16 or bfloat16, with any strides, on the CPU or a CUDA device.
        format: "e4m3" or "e5m2".
        scale: A positive float, or a float32 tensor beside `x` with a number for each scale. With
            it, `x` is read once and the result's `amax` comes from that same pass. Without it,
            `scale = fp8_max / max(amax, 2**-40) / 2**margin`.
        granularity: What shares a scale: "tensor", "row", "column", or a block shape such as
            (1, 128). Rows run along the last dimension.
        power_of_two: Round the computed scale down to a power of two.
        margin: Binades of headroom in the computed scale, from 0 to 23.
        transpose: Write the transposed FP8 data of a matrix in the same pass, for `transposed()`.
        out: An earlier result to write over. Its cached transpose is updated in place too.
        skip: With `out`, a float32 scalar beside `x`. While it is not zero, nothing is written.
            The device reads it, so it can differ between the replays of a CUDA graph.
    """
    x = _checked(x)
    block = block_of(granularity)
    if not isinstance(margin, int):
        raise TypeError(f"margin must be an integer, not {margin!r}")
    if scale is not None and (margin or power_of_two):
        raise ValueError("margin and power_of_two shape a computed scale: leave them or scale out")
    given = None if scale is None else _scale_tensor(scale, x, block)
    config = CastConfig(format, block, margin, power_of_two, given, False, skip)
    if out is not None:
        _check_out(out, x, config)
        q = cast_into(out, x, config, transpose=transpose)
    elif skip is not None:
        raise ValueError("skip needs out, which holds the result while the cast is skipped")
    else:
        q = cast(x, config, transpose=transpose)
    # A graph repeats this write unseen, and leaves out a transpose that is made later.
    if q._is_exposed or is_compiling() or (is_capturing(x.device) and not q._kept_transpose()):
        q._expose()
    return q


def cast(x: Tensor, config: CastConfig, *, transpose: bool = False) -> QuantizedTensor:
    """Quantize `x` without the checks of `quantize`."""
    data, data_t, scale, scale_inv, amax = ops.quantize(x, *config.arguments(), transpose)
    shared = granularity_of(config.block)
    result = QuantizedTensor(data, scale, scale_inv, config.format, amax=amax, granularity=shared)
    result._is_exposed = False
    if transpose:
        result._keep_transpose(data_t)
    return result


def cast_into(
    out: QuantizedTensor, x: Tensor, config: CastConfig, *, transpose: bool = False
) -> QuantizedTensor:
    """Quantize `x` into `out` and its cached transpose, without the checks of `quantize`."""
    kept = out._kept_transpose()
    data_t = kept.data_t if kept else out._transposed_data() if transpose else None
    if out.amax is None:
        out.amax = torch.zeros_like(out.scale)
    transposed = out._data.new_empty(0) if data_t is None else data_t
    tensors = [out._data, transposed, out.scale, out.scale_inv, out.amax]
    ops.quantize_into(x, *config.arguments(), tensors)
    if not is_compiling():
        for tensor in tensors:
            bump_version(tensor)
    if data_t is not None:
        out._keep_transpose(data_t)
    return out


def dequantize(q: QuantizedTensor, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the values of `q`, as `q.dequantize(dtype=dtype)` does."""
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"expected a QuantizedTensor, not {type(q).__name__}")
    return q.dequantize(dtype=dtype)


def amax(x: Tensor) -> Tensor:
    """Return the largest magnitude in `x` as a float32 scalar: NaN if it has one, 0 if empty."""
    largest: Tensor = ops.amax(_checked(x))
    return largest


def _checked(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in DTYPES:
        raise TypeError(f"expected float32, float16 or bfloat16, not {x.dtype}. Use x.float().")
    if x.layout != torch.strided or not (x.is_cuda or x.device.type == "cpu"):
        raise ValueError(f"expected a dense CPU or CUDA tensor, not {x.layout} on {x.device}")
    return x.detach() if x.requires_grad else x


def _check_out(out: QuantizedTensor, x: Tensor, config: CastConfig) -> None:
    if not isinstance(out, QuantizedTensor):
        raise TypeError(f"out must be a QuantizedTensor, not {type(out).__name__}")
    if (out.shape, out.format, out._block) != (x.shape, config.format, config.block):
        raise ValueError(
            f"out is {out}, but the result would be {config.format} of shape {tuple(x.shape)} with "
            f"granularity {granularity_of(config.block)!r}"
        )


def _scale_tensor(scale: float | Tensor, x: Tensor, block: Block) -> Tensor:
    if isinstance(scale, Tensor):
        # Reading a scale on a GPU would wait for it. There a bad one shows as a NaN scale_inv.
        if scale.device.type == "cpu" and not is_compiling() and scale.numel():
            for extreme in (scale,) if scale.numel() == 1 else (scale.min(), scale.max()):
                _check_scale(extreme.item())
        return scale.detach()
    if isinstance(scale, bool) or not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a float or a tensor, not {type(scale).__name__}")
    if block != TENSOR:
        raise ValueError("a float is one scale: give a tensor of scales, or granularity='tensor'")
    _check_scale(float(scale))
    return torch.full((), float(scale), dtype=torch.float32, device=x.device)


def _check_scale(value: float) -> None:
    if not _FLOAT32.tiny <= value <= _FLOAT32.max:
        raise ValueError(f"scale must be positive and within float32's normal range, not {value}")


def _scale_shape(x: Tensor, block: Sequence[int]) -> list[int]:
    if not any(block):
        return []
    leading, cols = list(x.shape[:-1]), x.shape[-1] if x.dim() else 1
    down, across = (
        (size + side - 1) // side if side else int(bool(size > 0))
        for size, side in zip((math.prod(leading), cols), block)
    )
    return [*leading, across] if block[0] == 1 else [down, across]


def _fake_quantize(x: Tensor, format: int, block: Sequence[int], *rest: Any) -> list[Tensor]:
    shapes = [x.shape, x.shape[::-1] if rest[-1] else [0]]
    return [
        *(x.new_empty(shape, dtype=torch.uint8) for shape in shapes),
        *(x.new_empty(_scale_shape(x, block), dtype=torch.float32) for _ in range(3)),
    ]


_FAKES: dict[str, Any] = {  # the shapes that the ops return, for torch.compile
    "amax": lambda x: x.new_empty((), dtype=torch.float32),
    "quantize": _fake_quantize,
    "quantize_into": lambda *_: None,
    "dequantize": lambda data, *rest: data.new_empty(data.shape, dtype=rest[-1]),
    "transpose": lambda data: data.new_empty(data.shape[::-1]),
}
for _name in _FAKES if CAN_COMPILE else ():
    torch.library.register_fake(f"fp8ext::{_name}", _FAKES[_name])
