"""The layer that trains in FP8."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fp8ext._distributed import styles
from fp8ext._distributed.fsdp import is_sharded
from fp8ext._distributed.reduction import AmaxReductionGroup
from fp8ext._linear.converted import CLASSES, check_input
from fp8ext._linear.function import linear
from fp8ext._linear.module import Fp8Module, state_property
from fp8ext._linear.passes import LinearPasses
from fp8ext._linear.splittable import Splittable, checked_split, gather_in_fp8
from fp8ext._native import compat
from fp8ext._quant.casts import DTYPES
from fp8ext._quant.recipe import Recipe, Role, checked_recipe

_SET_BY_STYLES = "_distribute_module_applied", "_is_hooked"  # torch's, and those of transformers


class Fp8Layer(Fp8Module, Splittable):
    """The mixin that makes a linear layer train in FP8."""

    _fp8: LinearPasses

    fp8_state = state_property("weight")

    def _fp8_passes(self) -> dict[str, LinearPasses]:
        return {"weight": self._fp8} if "_fp8" in vars(self) else {}

    def _fp8_start(self, recipe: Recipe) -> None:
        self._fp8 = LinearPasses(recipe, in_axis=int(isinstance(self, nn.Linear)))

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

    def __setattr__(self, name: str, value: Any) -> None:
        """Set the attribute, and notice if FSDP or tensor parallelism has taken the weight."""
        super().__setattr__(name, value)
        if "_fp8" not in vars(self):
            return
        is_dtensor = name == "weight" and is_sharded(value)
        is_shard = is_dtensor and bool(self._fp8.scaling.shard or compat.is_called_by_fsdp())
        if (is_dtensor and not is_shard) or name in _SET_BY_STYLES:
            self._adopt_split()
        elif name != "__class__":
            self._notice_fsdp(name, value, is_shard=is_shard)

    def _adopt_split(self) -> None:
        if not self._follow_split():
            return
        state = self._fp8.scaling
        if state.group is None:
            state.join(AmaxReductionGroup(self, None, []), 0, all_gather=False)
        assert state.group is not None
        assert state.split is not None
        state.group.check_ranks_agree((state.split.group,), self.weight.device)
        if (history := state.history_to_adopt()) is not None:
            self._fp8.load_history(history)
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

    def _follow_weights(self) -> None:
        super()._follow_weights()
        self._follow_split()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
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
        self._fp8_start(recipe)
        self._follow_weights()


CLASSES[Fp8Layer, nn.Linear] = Linear
