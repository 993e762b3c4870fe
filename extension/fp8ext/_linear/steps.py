"""The end of a step: when delayed scales change, and cached weights go stale."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from fp8ext._distributed.reduction import AmaxReductionGroup, share_amaxes
from fp8ext._native import compat
from fp8ext._native.library import is_capturing
from fp8ext._scaling import amax_history

if TYPE_CHECKING:
    from fp8ext._linear.passes import Engine

# Layers with state that have run since the last step, and those that a CUDA graph may have run.
_ran: weakref.WeakSet[Engine] = weakref.WeakSet()
_captured: weakref.WeakSet[Engine] = weakref.WeakSet()
# A graph that ends steps writes to these on every replay, even after their model is gone.
_in_graphs: dict[int, torch.Tensor] = {}
# Those that communicate, in the order in which they came to, which is the same on all ranks.
_teams: weakref.WeakValueDictionary[int, AmaxReductionGroup] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def note_run(engine: Engine) -> None:
    _ran.add(engine)
    if is_capturing(engine.device):
        _captured.add(engine)


def note_team(team: AmaxReductionGroup) -> None:
    if team not in _teams.values():
        _teams[next(_numbers)] = team
        watch_optimizers()


def end_step(engines: Sequence[Engine]) -> None:
    """Those of `engines` that communicate must be the same on all ranks, and in one order."""
    delayed: dict[torch.device, list[Engine]] = collections.defaultdict(list)
    for engine in engines:
        _ran.discard(engine)
        engine.end_step()
        if engine.state is not None:
            delayed[engine.device].append(engine)
    share_amaxes(engines)
    for group in delayed.values():
        states = [engine.state for engine in group if engine.state is not None]
        amax_history.advance(states, [engine.recipe for engine in group])


def _after_optimizer_step(optimizer: torch.optim.Optimizer) -> None:
    engines = []
    for engine in {*_ran, *_captured}:
        if not engine.groups:
            engines.append(engine)
        elif engine.cache:
            engine.cache.invalidate()
    if (teams := list(_teams.values())) and not compat.is_within_another_step():
        parameters = {id(param) for group in optimizer.param_groups for param in group["params"]}
        for team in teams:
            if team.is_stepped_by(parameters):
                engines += [engine for engine in team.engines if engine.groups]
    for engine in {*engines, *_captured}:
        if is_capturing(engine.device):
            written = [engine.state, *(engine.cache.flags if engine.cache else ())]
            _in_graphs.update((id(tensor), tensor) for tensor in written if tensor is not None)
    end_step(engines)


@functools.cache
def watch_optimizers() -> None:
    compat.on_optimizer_step(_after_optimizer_step)
