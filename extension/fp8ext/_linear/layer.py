"""The layer that trains in FP8."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fp8ext._distributed import styles
from fp8ext._distributed.fsdp import is_sharded
from fp8ext._distributed.reduction import AmaxReductionGroup
from fp8ext._linear import steps
from fp8ext._linear.converted import CLASSES, check_input
from fp8ext._linear.function import linear
from fp8ext._linear.passes import LinearPasses
from fp8ext._linear.splittable import Splittable, checked_split, gather_in_fp8
from fp8ext._native import compat
from fp8ext._quant.casts import DTYPES
from fp8ext._quant.recipe import Recipe, Role, checked_recipe

STATE_KEY = "fp8_state"
_SET_BY_STYLES = "_distribute_module_applied", "_is_hooked"  # torch's, and those of transformers


class Fp8Layer(Splittable):
    """The mixin that makes a linear layer train in FP8."""

    _fp8: LinearPasses

    @property
    def recipe(self) -> Recipe:
        return self._fp8.scaling.recipe

    @property
    def fp8_state(self) -> torch.Tensor:
        """The amax history. It is no buffer, which .half() would round and DDP broadcast."""
        if self._fp8.scaling.history is None:
            raise AttributeError(STATE_KEY)
        return self._fp8.scaling.history

    @fp8_state.setter
    def fp8_state(self, saved: torch.Tensor) -> None:
        self._fp8.load_history(saved)
        self._fp8.scaling.invalidate()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        passes, weight, in_axis = self._fp8, self.weight, self._fp8.scaling.in_axis
        features = weight.shape[in_axis]
        check_input(input, weight, features)
        if weight.dtype not in DTYPES:
            raise TypeError(f"the weight must be float32, float16 or bfloat16, not {weight.dtype}")
        if input.is_meta:
            return nn.functional.linear(input, weight if in_axis else weight.t(), self.bias)
        dtype = compat.autocast_dtype(input)
        if dtype is None and input.dtype != weight.dtype:
            raise TypeError(
                f"the input is {input.dtype}, but the weight is {weight.dtype}. "
                "Cast one of them, or use torch.autocast."
            )
        options = dtype or input.dtype, self.training, bool(self._forward_pre_hooks)
        return linear(passes, input, weight, self.bias, *options)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"fp8={self.recipe.scaling}"]))

    def __setattr__(self, name: str, value: Any) -> None:
        """Set the attribute, and notice if FSDP or tensor parallelism has taken the weight."""
        super().__setattr__(name, value)
        if "_fp8" not in vars(self):
            return
        is_view = name == "weight" and not isinstance(value, nn.Parameter)  # of FSDP1's flat one
        is_dtensor = name == "weight" and is_sharded(value)
        if is_dtensor and (self._fp8.scaling.shard or compat.is_called_by_fsdp()):
            self._fp8.scaling.set_sharded_weight(value)
            if self._fp8.scaling.process_groups:
                steps.watch_optimizers()
        elif is_dtensor or name in _SET_BY_STYLES:
            self._adopt_split()
        elif name == "_is_fsdp_managed_module" or is_view:
            self._fp8.scaling.mark_fsdp_managed()

    def _adopt_split(self) -> None:
        if not self._follow_split():
            return
        state = self._fp8.scaling
        if state.group is None:
            state.join(AmaxReductionGroup(self, None, []), 0, all_gather=False)
        assert state.group is not None
        assert state.split is not None
        state.group.check_ranks_agree((state.split.group,), self.weight.device)
        styles.defer_own_gather(self)
        if not state.group.gathers_in_fp8:
            state.group.gathers_in_fp8 = True
            gather_in_fp8(self if state.group.model is None else state.group.model)

    def _follow_split(self) -> bool:
        weight = None if self._fp8.scaling.shard else self._parameters.get("weight")
        split = checked_split(self, weight, self.recipe.block_of(Role.WEIGHT, 1))
        if split:
            self._fp8.scaling.set_split_weight(self.weight, split)
        return split is not None

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._follow_weight()
        return self

    def _follow_weight(self) -> None:
        weight = getattr(self, "weight", None)  # FSDP1 may have taken it away
        if weight is not None:
            self._fp8.scaling.move_to(weight.device)
        if self._fp8.scaling.shard and is_sharded(weight):
            self._fp8.scaling.set_sharded_weight(weight)
        self._follow_split()
        self._fp8.scaling.invalidate()

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """Add `fp8_state` for torch.distributed.checkpoint, which handles only what is here."""
        own, history = super().named_buffers(*args, **kwargs), self._fp8.scaling.history
        if history is None or not compat.is_called_by_dcp():
            return own
        device = getattr(self, "weight", history).device
        return itertools.chain(own, [(STATE_KEY, history.to(device))])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._fp8.scaling.follow_merges()
        if self._fp8.scaling.history is not None:
            destination[prefix + STATE_KEY] = self._fp8.scaling.history.detach()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved, errors = state_dict.pop(prefix + STATE_KEY, None), rest[-1]  # from torch's own copy
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._follow_weight()
        # Another weight needs another history, but loading only an adapter or a bias does not.
        if saved is not None or prefix + "weight" in state_dict:
            self._fp8.scaling.bind_history_to(self.weight)
            try:
                self._fp8.load_history(saved)
            except ValueError as error:
                errors.append(f"{prefix}{STATE_KEY}: {error}")

    def _replicate_for_data_parallel(self) -> Any:
        if self._fp8.scaling.is_stateful:
            raise RuntimeError(
                "nn.DataParallel makes new replicas for every batch, so they cannot keep delayed "
                "scales or cached weights. Use DistributedDataParallel."
            )
        replica = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        replica._fp8 = LinearPasses(self.recipe, self._fp8.scaling.in_axis)
        return replica

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "weight" in self._parameters:
            self._fp8.scaling.bind_history_to(self.weight)
            self._follow_split()


class Linear(Fp8Layer, nn.Linear):
    """`nn.Linear` with all three GEMMs on FP8 operands."""

    _fp8_original = nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | None = None,
    ) -> None:
        recipe = checked_recipe(recipe)
        super().__init__(in_features, out_features, bias, device=device, dtype=dtype)
        self._fp8 = LinearPasses(recipe, in_axis=1)
        self._fp8.scaling.move_to(self.weight.device)


CLASSES[Fp8Layer, nn.Linear] = Linear
