"""Keeps the scaling state of each weight that trains in FP8 in step with its module."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fp8ext._distributed.fsdp import is_sharded
from fp8ext._linear import steps
from fp8ext._linear.converted import Converted
from fp8ext._linear.passes import LinearPasses
from fp8ext._native import compat
from fp8ext._quant.recipe import Recipe

STATE_KEY = "fp8_state"


def state_key(weight: str) -> str:
    """Return the name of a weight's amax history."""
    return STATE_KEY if weight == "weight" else f"{weight}_{STATE_KEY}"


def state_property(weight: str) -> Any:
    def get(self: Fp8Module) -> torch.Tensor:
        """The amax history. It is no buffer, which .half() would round and DDP broadcast."""
        passes = self._fp8_passes().get(weight)
        if passes is None or passes.scaling.history is None:
            raise AttributeError(state_key(weight))
        return passes.scaling.history

    def put(self: Fp8Module, saved: torch.Tensor) -> None:
        self._fp8_passes()[weight].load_history(saved)
        self._fp8_passes()[weight].scaling.invalidate()

    return property(get, put)


class Fp8Module(Converted):
    """The base of the mixins that train in FP8."""

    def _fp8_passes(self) -> dict[str, LinearPasses]:
        """Return those of each weight, by its name. There are none while it is being built."""
        raise NotImplementedError

    def _fp8_start(self, recipe: Recipe) -> None:
        """Give each weight new passes."""
        raise NotImplementedError

    @property
    def recipe(self) -> Recipe:
        return next(iter(self._fp8_passes().values())).scaling.recipe

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"fp8={self.recipe.scaling}"]))

    def _notice_fsdp(self, name: str, value: Any, *, is_shard: bool) -> None:
        """See whether setting this attribute means that FSDP has taken a weight."""
        for weight, passes in self._fp8_passes().items():
            is_view = name == weight and not isinstance(value, nn.Parameter)  # of FSDP1's flat one
            if name == weight and is_shard:
                passes.scaling.set_sharded_weight(value)
                if passes.scaling.process_groups:
                    steps.watch_optimizers()
            elif name == "_is_fsdp_managed_module" or is_view:
                passes.scaling.mark_fsdp_managed()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._follow_weights()
        return self

    def _follow_weights(self) -> None:
        for name, passes in self._fp8_passes().items():
            weight = getattr(self, name, None)  # FSDP1 may have taken it away
            if weight is not None:
                passes.scaling.move_to(weight.device)
            if passes.scaling.shard and is_sharded(weight):
                passes.scaling.set_sharded_weight(weight)
            passes.scaling.invalidate()

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """Add the histories for torch.distributed.checkpoint, which handles only what is here."""
        own = super().named_buffers(*args, **kwargs)
        if not compat.is_called_by_dcp():
            return own
        histories = [
            (state_key(name), history.to(getattr(self, name, history).device))
            for name, passes in self._fp8_passes().items()
            if (history := passes.scaling.history) is not None
        ]
        return itertools.chain(own, histories)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, passes in self._fp8_passes().items():
            passes.scaling.follow_merges()
            if passes.scaling.history is not None:
                destination[prefix + state_key(name)] = passes.scaling.history.detach()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        own, errors = self._fp8_passes(), rest[-1]
        saved = {name: state_dict.pop(prefix + state_key(name), None) for name in own}  # of a copy
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._follow_weights()
        for name, passes in own.items():
            # Another weight needs another history, but loading only an adapter or a bias does not.
            if saved[name] is not None or prefix + name in state_dict:
                passes.scaling.bind_history_to(getattr(self, name))
                try:
                    passes.load_history(saved[name])
                except ValueError as error:
                    errors.append(f"{prefix}{state_key(name)}: {error}")

    def _replicate_for_data_parallel(self) -> Any:
        if any(passes.scaling.is_stateful for passes in self._fp8_passes().values()):
            raise RuntimeError(
                "nn.DataParallel makes new replicas for every batch, so they cannot keep delayed "
                "scales or cached weights. Use DistributedDataParallel."
            )
        replica = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        replica._fp8_start(self.recipe)
        return replica

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name, passes in self._fp8_passes().items():
            if name in self._parameters:
                passes.scaling.bind_history_to(getattr(self, name))
