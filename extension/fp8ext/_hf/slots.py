"""The parameters and buffers of a model that a checkpoint holds."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import nn

from fp8ext._experts import interface
from fp8ext._experts.interface import Projection
from fp8ext._experts.weight_only import SCALE_SUFFIX
from fp8ext._model import selection


class Slot(NamedTuple):
    """A parameter or buffer of the model. A tied one has several."""

    name: str
    module: nn.Module
    key: str

    @property
    def tensor(self) -> torch.Tensor:
        found = {**self.module._buffers, **self.module._parameters}[self.key]
        assert found is not None
        return found

    @property
    def is_fp8(self) -> bool:
        return self.key in _fp8_keys(self.module)

    @property
    def projection(self) -> Projection | None:
        """Return its layout, if it is a weight of experts."""
        found = interface.projections(self.module) if selection.is_experts(self.module) else ()
        return next((projection for projection in found if projection.name == self.key), None)

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of its values, which the FP8 data of experts need not have."""
        if self.is_fp8 and (own := self.projection):
            sides = own.out_features, own.in_features
            return own.experts, *(sides[::-1] if own.is_transposed else sides)
        return tuple(self.tensor.shape)


def tensor_slots(model: nn.Module) -> list[list[Slot]]:
    """Return the slots of each tensor in a checkpoint, but for the scales of FP8 weights."""
    by_tensor: dict[int, list[Slot]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        left_out = {*module._non_persistent_buffers_set, *scale_keys(module)}
        for key, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None and key not in left_out:
                slot = Slot(uncompiled(f"{name}.{key}" if name else key), module, key)
                by_tensor.setdefault(id(tensor), []).append(slot)
    return list(by_tensor.values())


def never_saved(model: nn.Module) -> Collection[str]:
    """Return the names of the tensors that transformers computes anew, such as tables of sines."""
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def scale_keys(module: nn.Module) -> list[str]:
    return [key + SCALE_SUFFIX for key in _fp8_keys(module)]


def uncompiled(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _fp8_keys(module: nn.Module) -> tuple[str, ...]:
    return selection.weight_names(module) if isinstance(module, selection.WEIGHT_ONLY) else ()
