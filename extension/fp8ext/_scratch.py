"""Memory for decoded operands.

On the CPU, malloc hands blocks of a few megabytes back to the system, and faulting them in again
costs more than decoding does. So each thread keeps one for each role. A GPU has torch's cache.
"""

from __future__ import annotations

import threading

import torch

_MOST_BYTES = 32 << 20  # that a block keeps
_local = threading.local()


def like(codes: torch.Tensor, dtype: torch.dtype, slot: int) -> torch.Tensor:
    """It is valid until this thread asks for the same slot again."""
    count = codes.numel()
    if codes.is_cuda or count * (4 if dtype == torch.float32 else 2) > _MOST_BYTES:
        return codes.new_empty(codes.shape, dtype=dtype)
    blocks: dict[object, torch.Tensor] = vars(_local).setdefault("blocks", {})
    block = blocks.get((slot, dtype))
    if block is None or block.numel() < count:
        with torch.inference_mode(False):
            block = blocks[slot, dtype] = torch.empty(count, dtype=dtype, device="cpu")
    return block.as_strided(codes.shape, (codes.shape[1], 1))
