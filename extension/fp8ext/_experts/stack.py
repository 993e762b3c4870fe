"""A stack: the FP8 data and the scales of one projection of all experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8ext._experts import scale_grid
from fp8ext._experts.interface import Projection
from fp8ext._quant.casts import CastConfig, cast
from fp8ext._quant.granularity import Block
from fp8ext._quant.recipe import Recipe, Role
from fp8ext._quant.tensor import QuantizedTensor


def seam_of(projection: Projection, part: int | None) -> int:
    """Return the rows that a block must divide so as to lie within the part; 0 for any."""
    if part is None or projection.parts == 1:
        return 0
    return 1 if projection.is_interleaved else projection.out_features // 2


def bands_of(outputs: slice, rows: int) -> slice:
    """Return the rows of a grid of scales that belong to `outputs`."""
    if not rows:
        return slice(None)
    return slice(outputs.start // rows, scale_grid.count_of(outputs.stop, rows), outputs.step)


def has_own_blocks_per_part(projection: Projection, recipe: Recipe) -> bool:
    """Return whether gate and up are quantized apart, so that no block has some of both."""
    return projection.parts == 2 and not projection.is_interleaved and not recipe.has_one_scale


def zeros(projection: Projection, device: Any, block: Block) -> tuple[Tensor, Tensor]:
    shape = projection.experts, projection.out_features, projection.in_features
    scales = torch.ones(scale_grid.shape_of(projection, block), dtype=torch.float32, device=device)
    return torch.zeros(shape, dtype=torch.uint8, device=device), scales


def quantized(projection: Projection, values: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Return the FP8 data and scales of a whole weight in its original layout."""
    parts = (0, 1) if has_own_blocks_per_part(projection, recipe) else (None,)
    given = recipe.block_of(Role.WEIGHT, 1)
    block = scale_grid.common_block(projection, given, (seam_of(projection, parts[0]), 0))
    stack = zeros(projection, values.device, block)
    values = values.detach().transpose(1, 2) if projection.is_transposed else values.detach()
    for expert in () if values.is_meta else range(projection.experts):
        for outputs in map(projection.outputs_of, parts):
            matrix = cast(values[expert, outputs], CastConfig.for_weight(recipe, 1))
            store(matrix, stack, block, expert, outputs)
    return stack


def store(
    matrix: QuantizedTensor, stack: tuple[Tensor, Tensor], block: Block, expert: int, outputs: slice
) -> None:
    """Copy a matrix into the `stack` of data and scales, whose `block` lies within its own."""
    scales = matrix.scale_inv.reshape(*map(scale_grid.count_of, matrix.shape, matrix._block))
    stack[0][expert, outputs].copy_(matrix._data)
    stack[1][expert, bands_of(outputs, block[0])].copy_(
        scale_grid.spread(scales, matrix.shape, matrix._block, block)
    )
