"""The end of a step: when delayed scales change, and cached weights go stale."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from fp8ext import _compat, _history

if TYPE_CHECKING:
    from fp8ext._engine import Engine

# Layers with state that have run since the last step, and those that a CUDA graph may have run.
_ran: weakref.WeakSet[Engine] = weakref.WeakSet()
_captured: weakref.WeakSet[Engine] = weakref.WeakSet()
# A graph that ends steps writes to these on every replay, even after their model is gone.
_in_graphs: dict[int, torch.Tensor] = {}


def note_run(engine: Engine) -> None:
    _ran.add(engine)
    if _compat.is_capturing(engine.device):
        _captured.add(engine)


def end_step(engines: Iterable[Engine]) -> None:
    delayed: dict[torch.device, list[Engine]] = collections.defaultdict(list)
    for engine in engines:
        _ran.discard(engine)
        engine.invalidate()
        if engine.has_learnt:
            engine.known_version = None  # a step may move the weight
        if engine.state is not None:
            delayed[engine.device].append(engine)
    for group in delayed.values():
        states = [engine.state for engine in group if engine.state is not None]
        _history.advance(states, [engine.recipe for engine in group])


def _after_optimizer_step() -> None:
    engines = {*_ran, *_captured}
    for engine in engines:
        if _compat.is_capturing(engine.device):
            written = [engine.state, *(engine.cache.flags if engine.cache else ())]
            _in_graphs.update((id(one), one) for one in written if one is not None)
    end_step(engines)


@functools.cache
def watch_optimizers() -> None:
    _compat.after_every_optimizer_step(_after_optimizer_step)
