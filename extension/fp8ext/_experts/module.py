"""Experts that train in FP8."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fp8ext._distributed.fsdp import is_sharded
from fp8ext._experts import function, interface
from fp8ext._experts.passes import ExpertsPasses
from fp8ext._experts.routing import Experts, Groups
from fp8ext._linear.module import Fp8Module, state_property
from fp8ext._native import compat
from fp8ext._quant.casts import DTYPES
from fp8ext._quant.recipe import Recipe


class Fp8Experts(Fp8Module, Experts):
    """The mixin that makes each matrix of a module of experts train as an FP8 layer would."""

    _fp8_projections: dict[str, ExpertsPasses]

    gate_up_proj_fp8_state = state_property(interface.GATE_UP)
    up_proj_fp8_state = state_property(interface.UP)
    down_proj_fp8_state = state_property(interface.DOWN)

    def _fp8_passes(self) -> Any:
        return vars(self).get("_fp8_projections", {})

    def _fp8_start(self, recipe: Recipe) -> None:
        earlier, in_axis = self._fp8_passes(), int(not interface.is_transposed(self))
        experts = earlier[interface.DOWN].experts if earlier else len(getattr(self, interface.DOWN))
        names = interface.weight_names(self)
        self._fp8_projections = {name: ExpertsPasses(recipe, in_axis, experts) for name in names}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name != "__class__":
            is_by_fsdp = "_is_fsdp_managed_module" in vars(self) or compat.is_called_by_fsdp()
            is_shard = is_by_fsdp and is_sharded(value)
            self._notice_fsdp(name, value, is_shard=is_shard)

    def _fp8_checked_weight(self) -> tuple[Tensor, int]:
        weight = getattr(self, interface.weight_names(self)[0])
        return weight, weight.shape[1 if interface.is_transposed(self) else 2]

    def _fp8_project(self, name: str, x: Tensor, groups: Groups) -> Tensor:
        passes, weight = self._fp8_projections[name], getattr(self, name)
        if not compat.is_compiling() and is_sharded(weight):
            raise RuntimeError(
                f"{name} of these FP8 experts is a DTensor. Under FSDP2, call the module that "
                "fully_shard was given. For expert or tensor parallelism, leave the experts out "
                "with convert's filter."
            )
        if weight.dtype not in DTYPES:
            raise TypeError(f"{name} must be float32, float16 or bfloat16, not {weight.dtype}")
        if weight.shape[0] != passes.experts:
            raise ValueError(
                f"{name} has {weight.shape[0]} experts, but had {passes.experts} when it was "
                "converted. Call fp8ext.revert(model), and convert again."
            )
        dtype = compat.autocast_dtype(x)
        if dtype is None and x.dtype != weight.dtype:
            raise TypeError(
                f"the input is {x.dtype}, but {name} is {weight.dtype}. "
                "Cast one of them, or use torch.autocast."
            )
        bounds = groups.bounds, groups.checked_host_bounds("experts that train in FP8")
        bias = interface.bias_of(self, name)
        return function.project(passes, x, weight, bias, *bounds, dtype or x.dtype, self.training)
