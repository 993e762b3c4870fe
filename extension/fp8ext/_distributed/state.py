"""Keeps a layer's scales equal on all data-parallel and tensor-parallel ranks."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fp8ext._distributed import collectives
from fp8ext._distributed.collectives import ProcessGroup
from fp8ext._distributed.fsdp import Shard, ShardedWeight
from fp8ext._distributed.reduction import AmaxReductionGroup
from fp8ext._distributed.split import Split
from fp8ext._native import compat
from fp8ext._native.library import is_capturing
from fp8ext._quant.recipe import Role
from fp8ext._quant.tensor import QuantizedTensor
from fp8ext._scaling.amax_history import PENDING, SCALE
from fp8ext._scaling.state import ScalingState


class DistributedScalingState(ScalingState):
    """Adds the layer's reduction group, FSDP2 shard and split. Without them, nothing is sent."""

    group: AmaxReductionGroup | None = None
    index = 0  # in the group
    all_gather = False  # in FP8, once FSDP2 shards the weight
    shard: Shard | None = None
    is_synced = False  # the ranks' histories have been made equal
    split: Split | None = None  # by tensor parallelism
    split_weight: Any = None  # the DTensor, until FSDP2 shards it

    def join(self, group: AmaxReductionGroup, index: int, all_gather: bool) -> None:
        group.by_index[index] = self
        self.group, self.index, self.all_gather, self.is_synced = group, index, all_gather, False
        if self.process_groups:
            group.activate()

    @property
    def process_groups(self) -> tuple[ProcessGroup, ...]:
        """Those with which the layer ends its steps: mostly one, and none if it does so alone."""
        if self.group is None or (self.history is None and not (self.shard and self.all_gather)):
            return ()
        given = self.group.process_group
        if given is None and self.shard:
            return self.shard.groups  # whose mesh includes that of tensor parallelism
        groups = given, self.split and self.split.group
        return tuple(dict.fromkeys(group for group in groups if group is not None))

    def set_split_weight(self, parameter: Any, split: Split) -> None:
        """Take the DTensor that tensor parallelism has put in the weight's place."""
        if self.split is None:
            self.is_synced = self._is_adopted = False
            self._is_lacking, self._steps_lacking = False, 0
            self._with_scale: tuple[object, set[Role]] = None, set()
        is_new = parameter is not self.split_weight
        self.split, self.split_weight, self.cache = split, parameter, None
        if is_new:
            self.bind_history_to(parameter)
        if self.group and self.process_groups:
            self.group.activate()

    def history_to_adopt(self) -> torch.Tensor | None:
        """Return the history that all ranks of a new split take, since perhaps only one had it."""
        if self.history is None or self.split is None or self._is_adopted:
            return None
        self._is_adopted = True
        return collectives.all_reduce_max(self.history.clone(), [self.split.group])

    def may_lack_scale(self, role: Role) -> bool:
        """Return whether the history may have no scale for `role`, which only the device knows.

        It is the same on all ranks of the split, which must then reduce the tensor's own amax.
        """
        if self._with_scale[0] != self._history_stamp():
            self._with_scale, self._steps_lacking = (self._history_stamp(), set()), 0
        self._is_lacking |= role not in self._with_scale[1]
        return role not in self._with_scale[1]

    def _history_stamp(self) -> object:
        """Return what changes when a history may have lost a scale."""
        assert self.history is not None
        return self.device, self.history._version, self.merged_adapters

    def is_due_to_read_scales(self) -> bool:
        """Return whether to see, as this step ends, which roles have got a scale.

        That waits for the device. Mostly the first step gives all; else the intervals double.
        """
        if self.split is None or not self._is_lacking or is_capturing(self.device):
            return False
        self._is_lacking = False
        self._steps_lacking += 1
        return self._steps_lacking & (self._steps_lacking - 1) == 0

    def set_roles_with_scale(self, flags: Sequence[bool]) -> None:
        self._with_scale = self._history_stamp(), {role for role in Role if flags[role]}

    def set_sharded_weight(self, parameter: Any) -> None:
        """Take the DTensor that FSDP2 has put in the weight's place."""
        if self.shard is None:
            self.mark_fsdp_managed()
            self.shard, self.split_weight = Shard(parameter, all_gather=self.all_gather), None
            if self.group is not None:
                self.group.check_ranks_agree(self.shard.groups, parameter.device)
                if self.process_groups:
                    self.group.activate()
        elif parameter.device_mesh == self.shard.mesh:  # and not one for after the forward pass
            self.shard.set_parameter(parameter)

    def weight_version(self, weight: torch.Tensor) -> int:
        if self.shard:
            return self.shard.version
        return super().weight_version(weight if self.split_weight is None else self.split_weight)

    def bind_history_to(self, weight: torch.Tensor) -> None:
        super().bind_history_to(weight)
        if self.shard:
            self.shard.known_version = self.shard.version

    def load(self, saved: object | None) -> bool:
        is_within_step = super().load(saved)
        if self.shard and self.history is not None:  # all ranks load, but perhaps only one has it
            self.is_synced = self.shard.has_common_history = False
        return is_within_step

    def invalidate(self) -> None:
        super().invalidate()
        if self.shard:
            self.shard.invalidate()

    def end_step(self) -> None:
        super().end_step()
        if self.shard:
            self.shard.known_version = None
        if self.group:
            self.group.ran_backward, self.group.has_stepped = False, True

    def quantize_shard(
        self, x: torch.Tensor, mesh: Any, *, training: bool
    ) -> tuple[torch.Tensor, QuantizedTensor]:
        """Return this rank's part `x` of the weight as FP8 data, and the whole weight's scales."""
        assert self.shard is not None
        assert self.group is not None
        self.move_to(x.device)
        if self.shard.needs_amax(has_stepped=self.group.has_stepped, training=training):
            _reduce_weight_amaxes(self.group, self.shard, mesh, x.device)
        return self.shard.quantize(x, self, training=training)


def _reduce_weight_amaxes(
    group: AmaxReductionGroup, gathered: Shard, mesh: Any, device: torch.device
) -> None:
    """Give all of the group's shards on the mesh of `gathered` the amax of their whole weight."""
    if gathered.scales is None and compat.reshards_to_fewer_ranks(group.model, ShardedWeight):
        raise ValueError(
            "FSDP2 cannot gather in FP8 with a number for reshard_after_forward. "
            "Use True or False, or convert without all_gather."
        )
    shards, histories, is_split = [], [], False
    for state in group.members:
        shard = state.shard
        has_values = shard and not shard.parameter.is_meta
        if has_values and shard.all_gather and shard.mesh == gathered.mesh:
            shards.append(shard)
            is_split |= state.split is not None
            # Shards that were cast by different histories would make no weight together.
            if state.history is not None and not shard.has_common_history:
                histories.append(state.uncounted_history)
            shard.has_common_history = True
    local = torch.stack([shard.local_amax().to(device) for shard in shards])
    groups = gathered.groups if histories or is_split else [mesh.get_group()]
    for shard, amax in zip(shards, collectives.all_reduce_max_each(local, histories, groups)):
        shard.set_amax(amax)


def reduce_amaxes(states: Iterable[DistributedScalingState]) -> None:
    """Give every rank the largest amaxes of the step, by one all-reduce for a process group."""
    buckets = collections.defaultdict(list)
    for state in states:
        groups = state.process_groups
        if state.group is not None and state.group.is_suspended:
            groups = (state.split.group,) if state.split else ()
        if state.history is not None and groups:
            buckets[groups].append(state)
    for groups, bucket in buckets.items():
        # At first the whole history goes, since a checkpoint may have been loaded on one rank only.
        whole = [s.uncounted_history for s in bucket if s.history is not None and not s.is_synced]
        synced = [state for state in bucket if state.is_synced]
        pending = [amax for state in synced if not state.stack for amax in state.pending]
        whole += [state.uncounted_history[..., PENDING] for state in synced if state.stack]
        # The step has changed the weights, so the next gather needs their amaxes too.
        shards = [s.shard for s in bucket if s.shard and s.shard.can_reduce_over(groups)]
        device = bucket[0].device
        amaxes = [amax.to(device) for amax in (*pending, *map(Shard.local_amax, shards))]
        local = torch.stack(amaxes) if amaxes else torch.empty(0, device=device).float()
        reduced = collectives.all_reduce_max_each(local, whole, groups)
        compat.copy_each(pending, reduced[: len(pending)])
        for shard, amax in zip(shards, reduced[len(pending) :]):
            shard.set_amax(amax, for_training=True)
            shard.has_common_history = True
        for state in bucket:
            state.is_synced = not (state.group and state.group.is_suspended)
        if due := [state for state in bucket if state.is_due_to_read_scales()]:
            numbers = [state.uncounted_history[:, SCALE : PENDING + 1].to(device) for state in due]
            for state, flags in zip(due, (torch.stack(numbers) > 0).any(2).tolist()):
                state.set_roles_with_scale(flags)
