"""The two FP8 formats by name."""

from __future__ import annotations

import torch

_NUMBERS = {"e4m3": 0, "e5m2": 1}  # the values of fp8k_format
_TORCH_NAMES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def format_number(format: str) -> int:
    if not isinstance(format, str) or format not in _NUMBERS:
        raise ValueError(f"format must be 'e4m3' or 'e5m2', not {format!r}")
    return _NUMBERS[format]


def torch_dtype(format: str) -> torch.dtype:
    dtype: torch.dtype | None = getattr(torch, _TORCH_NAMES[format], None)
    if dtype is None:
        raise RuntimeError(
            f"PyTorch {torch.__version__} has no float8 dtypes; they came with 2.1. "
            "Use .codes, which holds the same bytes as uint8."
        )
    return dtype
