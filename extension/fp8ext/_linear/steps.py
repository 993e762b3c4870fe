"""When a step ends, and for which layers. Delayed scales then change."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence

import torch

from fp8ext._distributed import reduction
from fp8ext._distributed.state import DistributedScalingState, reduce_amaxes
from fp8ext._native import compat
from fp8ext._native.library import is_capturing
from fp8ext._scaling.state import advance_histories

# Layers with state that have run since the last step, and those that a CUDA graph may have run.
_ran: weakref.WeakSet[DistributedScalingState] = weakref.WeakSet()
_captured: weakref.WeakSet[DistributedScalingState] = weakref.WeakSet()
# A captured optimizer step writes to the state of all those layers on every replay, even after
# their model is gone. It needs its parameters too, so each of them, by id, keeps that state alive.
_kept_for_replay: dict[int, dict[int, torch.Tensor]] = {}


def mark_run(state: DistributedScalingState) -> None:
    """Have the next optimizer step end this layer's step."""
    _ran.add(state)
    if is_capturing(state.device):
        _captured.add(state)


def end_step(states: Sequence[DistributedScalingState]) -> None:
    """End the layers' step. Those that communicate must be the same, in order, on all ranks."""
    for state in states:
        _ran.discard(state)
        state.end_step()
    reduce_amaxes(states)
    advance_histories(states)


def _after_optimizer_step(optimizer: torch.optim.Optimizer) -> None:
    states, params = [], [param for group in optimizer.param_groups for param in group["params"]]
    for state in {*_ran, *_captured}:
        if not state.process_groups:
            states.append(state)
        elif state.cache:
            state.cache.invalidate()
    if (groups := list(reduction.ACTIVE.values())) and not compat.is_within_another_step():
        param_ids = set(map(id, params))
        for group in groups:
            if group.is_stepped_by(param_ids):
                states += [state for state in group.members if state.process_groups]
    written = {
        id(tensor): tensor
        for state in {*states, *_captured}
        if is_capturing(state.device)
        for tensor in (state.history, *(state.cache.flags if state.cache else ()))
        if tensor is not None
    }
    for param in params if written else ():
        if id(param) not in _kept_for_replay:
            weakref.finalize(param, _kept_for_replay.pop, id(param))
        _kept_for_replay.setdefault(id(param), {}).update(written)
    end_step(states)


@functools.cache
def watch_optimizers() -> None:
    """Hook all optimizers, once."""
    compat.on_optimizer_step(_after_optimizer_step)
