"""Attention of one block of queries on one block of keys, without ever holding all the scores.

Queries are (N, G, rows, dim) and keys and values (N, 1, keys, dim): N stands for the batch and the
key heads, and G for the query heads that share one. A causal block is square.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8ext._native import compat

_aten = torch.ops.aten
_TILE_ROWS = {"cpu": 128, "cuda": 1024}
_TILE_SCORES = {"cpu": 1 << 19, "cuda": 1 << 26}  # unless the rows of one head have more
_MOST_FUSED = 65535  # N is one side of the grid of a GPU's kernel, which has this limit
_MOST_GPU_DIM = 192  # for the backward pass on every card that has flash attention


class Block(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool
    scale: float

    def fused_operands(self) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.q.shape[1]
        return self.q, self.k.expand(-1, heads, -1, -1), self.v.expand(-1, heads, -1, -1)


def can_fuse(device: torch.device, dtype: torch.dtype, dim: int, value_dim: int) -> bool:
    """Return whether torch's flash attention takes such operands. Else they must be float32."""
    if dim != value_dim or not compat.has_fused_attention(device):
        return False
    on_gpu = dtype == torch.bfloat16 and dim % 8 == 0 and dim <= _MOST_GPU_DIM
    return device.type == "cpu" or on_gpu


def _is_fused(block: Block) -> bool:
    q, v = block.q, block.v
    return can_fuse(q.device, q.dtype, q.shape[-1], v.shape[-1])


def _in_chunks(
    run: Callable[..., tuple[Tensor, ...]], block: Block, *rest: Tensor
) -> tuple[Tensor, ...]:
    """Call `run` on chunks of the block that are short enough along N, and join the results."""
    if len(block.q) <= _MOST_FUSED:
        return run(block, *rest)
    parts = zip(*(x.split(_MOST_FUSED) for x in (block.q, block.k, block.v, *rest)))
    results = [run(block._replace(q=q, k=k, v=v), *others) for q, k, v, *others in parts]
    return tuple(map(torch.cat, zip(*results)))


def forward(block: Block) -> tuple[Tensor, ...]:
    """Return the output, and the float32 log-sum-exp of each query's scores."""
    return _in_chunks(_fused_forward, block) if _is_fused(block) else _tiled_forward(block)


def backward(block: Block, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    """Return the block's part of dQ, dK and dV. `out` and `lse` are those over all the keys."""
    if _is_fused(block):
        return _in_chunks(_fused_backward, block, grad, out, lse)
    return _tiled_backward(block, grad, out, lse)


def _fused_forward(block: Block) -> tuple[Tensor, ...]:
    op = _aten._scaled_dot_product_flash_attention
    if not block.q.is_cuda:
        op = _aten._scaled_dot_product_flash_attention_for_cpu
    out, lse, *_ = op(*block.fused_operands(), 0.0, block.causal, scale=block.scale)
    return out, lse


def _fused_backward(block: Block, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    given = grad.contiguous(), *block.fused_operands(), out.contiguous(), lse.contiguous()
    if block.q.is_cuda:
        unused = grad.new_zeros(2, dtype=torch.int64)  # the generator's state, without dropout
        sizes = None, None, block.q.shape[2], block.k.shape[2]
        dq, dk, dv = _aten._scaled_dot_product_flash_attention_backward(
            *given, *sizes, 0.0, block.causal, unused, unused, scale=block.scale
        )
    else:
        dq, dk, dv = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *given, 0.0, block.causal, scale=block.scale
        )
    if block.q.shape[1] > 1:
        dk, dv = (x.sum(1, keepdim=True, dtype=torch.float32) for x in (dk, dv))
    return dq, dk, dv


def _tiles(block: Block) -> Iterator[tuple[slice, slice, slice, Tensor]]:
    """Yield slices of heads, queries and keys, and their scores as (heads, G x queries, keys)."""
    count, shared, length, _ = block.q.shape
    kind, most_keys = block.q.device.type, block.k.shape[2]
    height = min(max(_TILE_ROWS[kind] // shared, 16), length)
    heads_per_tile = max(_TILE_SCORES[kind] // (shared * height * most_keys), 1)
    if block.causal:
        future = block.q.new_ones((height, height), dtype=torch.bool).triu_(1)
    for first in range(0, count, heads_per_tile):
        for top in range(0, length, height):
            size = min(height, length - top)
            heads, rows = slice(first, first + heads_per_tile), slice(top, top + size)
            keys = slice(0, top + size if block.causal else most_keys)
            q = (block.q[heads, :, rows] * block.scale).flatten(1, 2)
            scores = torch.bmm(q, block.k[heads, 0, keys].transpose(1, 2))
            if block.causal:
                last = scores.view(len(scores), shared, size, -1)[..., top:]
                last.masked_fill_(future[:size, :size], -math.inf)
            yield heads, rows, keys, scores


def _tiled_forward(block: Block) -> tuple[Tensor, Tensor]:
    out = block.q.new_empty((*block.q.shape[:3], block.v.shape[3]))
    lse = block.q.new_empty(block.q.shape[:3])
    for heads, rows, keys, scores in _tiles(block):
        peak = scores.amax(2, keepdim=True)
        total = scores.sub_(peak).exp_().sum(2, keepdim=True)
        tile = out[heads, :, rows]
        tile.copy_(torch.bmm(scores, block.v[heads, 0, keys]).div_(total).view(tile.shape))
        lse[heads, :, rows] = total.log_().add_(peak).view(tile.shape[:3])
    return out, lse


def _tiled_backward(block: Block, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    dq, dk, dv = (x.new_zeros(x.shape) for x in block[:3])
    for heads, rows, keys, scores in _tiles(block):
        q, do, o, total = (x[heads, :, rows].flatten(1, 2) for x in (block.q, grad, out, lse))
        k, v = block.k[heads, 0, keys], block.v[heads, 0, keys]
        p = scores.sub_(total.unsqueeze(2)).exp_()
        ds = torch.bmm(do, v.transpose(1, 2)).sub_((do * o).sum(2, keepdim=True)).mul_(p)
        tile = dq[heads, :, rows]
        tile.add_(torch.bmm(ds, k).view(tile.shape), alpha=block.scale)
        dk[heads, 0, keys].add_(torch.bmm(ds.transpose(1, 2), q), alpha=block.scale)
        dv[heads, 0, keys].add_(torch.bmm(p.transpose(1, 2), do))
        del ds  # or it would still be held while the next tile's is made
    return dq, dk, dv
