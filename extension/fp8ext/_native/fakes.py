"""The shapes that the binding's casts return, for torch.compile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch


def _scale_shape(x: torch.Tensor, block: Sequence[int]) -> list[int]:
    if not any(block):
        return []
    leading, cols = list(x.shape[:-1]), x.shape[-1] if x.dim() else 1
    down, across = (
        (size + side - 1) // side if side else int(bool(size > 0))
        for size, side in zip((math.prod(leading), cols), block)
    )
    return [*leading, across] if block[0] == 1 else [down, across]


def _quantize(x: torch.Tensor, format: int, block: Sequence[int], *rest: Any) -> list[torch.Tensor]:
    shapes = [x.shape, x.shape[::-1] if rest[-1] else [0]]
    return [
        *(x.new_empty(shape, dtype=torch.uint8) for shape in shapes),
        *(x.new_empty(_scale_shape(x, block), dtype=torch.float32) for _ in range(3)),
    ]


def register() -> None:
    fakes: dict[str, Any] = {
        "amax": lambda x: x.new_empty((), dtype=torch.float32),
        "quantize": _quantize,
        "quantize_into": lambda *_: None,
        "dequantize": lambda data, *rest: data.new_empty(data.shape, dtype=rest[-1]),
        "transpose": lambda data: data.new_empty(data.shape[::-1]),
    }
    for name, fake in fakes.items():
        torch.library.register_fake(f"fp8ext::{name}", fake)
