"""Checks the arguments of `attention`."""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple, Optional, Union

import torch
from torch import Tensor

from fp8ext._attention.ring import check_layout
from fp8ext._distributed.fsdp import is_sharded
from fp8ext._native import compat
from fp8ext._quant.casts import DTYPES
from fp8ext._quant.recipe import Recipe, Role, checked_recipe

Segments = Union[Tensor, tuple[Tensor, Tensor], None]
Settings = tuple[bool, float, torch.dtype, str, int, bool, Optional[int], float, bool]
_DEFAULT = Recipe()
_SIGNED = torch.int8, torch.int16, torch.int32, torch.int64


class Options(NamedTuple):
    """As the user gave them."""

    causal: bool
    window: int | None
    segments: Segments
    dropout: float
    smooth_keys: bool
    recipe: Recipe | None
    layout: str
    scale: float | None


def checked_settings(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Settings:
    """Check all but the segments, and return the first fields of `AttentionPasses`."""
    causal, window, _, dropout, smooth_keys, recipe, layout, scale = options
    _check_tensors(q, k, v)
    check_layout(layout)
    for name, switch in (("causal", causal), ("smooth_keys", smooth_keys)):
        if not isinstance(switch, bool):
            raise TypeError(f"{name} must be True or False, not {switch!r}")
    if window is not None:
        if isinstance(window, bool) or not isinstance(window, numbers.Integral):
            raise TypeError(f"window must be a number of tokens or None, not {window!r}")
        if (window := int(window)) < 1:
            raise ValueError(f"window counts the query too, so it must be positive, not {window}")
    if (causal or window is not None) and q.shape[2] > k.shape[2]:
        raise ValueError(
            f"{'causal attention' if causal else 'a window'} needs at least as many keys as "
            f"queries, not {k.shape[2]} for {q.shape[2]}"
        )
    if not 0 <= _checked_float("dropout", dropout) < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}")
    if scale is None:
        scale = 1 / math.sqrt(q.shape[3])
    elif not 0 < _checked_float("scale", scale) < math.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}")
    dtype = compat.autocast_dtype(q)
    if dtype is None and not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}. Cast them, or use torch.autocast."
        )
    recipe = _DEFAULT if recipe is None else checked_recipe(recipe)
    scaling = recipe.format_of(Role.GRADIENT), recipe.margin, recipe.power_of_two
    return (causal, float(scale), dtype or q.dtype, *scaling, window, float(dropout), smooth_keys)


def checked_segments(q: Tensor, k: Tensor, options: Options) -> tuple[Tensor | None, Tensor | None]:
    """Return CPU copies of the queries' segments, if they have their own, and of the keys'."""
    segments = options.segments
    if segments is None:
        return None, None
    if isinstance(segments, tuple) and len(segments) == 2:
        if options.causal or options.window is not None:
            raise ValueError(
                "a pair of segments is for cross-attention, where queries have no place among the "
                "keys. With causal or window, give the segments of the keys alone."
            )
        return _on_host(segments[0], q, "queries"), _on_host(segments[1], k, "keys")
    if q.shape[2] > k.shape[2]:
        raise ValueError(
            f"{q.shape[2]} queries cannot be the last of {k.shape[2]} tokens. For cross-attention, "
            "give segments as a pair: those of the queries, and of the keys."
        )
    return None, _on_host(segments, k, "keys")


def _on_host(segments: object, x: Tensor, tokens: str) -> Tensor:
    if not isinstance(segments, Tensor):
        raise TypeError(f"segments must be a torch.Tensor, not {type(segments).__name__}")
    if segments.dtype not in _SIGNED:
        raise TypeError(
            f"segments must be signed integers, not {segments.dtype}. For a mask that is 1 for "
            "tokens and 0 for padding, pass mask.long() - 1."
        )
    if segments.shape != (x.shape[0], x.shape[2]):
        raise ValueError(
            f"segments must be (batch, {tokens}), which is {(x.shape[0], x.shape[2])}, not "
            f"{tuple(segments.shape)}"
        )
    return segments.to("cpu", torch.int64, copy=True)


def _checked_float(name: str, number: object) -> float:
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a float, not {type(number).__name__}")
    return float(number)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in zip("qkv", (q, k, v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
        if is_sharded(x):
            raise TypeError(f"{name} is a DTensor. Pass this rank's heads, as {name}.to_local().")
        if x.dtype not in DTYPES:
            raise TypeError(f"{name} must be float32, float16 or bfloat16, not {x.dtype}")
        if not compat.is_dense(x):
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        if x.dim() != 4 or x.shape[1] == 0 or x.shape[3] == 0:
            raise ValueError(f"{name} must be (batch, heads, seq, dim), not {tuple(x.shape)}")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device}, but q is on {q.device}")
    if q.device.type not in ("cpu", "cuda"):
        raise ValueError(f"fp8ext runs on the CPU and on CUDA devices, not on {q.device}")
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise ValueError(
            f"q, k and v of shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)} do not "
            "fit: all share the batch, q and k the dim, and k and v the heads and the length"
        )
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads cannot share {k.shape[1]} key heads evenly")
