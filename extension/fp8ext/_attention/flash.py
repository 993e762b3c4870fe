"""torch's flash attention, through the ops that give and take the log-sum-exp."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8ext._attention.block import Block
from fp8ext._attention.dropout import Dropout
from fp8ext._attention.masks import Band
from fp8ext._native import compat

_aten = torch.ops.aten
MOST_SEQUENCES = 65535  # they are one side of the grid of a GPU's kernel, which has this limit
_MOST_GPU_DIM = 192  # for the backward pass on every card that has flash attention


def can_fuse(device: torch.device, dtype: torch.dtype, dim: int, value_dim: int) -> bool:
    """Return whether torch's flash attention takes such operands."""
    if dim != value_dim or not compat.has_fused_attention(device):
        return False
    on_gpu = dtype == torch.bfloat16 and dim % 8 == 0 and dim <= _MOST_GPU_DIM
    return device.type == "cpu" or on_gpu


def can_fuse_bands(q: Tensor, v: Tensor) -> bool:
    """Return whether it also takes windows, dropout and sequences of several lengths."""
    is_there = q.is_cuda and compat.HAS_VARLEN_ATTENTION
    return is_there and can_fuse(q.device, q.dtype, q.shape[-1], v.shape[-1])


def takes(block: Block) -> bool:
    q, v = block.q, block.v
    if _is_plain(block):
        return can_fuse(q.device, q.dtype, q.shape[-1], v.shape[-1])
    return can_fuse_bands(q, v) and block.span.band is not None


def forward(block: Block) -> tuple[Tensor, ...]:
    """Return the output, and the float32 log-sum-exp of each query's scores."""
    return _in_chunks(_forward, block)


def backward(block: Block, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    """Return the block's part of dQ, dK and dV. `out` and `lse` are those over all the keys."""
    return _in_chunks(_backward, block, grad, out, lse)


class BandKernel(NamedTuple):
    """A GPU's kernel for (batch, length, heads, dim), or with offsets for (tokens, heads, dim)."""

    offsets: tuple[Tensor | None, Tensor | None]  # of each sequence's queries and keys, in int32
    longest: tuple[int, int]
    band: Band
    scale: float
    dropout: Dropout | None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        with self.dropout.seeding(q.device) if self.dropout else contextlib.nullcontext():
            out, lse, *_ = _aten._flash_attention_forward(
                q, k, v, *self._arguments(), False, **self._options()
            )
        return out, lse

    def backward(self, grad: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        """Take Q, K, V, the output and the log-sum-exp after `grad`."""
        unused = grad.new_empty(2, dtype=torch.uint64)
        state = self.dropout.philox_state(grad.device) if self.dropout else unused
        return tuple(
            _aten._flash_attention_backward(
                grad, *rest, *self._arguments(), state, unused, **self._options()
            )
        )

    def _arguments(self) -> tuple[Any, ...]:
        probability = self.dropout.probability if self.dropout else 0.0
        return *self.offsets, *self.longest, probability, self.band == (-1, 0)

    def _options(self) -> dict[str, Any]:
        left, right = self.band
        return {"scale": self.scale, "window_size_left": left, "window_size_right": right}


def _is_plain(block: Block) -> bool:
    return not block.dropout and (block.span.is_full or block.span.is_triangle)


def _in_chunks(
    run: Callable[..., tuple[Tensor, ...]], block: Block, *rest: Tensor
) -> tuple[Tensor, ...]:
    """Call `run` on chunks of the block that are short enough along N, and join the results."""
    if len(block.q) <= MOST_SEQUENCES:
        return run(block, *rest)
    parts = zip(*(x.split(MOST_SEQUENCES) for x in (block.q, block.k, block.v, *rest)))
    results = []
    for number, (q, k, v, *others) in enumerate(parts):
        dropout = block.dropout and block.dropout.for_launch(number)
        results.append(run(block._replace(q=q, k=k, v=v, dropout=dropout), *others))
    return tuple(map(torch.cat, zip(*results)))


def _operands(block: Block) -> tuple[Tensor, Tensor, Tensor]:
    heads = block.q.shape[1]
    return block.q, block.k.expand(-1, heads, -1, -1), block.v.expand(-1, heads, -1, -1)


def _band_kernel(block: Block) -> BandKernel:
    span, lengths = block.span, (block.q.shape[2], block.k.shape[2])
    assert span.band is not None
    dropout = block.dropout and block.dropout.for_launch(*span.origin)
    return BandKernel((None, None), lengths, span.band, block.scale, dropout)


def _forward(block: Block) -> tuple[Tensor, ...]:
    if not _is_plain(block):
        out, lse = _band_kernel(block).forward(*(x.transpose(1, 2) for x in _operands(block)))
        return out.transpose(1, 2), lse
    op = _aten._scaled_dot_product_flash_attention
    if not block.q.is_cuda:
        op = _aten._scaled_dot_product_flash_attention_for_cpu
    out, lse, *_ = op(*_operands(block), 0.0, not block.span.is_full, scale=block.scale)
    return out, lse


def _backward(block: Block, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    given, causal = (grad, *_operands(block), out), not block.span.is_full
    if not _is_plain(block):
        found = _band_kernel(block).backward(*(x.transpose(1, 2) for x in given), lse.contiguous())
        dq, dk, dv = (x.transpose(1, 2) for x in found)
    else:
        dense = grad.contiguous(), *given[1:4], out.contiguous(), lse.contiguous()
        if block.q.is_cuda:
            unused = grad.new_zeros(2, dtype=torch.int64)  # the generator's state, without dropout
            sizes = None, None, block.q.shape[2], block.k.shape[2]
            dq, dk, dv = _aten._scaled_dot_product_flash_attention_backward(
                *dense, *sizes, 0.0, causal, unused, unused, scale=block.scale
            )
        else:
            dq, dk, dv = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *dense, 0.0, causal, scale=block.scale
            )
    if block.q.shape[1] > 1:
        dk, dv = (x.sum(1, keepdim=True, dtype=torch.float32) for x in (dk, dv))
    return dq, dk, dv
