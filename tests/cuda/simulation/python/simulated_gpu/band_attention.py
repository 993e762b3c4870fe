"""`_flash_attention_forward` and its backward: windows, dropout and sequences of several lengths.

They follow the checks and layouts of torch's flash_api.cpp, but hold all the scores.
"""

from __future__ import annotations

import math
import zlib
from typing import Any

import torch
from torch import Tensor

_MOST_BLOCKS = 65535  # along the second and third side of a grid


def forward(q: Tensor, k: Tensor, v: Tensor, *given: Any, **options: Any) -> tuple[Tensor, ...]:
    *lengths, dropout, causal, _ = given
    state = _take_random_state(q.device) if dropout else q.new_empty(2, dtype=torch.int64)
    scores, factors = _scores(q, k, v, lengths, dropout, causal, state, **options)
    lse = scores.logsumexp(3)
    out = (scores - lse[..., None]).exp() * factors @ _by_head(v, q)
    lse = lse.reshape(lse.shape[-2:]) if q.dim() == 3 else lse
    return _like(out, q), lse, state.view(torch.uint64), q.new_empty(()), q.new_empty(0)


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *given: Any, **options: Any) -> Any:
    out, lse, *lengths, dropout, causal, state, _ = given
    shape = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    _require(lse.shape == shape and lse.is_contiguous(), "a dense log-sum-exp by head and query")
    _require(grad.dtype == out.dtype == q.dtype, "an output and a gradient of the queries' type")
    _require(not dropout or state.dtype == torch.uint64, "a random state of uint64")
    state = state.view(torch.int64)
    scores, factors = _scores(q, k, v, lengths, dropout, causal, state, **options)
    p = (scores - lse[..., None]).exp()
    do, o, queries, keys, values = (_by_head(x, q) for x in (grad, out, q, k, v))
    ds = p * (do @ values.mT * factors - (do * o).sum(3, keepdim=True)) * options["scale"]
    return _like(ds @ keys, q), _like(ds.mT @ queries, k), _like((p * factors).mT @ do, v)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise RuntimeError(f"simulated GPU: flash attention needs {what}")


def _take_random_state(device: torch.device) -> Tensor:
    """Return the default generator's seed, and an offset that is 0 only right after seeding."""
    generator = torch.cuda.default_generators[device.index]
    fresh = torch.Generator().manual_seed(generator.initial_seed())
    now, at_first = (zlib.crc32(bytes(x.get_state().tolist())) for x in (generator, fresh))
    torch.rand((), generator=generator, device="cpu")
    state = torch.full((2,), now ^ at_first, device=device)
    state[:1].fill_(generator.initial_seed() % 2**63)
    return state


def _by_head(x: Tensor, q: Tensor) -> Tensor:
    """Return (batch, the queries' heads, length, dim) in float32."""
    x = x.float().reshape(-1, *x.shape[-3:]).transpose(1, 2)
    return x.repeat_interleave(q.shape[-2] // x.shape[1], 1)


def _like(by_head: Tensor, x: Tensor) -> Tensor:
    summed = by_head.unflatten(1, (x.shape[-2], -1)).sum(2).transpose(1, 2)
    return torch.empty_like(x).copy_(summed.reshape(x.shape))


def _places(x: Tensor, offsets: Tensor | None, longest: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's sequence, its distance from that one's end, and if it is within reach."""
    tokens = torch.arange(x.shape[-3], device=x.device)
    if offsets is None:
        return tokens * 0, len(tokens) - tokens, tokens >= 0
    _require(offsets.dtype == torch.int32 and offsets.is_contiguous(), "dense offsets of int32")
    _require(len(offsets) - 1 <= _MOST_BLOCKS, "fewer sequences")
    sequence = (tokens[:, None] >= offsets[1:]).sum(1)
    return sequence, offsets[sequence + 1] - tokens, tokens - offsets[sequence] < longest


def _scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: list[Any],
    dropout: float,
    causal: bool,
    state: Tensor,
    *,
    scale: float,
    window_size_left: int = -1,
    window_size_right: int = -1,
) -> tuple[Tensor, Tensor | float]:
    """Return the masked scores, and dropout's factor for each."""
    _require(q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2, "float16 or bfloat16")
    _require(q.shape[-1] % 8 == 0 and q.shape[-1] <= 256, "heads of 8, 16 ... 256")
    for x in (q, k, v):
        steps = x.storage_offset(), *x.stride()[:-1]
        _require(x.stride(-1) == 1 and not any(n % 8 for n in steps), "dense, aligned heads")
    _require(q.dim() == (4 if lengths[0] is None else 3), "offsets or a batch")
    _require(q.dim() == 3 or len(q) <= _MOST_BLOCKS, "a smaller batch")
    asking, from_end, is_run = (x[:, None] for x in _places(q, lengths[0], lengths[2]))
    offered, key_from_end, is_read = _places(k, lengths[1], lengths[3])
    behind, seen = key_from_end - from_end, (asking == offered) & is_run & is_read
    most = lengths[3]  # the kernel puts it in the place of a side without a limit
    left, right = (-1 if n >= most else n for n in (window_size_left, window_size_right))
    right = 0 if causal else right
    if left >= 0 or right >= 0:
        seen &= (behind <= (most if left < 0 else left)) & (
            -behind <= (most if right < 0 else right)
        )
    scores = (_by_head(q, q) @ _by_head(k, q).mT * scale).masked_fill(~seen, -math.inf)
    if not dropout:
        return scores, 1.0
    bits = torch.arange(scores.numel(), device=q.device) + state[0] * 0x5851F42D + state[1]
    for _ in range(3):
        bits = (bits ^ (bits >> 29)) * 0x2545F4914F6CDD1D
    is_kept = (bits >> 40) & 0xFFFF >= dropout * 0x10000
    return scores, is_kept.view(scores.shape) / (1 - dropout)
