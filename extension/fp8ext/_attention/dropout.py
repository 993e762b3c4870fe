"""Dropout of attention weights. A mask follows from a seed, so backward makes it again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_ODD = 0x2C1B3C6D, 0x297A2D39  # multipliers that spread low bits upward


def draw_seed() -> Tensor:
    """Draw from torch's CPU generator, which checkpointing restores, and which needs no wait."""
    return torch.randint(1 << 62, (), device="cpu")


class Dropout(NamedTuple):
    probability: float
    seed: int

    def factors(self, heads: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """Return each weight's factor as (heads, queries, keys), by a hash of its place.

        `heads` count through the whole batch, and the others are positions. So neither the tiles
        nor the ranks change the mask.
        """
        low, high = self.seed & 0x7FFFFFFF, self.seed >> 31
        rows = _mixed(_mixed(heads.int() ^ low)[:, None] + queries.int())
        bits = (rows[..., None] ^ _mixed(keys.int() ^ high)).mul_(_ODD[0])
        bits.bitwise_xor_(bits >> 15).mul_(_ODD[1])
        is_kept = bits >= int(self.probability * 2**32) - 2**31
        return is_kept.float().mul_(1 / (1 - self.probability))

    def for_launch(self, *place: int) -> Dropout:
        """Return it with a seed of its own for the launch of flash attention at `place`."""
        seed = self.seed
        for number in place:
            seed = (seed * 0x9E3779B97F4A7C15 + number + 1) % (1 << 62)
        return self._replace(seed=seed)

    @contextlib.contextmanager
    def seeding(self, device: torch.device) -> Iterator[None]:
        """Lend the seed to the GPU's default generator, the only one that flash attention reads."""
        generator = torch.cuda.default_generators[device.index]
        before = generator.get_state()
        generator.manual_seed(self.seed)
        try:
            yield
        finally:
            generator.set_state(before)

    def philox_state(self, device: torch.device) -> Tensor:
        """Return the seed and offset that flash attention took under `seeding`."""
        state = torch.zeros(2, dtype=torch.int64, device=device)
        state[:1].fill_(self.seed)
        return state.view(torch.uint64)


def _mixed(x: Tensor) -> Tensor:
    for odd in (*_ODD, _ODD[0]):
        x = (x ^ (x >> 16) & 0xFFFF) * odd
    return x
