"""When a step ends, and for which layers. Delayed scales then change."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch

from fp8ext._distributed import reduction
from fp8ext._distributed.state import DistributedScalingState, reduce_amaxes
from fp8ext._native import compat
from fp8ext._native.library import is_capturing
from fp8ext._native.threads import once, values_of
from fp8ext._scaling.state import advance_histories

# By id, the layers with state that have run since their last step, and those that a CUDA graph may
# have run.
_ran: weakref.WeakValueDictionary[int, DistributedScalingState] = weakref.WeakValueDictionary()
_captured: weakref.WeakValueDictionary[int, DistributedScalingState] = weakref.WeakValueDictionary()
# A captured optimizer step writes to the state of all those layers on every replay, even after
# their model is gone. It needs its parameters too, so each of them, by id, keeps that state alive.
_kept_for_replay: dict[int, dict[int, torch.Tensor]] = {}


def mark_run(state: DistributedScalingState, weight: torch.Tensor | None = None) -> None:
    """Have the next step of an optimizer on this thread, or of the layer's own, end its step."""
    if not state.threads:
        _ran[id(state)] = state
    state.threads.add(threading.get_ident())
    state.weight_id = id(weight)
    if is_capturing(state.device):
        _captured[id(state)] = state
        state.capturing_threads.add(threading.get_ident())


def end_step(states: Sequence[DistributedScalingState]) -> None:
    """End the layers' step. Those that communicate must be the same, in order, on all ranks."""
    for state in states:
        _ran.pop(id(state), None)
        state.threads.clear()
        state.end_step()
    reduce_amaxes(states)
    advance_histories(states)


def _layers_of(param_ids: set[int]) -> list[DistributedScalingState]:
    """Return the layers that have run, but for those that only other threads are training."""
    thread = threading.get_ident()
    is_owned = functools.cache(lambda group: group is not None and group.has_any_of(param_ids))
    return [
        state
        for state in {*values_of(_ran), *values_of(_captured)}
        if thread in state.threads
        or thread in state.capturing_threads
        or state.weight_id in param_ids
        or is_owned(state.group)
    ]


def _after_optimizer_step(optimizer: torch.optim.Optimizer) -> None:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    param_ids = set(map(id, params))
    states = [state for state in _layers_of(param_ids) if not state.process_groups]
    if (groups := values_of(reduction.ACTIVE)) and not compat.is_within_another_step():
        for group in groups:
            if group.is_stepped_by(param_ids):
                states += [state for state in group.members if state.process_groups]
    written = {
        id(tensor): tensor
        for state in states
        if is_capturing(state.device)
        for tensor in (state.history, *(state.cache.flags if state.cache else ()))
        if tensor is not None
    }
    for param in params if written else ():
        if id(param) not in _kept_for_replay:
            weakref.finalize(param, _kept_for_replay.pop, id(param))
        _kept_for_replay.setdefault(id(param), {}).update(written)
    end_step(states)


@contextlib.contextmanager
def _uneven_steps(joinables: Sequence[object]) -> Iterator[None]:
    """Let each rank end its steps alone, and make the histories equal again once all have joined.

    A rank that has run out of inputs cannot tell in which iterations the others step.
    """
    groups = [
        group
        for group in values_of(reduction.ACTIVE)
        if not group.is_suspended and not any(state.shard for state in group.members)
    ]
    for group in groups:
        group.is_suspended = True
        for state in group.members:
            state.is_synced = False
    try:
        yield
    finally:
        for group in groups:
            group.is_suspended = False
    modules = [joinable for joinable in joinables if isinstance(joinable, torch.nn.Module)]
    param_ids = {id(param) for module in modules for param in module.parameters()}
    joined = [group for group in groups if group.has_any_of(param_ids)]  # the same on all ranks
    end_step([state for group in joined for state in group.members if state.process_groups])


@once
def watch_joins() -> None:
    """Hook DDP's `join`, once."""
    compat.around_join(_uneven_steps)


@once
def watch_optimizers() -> None:
    """Hook all optimizers, once."""
    compat.on_optimizer_step(_after_optimizer_step)
