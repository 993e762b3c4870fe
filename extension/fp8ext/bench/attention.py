"""Attention's two passes, beside scaled_dot_product_attention, and packed beside unpacked."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

import fp8ext
from fp8ext.bench import case
from fp8ext.bench.case import EAGER, UNPACKED, Case, Settings, Side, Target
from fp8ext.testing.memory import peak_bytes

_PACKED = 8


def _both_passes(attend: Callable[..., torch.Tensor], tensors: Sequence[torch.Tensor]) -> Side:
    def work() -> object:
        return torch.autograd.grad(attend(*tensors[:3]), tensors[:3], tensors[3])

    return Side(work, memory=peak_bytes(work, tensors[0].device.type))


def _of_torch(tensors: Sequence[torch.Tensor], causal: bool) -> Side:
    attend = getattr(torch.nn.functional, "scaled_dot_product_attention", None)
    if attend is None:
        raise case.UnavailableError("this PyTorch has no scaled_dot_product_attention")
    return _both_passes(functools.partial(attend, is_causal=causal), tensors)


def _packed(tensors: Sequence[torch.Tensor], name: str) -> Case:
    batch, heads, length, dim = tensors[0].shape
    segments = (torch.arange(length, device="cpu") / (length / _PACKED)).long().expand(batch, -1)
    whole = functools.partial(fp8ext.attention, causal=True)
    packed = functools.partial(whole, segments=segments)
    return Case(
        f"a batch of {batch}, {heads} heads of {dim}",
        {name: functools.partial(_both_passes, packed, tensors)},
        {UNPACKED: functools.partial(_both_passes, whole, tensors)},
        [Target(name, "time", [UNPACKED], 0.333)],
        "peak",
    )


def cases(settings: Settings) -> Iterator[Case]:
    lengths = settings.lengths or ([4096, 16384] if settings.on_gpu else [512, 2048])
    dtypes = settings.dtypes or [settings.dtype]
    for dtype, length, causal in itertools.product(dtypes, lengths, (False, True)):
        sizes = settings.times, settings.heads, length, settings.dim
        tensors = [settings.random(*sizes, dtype=dtype).requires_grad_() for _ in range(4)]
        name = f"{'causal ' * causal}attention, {length} {case.name_of(dtype)}"
        attend = functools.partial(fp8ext.attention, causal=causal)
        yield Case(
            f"a batch of {settings.times}, {settings.heads} heads of {settings.dim}",
            {name: functools.partial(_both_passes, attend, tensors)},
            {EAGER: functools.partial(_of_torch, tensors, causal)},
            [Target(name, "time", [EAGER], 2)],
            "peak",
        )
        if causal and length == max(lengths):
            yield _packed(tensors, f"{_PACKED} packed sequences, {length} {case.name_of(dtype)}")
