"""The scales of FP8 experts: one grid of blocks that fits the matrices of all, and of both parts.

A matrix whose own blocks are larger repeats its scales, which changes no value. The block shape
follows from the grid's, so that a state dict needs nothing else.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8ext._experts.interface import Projection
from fp8ext._quant.granularity import Block
from fp8ext._quant.recipe import BLOCK


def _axes(projection: Projection) -> list[tuple[int, bool]]:
    """Return each axis's size, and whether its last block may be smaller than the others."""
    has_halves = projection.parts == 2 and not projection.is_interleaved
    return [(projection.out_features, not has_halves), (projection.in_features, True)]


def count_of(size: int, side: int) -> int:
    return -(-size // side) if side else 1


def _side_of(size: int, count: int, may_be_ragged: bool) -> int | None:
    if count == 1:
        return 0
    if may_be_ragged and count == count_of(size, BLOCK):
        return BLOCK
    return size // count if count and size % count == 0 else None


def block_of(projection: Projection, grid: Sequence[int]) -> Block:
    """Return the block shape for scales of shape `grid`, which begins with the experts."""
    if len(grid) == 3 and grid[0] == projection.experts:
        rows, cols = (_side_of(a[0], count, a[1]) for a, count in zip(_axes(projection), grid[1:]))
        if rows is not None and cols is not None:
            return rows, cols
    shape = projection.experts, projection.out_features, projection.in_features
    raise ValueError(f"scales of shape {tuple(grid)} fit no blocks of experts of shape {shape}")


def common_block(projection: Projection, *blocks: Block) -> Block:
    """Return the largest block that lies within each of `blocks`, and that its grid tells."""
    sides = []
    for (size, may_be_ragged), given in zip(_axes(projection), zip(*blocks)):
        side = math.gcd(*(side for side in given if side < size))
        even = math.gcd(side, size)
        tried = side, *(smaller for smaller in range(even, 0, -1) if even % smaller == 0)
        sides.append(
            next(n for n in tried if _side_of(size, count_of(size, n), may_be_ragged) == n)
        )
    return sides[0], sides[1]


def shape_of(projection: Projection, block: Block) -> tuple[int, int, int]:
    rows, cols = (count_of(size, side) for (size, _), side in zip(_axes(projection), block))
    return projection.experts, rows, cols


def spread(scales: Tensor, shape: Sequence[int], block: Block, finer: Block) -> Tensor:
    """Return the scales of matrices of `shape`, repeated for the `finer` blocks within theirs."""
    for axis, size, side, step in zip((-2, -1), shape, block, finer):
        if side != step:
            owners = [start // (side or size) for start in range(0, size, step or size)]
            scales = scales.index_select(axis, torch.tensor(owners, device=scales.device))
    return scales
