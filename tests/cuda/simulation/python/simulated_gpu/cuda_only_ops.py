"""Ops that torch has only for CUDA, with the limits and the memory that they have there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from simulated_gpu import band_attention, cards

_aten = torch.ops.aten
_MOST_BLOCKS = 65535  # along the second and third side of a grid
_libraries: list[object] = []  # a registration ends with its library


def install() -> None:
    if hasattr(torch, "_scaled_dot_product_flash_attention_for_cpu"):
        library = torch.library.Library("aten", "IMPL")
        library.impl("_scaled_dot_product_flash_attention", _flash_forward, "CUDA")
        library.impl("_scaled_dot_product_flash_attention_backward", _flash_backward, "CUDA")
        library.impl("_flash_attention_forward", band_attention.forward, "CUDA")
        library.impl("_flash_attention_backward", band_attention.backward, "CUDA")
        _libraries.append(library)
    if not hasattr(getattr(torch, "amp", None), "GradScaler"):  # which came with CPU kernels
        vars(torch).update(
            _amp_foreach_non_finite_check_and_unscale_=_unscale, _amp_update_scale_=_update_scale
        )


def _check_flash(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("simulated GPU: flash attention takes only float16 and bfloat16")
    if q.shape[3] % 8 or q.shape[3] > 256 or any(x.stride(3) != 1 for x in (q, k, v)):
        raise RuntimeError("simulated GPU: flash attention needs dense heads of 8, 16 ... 256")
    if max(q.shape[:2]) > _MOST_BLOCKS:
        raise RuntimeError("simulated GPU: flash attention's grid has too many batches or heads")


def key_splits(q: Tensor, k: Tensor) -> int:
    """Return how many ways flash attention splits the keys, if the queries leave the GPU idle."""
    batch, heads, queries, dim = q.shape
    blocks = batch * heads * math.ceil(queries / 64)
    key_blocks = math.ceil(k.shape[2] / (256 if dim <= 64 else 128 if dim <= 128 else 64))
    slots = 2 * cards.card().multi_processor_count
    if blocks >= 0.8 * slots:
        return 1
    counts = {math.ceil(key_blocks / n): n for n in range(min(128, key_blocks), 0, -1)}.values()
    occupancy = {n: blocks * n / slots / math.ceil(blocks * n / slots) for n in counts}
    return min(n for n, share in occupancy.items() if share >= 0.85 * max(occupancy.values()))


def _flash_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    _check_flash(q, k, v)
    on_cpu = _aten._scaled_dot_product_flash_attention_for_cpu
    out, lse = on_cpu(q, k, v, dropout, causal, scale=scale)
    if (splits := key_splits(q, k)) > 1:  # each split has an output and a log-sum-exp of its own
        lse.new_empty((splits, *lse.shape, math.ceil(q.shape[3] / 32) * 32 + 1))
    seed, offset = (q.new_empty(shape, dtype=torch.int64) for shape in ([2], []))
    return out, lse.contiguous(), None, None, q.shape[2], k.shape[2], seed, offset, q.new_empty(0)


def _flash_backward(*given: Any, scale: float | None = None) -> Any:
    _check_flash(*given[1:4])
    on_cpu = _aten._scaled_dot_product_flash_attention_for_cpu_backward
    return on_cpu(*given[:6], *given[10:12], scale=scale)


def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse_scale.reshape(()))


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> None:
    streak.add_(1).mul_(found_inf.sum() == 0)
    scale.mul_(backoff ** (found_inf.sum() > 0).float() * growth ** (streak == interval).float())
    streak.remainder_(interval)
