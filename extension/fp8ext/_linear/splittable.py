"""Notices that tensor parallelism has split a layer's weight, before or after its conversion."""

from __future__ import annotations

from typing import Any

from torch import nn

from fp8ext._distributed import styles
from fp8ext._distributed.fsdp import is_sharded
from fp8ext._distributed.split import Split, why_unsplittable
from fp8ext._linear.converted import Converted
from fp8ext._linear.parallel_function import allow_in_graphs
from fp8ext._native import compat
from fp8ext._native.threads import once
from fp8ext._quant.granularity import Block


class Splittable(Converted):
    """The base of the linear mixins, whose weights `parallelize_module` can split."""

    def register_forward_hook(self, hook: Any, *args: Any, **kwargs: Any) -> Any:
        """Register the hook. That is the last thing that a parallel style does to its layer."""
        handle = super().register_forward_hook(hook, *args, **kwargs)
        if "output_fn" in compat.closure_of(hook):
            self._adopt_split()
        return handle

    def _adopt_split(self) -> None:
        """Follow the split of the weight, if it has one. All its ranks call it."""
        raise NotImplementedError


def is_split(layer: nn.Module, weight: object) -> bool:
    """Return whether a weight of the layer is a DTensor, and not because of FSDP2."""
    return is_sharded(weight) and not vars(layer).get("_is_fsdp_managed_module")


def why_unfit(layer: nn.Module, weight: object) -> str | None:
    """Return why the layer cannot run in FP8 with a weight that `is_split`, or None."""
    if not isinstance(layer, nn.Linear):
        return "its weight is split among ranks, and it is no nn.Linear"
    return why_unsplittable(weight)


def checked_split(layer: nn.Module, weight: object, block: Block) -> Split | None:
    """Return the split of a weight whose scales are for such blocks, or None if it has none."""
    if not is_split(layer, weight):
        return None
    name = f"{type(layer).__name__}({layer.extra_repr()})"
    if reason := why_unfit(layer, weight):
        raise ValueError(f"{name} cannot run in FP8: {reason}. Leave it out with convert's filter.")
    split = Split(weight, styles.scatter_dim_of(layer))
    split.check_blocks(block, name)
    allow_in_graphs()
    return split


def gather_in_fp8(model: nn.Module) -> None:
    """Have `PrepareModuleInput` leave gathers to FP8 layers, in `model` and from now on."""
    for module in model.modules():
        _defer_gathers(module)
    _watch_styles()


def _defer_gathers(module: nn.Module) -> None:
    """Defer them, unless another linear layer would need a second gather in high precision."""
    inside = module.modules() if module._forward_pre_hooks else ()
    layers = [layer for layer in inside if isinstance(layer, nn.Linear)]
    if layers and all("_fp8" in vars(layer) for layer in layers):
        styles.defer_gathers(module)


@once
def _watch_styles() -> None:
    compat.after_prepare_module_input(_defer_gathers)
