"""The granularity of scales. Inside fp8ext it is a block shape, in which 0 stands for all."""

from __future__ import annotations

from typing import Union

Block = tuple[int, int]
Granularity = Union[str, tuple[int, int]]

TENSOR: Block = (0, 0)
_NAMED: dict[str, Block] = {"tensor": TENSOR, "row": (1, 0), "column": (0, 1)}


def block_of(granularity: Granularity) -> Block:
    if isinstance(granularity, str):
        if granularity in _NAMED:
            return _NAMED[granularity]
    elif isinstance(granularity, (tuple, list)) and len(granularity) == 2:
        rows, cols = granularity
        if type(rows) is int and type(cols) is int and rows > 0 and cols > 0:
            return rows, cols
    raise ValueError(
        "granularity must be 'tensor', 'row', 'column' or a block shape such as (1, 128), "
        f"not {granularity!r}"
    )


def granularity_of(block: Block) -> Granularity:
    for name, named in _NAMED.items():
        if named == block:
            return name
    return block
