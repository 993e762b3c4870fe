"""The layers of one conversion, which end their steps together with those on other ranks.

Whether a collective starts must never depend on what one rank alone has done, such as evaluating
or skipping a layer. So a step is ended by the optimizer that owns the model's parameters, and
then for all its layers, whether they have run or not.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fp8ext._distributed import collectives
from fp8ext._distributed.collectives import ProcessGroup
from fp8ext._native import compat

if TYPE_CHECKING:
    from fp8ext._linear.passes import Engine


class AmaxReductionGroup:
    def __init__(
        self, model: nn.Module | None, group: ProcessGroup, description: Sequence[str]
    ) -> None:
        self.group = group
        self.description = description  # a line for each layer
        self.has_recorded = False  # a backward pass has run on this rank since the last step
        self.has_stepped = False
        self._model = None if model is None else weakref.ref(model)
        self._engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()
        self._has_optimizer = False
        self._agreed: list[Sequence[ProcessGroup]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A process group cannot be saved."""
        return AmaxReductionGroup, (None, None, self.description)

    def __deepcopy__(self, memo: dict[int, Any]) -> AmaxReductionGroup:
        return AmaxReductionGroup(memo.get(id(self.model)), self.group, self.description)

    @property
    def model(self) -> nn.Module | None:
        return None if self._model is None else self._model()

    @property
    def engines(self) -> list[Engine]:
        """In the same order on all ranks."""
        return [member for _, member in sorted(self._engines.items()) if member.team is self]

    def add(self, engine: Engine, place: int) -> None:
        self._engines[place] = engine
        engine.team, engine.place = self, place

    def agree(self, groups: Sequence[ProcessGroup], device: torch.device) -> None:
        """Raises on every rank if they converted different layers, or in different ways."""
        if groups not in self._agreed:
            device = collectives.comm_device(groups[0], device)
            collectives.check_same_on_all_ranks("fp8ext.convert", self.description, groups, device)
            self._agreed.append(groups)

    def is_stepped_by(self, parameters: set[int]) -> bool:
        """`parameters` has the ids of those in an optimizer that has just stepped."""
        model = self.model
        if model is not None and any(id(param) in parameters for param in model.parameters()):
            self._has_optimizer = True
            return True
        # No optimizer has shown itself for a frozen model, or one with master weights elsewhere.
        return self.has_recorded and not self._has_optimizer


def share_amaxes(engines: Iterable[Engine]) -> None:
    """Gives every rank the largest amaxes of the step, in one reduction for a group."""
    buckets: dict[Sequence[ProcessGroup], list[Engine]] = collections.defaultdict(list)
    for engine in engines:
        if engine.state is not None and engine.groups:
            buckets[engine.groups].append(engine)
    for groups, bucket in buckets.items():
        # At first the whole state goes, since a checkpoint may have been loaded on one rank only.
        whole = [
            member.state for member in bucket if member.state is not None and not member.is_shared
        ]
        pending = [amax for member in bucket if member.is_shared for amax in member.pending]
        # The step has changed the weights, so the next gather needs their amaxes too.
        shards = [
            member.shard for member in bucket if member.shard and member.shard.rides_with(groups)
        ]
        device = bucket[0].device
        numbers = [
            amax.to(device) for amax in (*pending, *(shard.local_amax() for shard in shards))
        ]
        own = (
            torch.stack(numbers) if numbers else torch.empty(0, dtype=torch.float32, device=device)
        )
        largest = collectives.all_reduce_max_each(own, whole, groups)
        compat.copy_each(pending, largest[: len(pending)])
        for shard, amax in zip(shards, largest[len(pending) :]):
            shard.set_amax(amax)
            shard.has_common_history = True
        for engine in bucket:
            engine.is_shared = True
