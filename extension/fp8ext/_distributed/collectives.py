"""The few collectives that fp8ext needs, on integers, which every back end has."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp8ext._native import compat

ProcessGroup = Any  # a ProcessGroup, which a PyTorch without torch.distributed cannot name
Groups = Sequence[ProcessGroup]  # to reduce over, one after the other
_WORD = 8  # bytes


def checked_group(group: object) -> ProcessGroup:
    """Return the process group for None, a process group, or a DeviceMesh of one dimension."""
    if group is None:
        return None
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("group needs torch.distributed.init_process_group() first")
    if getattr(group, "ndim", None) == 1 and hasattr(group, "get_group"):
        group = group.get_group()
    if group is dist.GroupMember.NON_GROUP_MEMBER or group == -100:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group that it passed")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group or a DeviceMesh of one dimension, not {group!r}"
        )
    return group


def global_ranks(group: ProcessGroup) -> list[int]:
    """Return the global ranks of `group`, in its own order."""
    return [compat.global_rank(group, rank) for rank in range(dist.get_world_size(group))]


def comm_device(group: ProcessGroup, device: torch.device) -> torch.device:
    """Return the device on which data from `device` must be for `group` to send it."""
    if compat.supports_send_recv(group, device.type) and device.type != "meta":
        return device
    if compat.supports_send_recv(group, "cpu"):
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def all_reduce_max(numbers: Tensor, groups: Groups) -> Tensor:
    """Return the maximum of each int32 or float32 over the ranks. It may write over `numbers`.

    Floats must not be negative. They are compared by their bits, so NaN is the largest.
    """
    bits = numbers.view(torch.int32)
    for group in groups:
        bits = bits.to(comm_device(group, bits.device))
        dist.all_reduce(bits, dist.ReduceOp.MAX, group)
    return bits.to(numbers.device).view(numbers.dtype)


def all_reduce_max_each(
    numbers: Tensor, in_place: Sequence[Tensor], groups: Groups
) -> Sequence[Tensor]:
    """Return the maximum of each of `numbers`. The same all-reduce updates `in_place`."""
    parts = [numbers, *(tensor.flatten().to(numbers.device) for tensor in in_place)]
    found = all_reduce_max(torch.cat(parts), groups).split([len(part) for part in parts])
    for tensor, new in zip(in_place, found[1:]):
        tensor.copy_(new.view_as(tensor))
    return torch.unbind(found[0])


def check_same_on_all_ranks(
    what: str,
    lines: Sequence[str],
    groups: Groups,
    device: torch.device,
    amaxes: Tensor | None = None,
) -> Tensor:
    """Raise on every rank, unless all have the same `lines`.

    Its one reduction has a size that does not depend on them. It also carries `amaxes`, and their
    maxima are returned.
    """
    text = "\n".join(lines).encode()
    digest = hashlib.sha256(text).digest()
    own = [int.from_bytes(digest[at : at + 3], "little") for at in (0, 3)]
    stamp = torch.tensor([*own, *(-n for n in own), len(text)], dtype=torch.int32, device="cpu")
    if amaxes is None:
        amaxes = torch.empty(0, dtype=torch.float32, device="cpu")
    sent = torch.cat([stamp.to(device), amaxes.to(device).view(torch.int32)])
    found = all_reduce_max(sent, groups)
    *stamps, longest = found[: len(stamp)].tolist()
    if stamps != stamp[:-1].tolist():
        index = 0 if stamps[0] != -stamps[2] else 1
        sides = [own[index] == stamps[index], own[index] == -stamps[index + 2]]
        difference = _difference(text, longest, sides, groups, device)
        raise ValueError(f"{what} must be the same on all ranks, but {difference}")
    return found[len(stamp) :].view(torch.float32)


def _difference(
    text: bytes, longest: int, sides: Sequence[bool], groups: Groups, device: torch.device
) -> str:
    """Describe two differing texts, alike on all ranks. `sides` says which is this rank's."""
    size = dist.get_world_size()
    row = [size - dist.get_rank(), *text.ljust(longest, b"\0")]
    table = [row if is_mine else [0] * len(row) for is_mine in sides]
    rows = all_reduce_max(torch.tensor(table, dtype=torch.int32, device=device), groups).tolist()
    (a, first), (b, second) = sorted(
        (size - row[0], bytes(row[1:]).rstrip(b"\0").decode(errors="replace").split("\n"))
        for row in rows
    )
    pairs = itertools.zip_longest(first, second, fillvalue="nothing more")
    left, right = next((pair for pair in pairs if pair[0] != pair[1]), (first[0], second[0]))
    return f"rank {a} has {left}, and rank {b} has {right}"


def all_gather_each(parts: Sequence[Tensor], runs: int, group: ProcessGroup) -> list[Tensor]:
    """Return each contiguous matrix with the rows of all ranks, by one all-gather of bytes.

    A rank's rows are `runs` equal runs, one for each sequence, and the ranks take turns with them.
    """
    ranks, device = dist.get_world_size(group), parts[0].device
    flat = [_bytes_of(part) for part in parts]
    starts = [0, *itertools.accumulate(-(-len(part) // _WORD) * _WORD for part in flat)]
    sent = flat[0]
    if len(flat) > 1 or len(sent) != starts[-1]:
        sent = sent.new_empty(starts[-1])
        compat.copy_each([sent[at : at + len(part)] for at, part in zip(starts, flat)], flat)
    sent = sent.to(comm_device(group, device))
    received = sent.new_empty(ranks * len(sent))
    compat.all_gather_flat(received, sent, group)
    received, wholes = received.to(device).view(ranks, -1), []
    for at, own, part in zip(starts, flat, parts):
        whole = received[:, at : at + len(own)]
        if len(own) % (runs * _WORD) == 0:  # words are copied faster than bytes
            whole = whole.view(torch.int64)
        whole = whole.view(ranks, runs, -1).transpose(0, 1).contiguous()
        wholes.append(_bytes_of(whole).view(part.dtype).view(-1, part.shape[1]))
    return wholes


def _bytes_of(x: Tensor) -> Tensor:
    """Return a contiguous tensor's memory. With one element, its strides could be any."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)
