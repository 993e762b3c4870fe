"""What FSDP2 needs on the CPU, with or without FP8, for the releases that lack it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fp8ext._native import compat


def supply_events() -> None:
    """Give the CPU's streams events: 2.6 has none, and 2.7 records None, which HSDP refuses."""
    cpu: Any = torch.cpu
    if not hasattr(cpu.Stream, "wait_event"):
        cpu.Stream.wait_event = lambda _, event: None
    if not hasattr(cpu.Stream, "record_event") or cpu.Stream().record_event() is None:
        cpu.Stream.record_event = lambda _: cpu.Event()


def keep_versions() -> None:
    """Stop 2.6 from counting the CPU's gather for backward as a change to the saved weight."""
    split: Any = torch.split_with_sizes_copy

    def unseen(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        return split(*args, **kwargs, **({"out": [tensor.data for tensor in out]} if out else {}))

    if compat.RELEASE == (2, 6):
        torch.split_with_sizes_copy = unseen


def supply_the_mean() -> None:
    """Give gloo a mean, where it lacks one. All ranks call it.

    An older gloo refuses a mean in an all-reduce, and silently gives the sum in a reduce-scatter.
    """
    if _lacks_it():
        for name in ("all_reduce", "reduce_scatter_tensor"):
            setattr(dist, name, _by_summing(getattr(dist, name)))


def _lacks_it() -> bool:
    ones, mean = torch.ones(dist.get_world_size()), torch.zeros(1)
    try:
        dist.all_reduce(ones, dist.ReduceOp.AVG)
        dist.reduce_scatter_tensor(mean, ones, dist.ReduceOp.AVG)
    except RuntimeError:
        return True
    return float(mean) > 1.5


def _by_summing(collective: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(collective)

    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if given.get("async_op") or given.get("op", dist.ReduceOp.SUM) != dist.ReduceOp.AVG:
            return collective(*args, **kwargs)
        collective(**{**given, "op": dist.ReduceOp.SUM})
        next(iter(given.values())).div_(dist.get_world_size(given.get("group")))
        return None

    return call
