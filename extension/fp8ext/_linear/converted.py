"""The classes that converted layers take on. A layer's own class stays among their bases."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fp8ext._native.compat import CPU, is_dense
from fp8ext._quant.casts import DTYPES

# By mixin and original class.
CLASSES: dict[tuple[type[Converted], type[nn.Module]], type[Converted]] = {}


class Converted(nn.Module):
    weight: torch.Tensor
    bias: nn.Parameter
    _fp8_original: type[nn.Module]

    @classmethod
    def subclass_for(cls, original: type[nn.Module]) -> type[Converted]:
        if (cls, original) not in CLASSES:
            members = {"_fp8_original": original, "__module__": cls.__module__}
            CLASSES[cls, original] = type(original.__name__, (cls, original), members)
        return CLASSES[cls, original]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot name a class that was made at run time, so it gets the bases."""
        reduced = super().__reduce_ex__(protocol)
        if not has_converted_class(self):
            return reduced
        return (_blank, type(self).__bases__, *reduced[2:])


def has_converted_class(layer: nn.Module) -> bool:
    """And has not got yet another class since."""
    return type(layer) in CLASSES.values()


def set_class(layer: Any, kind: type) -> None:
    layer.__class__ = kind


def _blank(mixin: type[Converted], original: type[nn.Module]) -> Converted:
    return object.__new__(mixin.subclass_for(original))


def check_input(x: torch.Tensor, weight: torch.Tensor, features: int) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in DTYPES:
        raise TypeError(f"the input must be float32, float16 or bfloat16, not {x.dtype}")
    if not is_dense(x):
        raise TypeError("the input must be a dense tensor, not a sparse or nested one")
    shape, device = x.shape, x.device
    if not shape or shape[-1] != features:
        raise ValueError(
            f"the input's shape is {tuple(shape)}, but the layer takes {features} features"
        )
    if device != weight.device:
        raise ValueError(f"the input is on {device}, but the weight is on {weight.device}")
    if not (device == CPU or x.is_cuda or x.is_meta):
        raise ValueError(f"fp8ext runs on the CPU and on CUDA devices, not on {device}")
