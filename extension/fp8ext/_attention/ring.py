"""Context parallelism: which rank has which tokens, and how blocks go from one to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fp8ext._distributed import collectives
from fp8ext._distributed.collectives import ProcessGroup
from fp8ext._native import compat

LAYOUTS = ("contiguous", "balanced")


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be 'contiguous' or 'balanced', not {layout!r}")


def sequence_slice(
    x: Tensor, group: ProcessGroup, *, layout: str = "contiguous", dim: int = -2
) -> Tensor:
    """Return this rank's part of a whole sequence, as `attention` expects it. Nothing is sent.

    Of n ranks, rank r gets piece r of n. Under "balanced" it gets pieces r and 2n - 1 - r of 2n,
    which gives all ranks the same work in causal attention. Slice the positions in the same way.
    """
    check_layout(layout)
    ring = Ring.of(collectives.checked_group(group))
    if ring.size == 1:
        return x
    pieces = ring.size * (2 if layout == "balanced" else 1)
    length, rest = divmod(x.shape[dim], pieces)
    if rest:
        raise ValueError(
            f"the {layout} layout on {ring.size} ranks needs a length that is a multiple of "
            f"{pieces}, not {x.shape[dim]}. Pad the sequence."
        )
    first = x.narrow(dim, ring.rank * length, length)
    if layout == "contiguous":
        return first
    return torch.cat([first, x.narrow(dim, (pieces - 1 - ring.rank) * length, length)], dim)


class Ring(NamedTuple):
    group: ProcessGroup
    rank: int
    size: int

    @staticmethod
    def of(group: ProcessGroup) -> Ring:
        if group is None:
            return Ring(None, 0, 1)
        return Ring(group, dist.get_rank(group), dist.get_world_size(group))

    def send_recv(self, x: Tensor, tag: int) -> Callable[[], Tensor]:
        """Start sending `x` to the next rank. Return a wait for the previous rank's tensor."""
        if self.size == 1:
            return lambda: x
        sent = x.to(collectives.comm_device(self.group, x.device))
        received = torch.empty_like(sent)
        after = compat.global_rank(self.group, (self.rank + 1) % self.size)
        before = compat.global_rank(self.group, (self.rank - 1) % self.size)
        transfers = [
            dist.P2POp(dist.isend, sent, after, self.group, tag),
            dist.P2POp(dist.irecv, received, before, self.group, tag),
        ]
        requests = dist.batch_isend_irecv(transfers[:: -1 if self.rank % 2 else 1])

        def wait() -> Tensor:
            for request in requests:
                request.wait()
            transfers.clear()  # which kept what was being sent alive
            return received.to(x.device)

        return wait

    def rotate(self, block: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield each rank and its `block`, own first. The next arrives while the caller works."""
        for step in range(self.size):
            arrival = self.send_recv(block, tag=0) if step + 1 < self.size else None
            yield (self.rank - step) % self.size, block
            if arrival:
                block = arrival()

    def pieces(self, rank: int, length: int, layout: str, start: int = 0) -> tuple[range, ...]:
        """Return the positions of a rank's `length` tokens, in a sequence from `start` on."""
        if layout == "contiguous" or self.size == 1 or length % 2:
            return (range(start + rank * length, start + (rank + 1) * length),)
        half, places = length // 2, (rank, 2 * self.size - 1 - rank)
        return tuple(range(start + place * half, start + (place + 1) * half) for place in places)

    def gather(self, own: Tensor, layout: str, device: torch.device) -> Tensor:
        """Return the whole of a (batch, length) CPU tensor of which each rank has its slice."""
        if self.size == 1:
            return own
        sent = own.to(collectives.comm_device(self.group, device)).contiguous()
        slices = [torch.empty_like(sent) for _ in range(self.size)]
        dist.all_gather(slices, sent, self.group)
        whole, length = own.new_empty(len(own), own.shape[1] * self.size), own.shape[1]
        for rank, found in enumerate(torch.stack(slices).cpu()):
            pieces = self.pieces(rank, length, layout)
            for piece, part in zip(pieces, found.chunk(len(pieces), 1)):
                whole[:, piece.start : piece.stop] = part
        return whole

    def sum(self, x: Tensor) -> Tensor:
        """Return the sum of `x` over the ranks. It may write over `x`."""
        if self.size == 1:
            return x
        sent = x.to(collectives.comm_device(self.group, x.device)).contiguous()
        dist.all_reduce(sent, group=self.group)
        return sent.to(x.device)


def at_positions(whole: Tensor, pieces: Sequence[range]) -> Tensor:
    """Return those columns of a (batch, length) tensor."""
    return torch.cat([whole[:, piece.start : piece.stop] for piece in pieces], 1)
