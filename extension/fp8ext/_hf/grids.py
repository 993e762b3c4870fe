"""Moves the scales of FP8 weights between block shapes, which changes no value."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Union

import torch
from torch import Tensor

from fp8ext._experts import scale_grid
from fp8ext._linear.weight_only import Fp8Weight, grid_of
from fp8ext._quant.granularity import TENSOR, Block
from fp8ext._quant.recipe import BLOCK

Value = Union[Tensor, Fp8Weight, list[Fp8Weight]]  # a list stands for a 3-D weight of experts


def matrices_of(value: Value) -> list[Fp8Weight]:
    return value if isinstance(value, list) else [value] if isinstance(value, Fp8Weight) else []


def dequantized(value: Value, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return an FP8 weight's values in `dtype`, and any other tensor as it is."""
    if isinstance(value, list):
        return torch.stack([matrix.dequantize(dtype) for matrix in value])
    return value.dequantize(dtype) if isinstance(value, Fp8Weight) else value


def regridded(weight: Fp8Weight, block: Block) -> Tensor:
    """Return the weight's scales, each repeated for the smaller blocks within its own."""
    if block == TENSOR:
        return weight.scale_inv.reshape(())
    scales = weight.scale_inv.reshape(grid_of(weight.data.shape, weight.block) or (1, 1))
    return scale_grid.spread(scales, weight.data.shape, weight.block, block)


def common_block(weights: Sequence[Fp8Weight]) -> Block:
    """Return the largest block that lies within the blocks of all the weights."""
    rows, cols = (math.gcd(*sides) for sides in zip(*(weight.block for weight in weights)))
    return rows, cols


def by_element(value: Value) -> tuple[Tensor, Tensor]:
    """Return an FP8 weight's data, and a scale for each element."""
    found = [(matrix.data, regridded(matrix, (1, 1))) for matrix in matrices_of(value)]
    data, scales = map(torch.stack, zip(*found)) if isinstance(value, list) else found[0]
    return data, scales


def from_elements(data: Tensor, scales: Tensor) -> Value:
    """Undo `by_element`, with the largest blocks whose scales are equal."""
    if data.dim() == 3:
        return [_matrix(*pair) for pair in zip(data, scales)]
    if data.dim() == 2:
        return _matrix(data, scales)
    return Fp8Weight(data, scales.new_ones(()), TENSOR).dequantize(torch.float32) * scales


def _matrix(data: Tensor, scales: Tensor) -> Fp8Weight:
    sides = []
    for lines in (scales, scales.t()):
        starts = (lines[1:] != lines[:-1]).any(1).nonzero().flatten().add(1).tolist()
        side = functools.reduce(math.gcd, starts, 0)
        sides.append(side and (math.gcd(side, len(lines)) if side % BLOCK else BLOCK))
    grid = scales[:: sides[0] or len(scales), :: sides[1] or scales.shape[1]]
    return Fp8Weight(data, grid.clone(), (sides[0], sides[1]))
