"""The classes that converted layers take on. A layer's own class stays among their bases."""

from __future__ import annotations

import types
import weakref
from collections.abc import MutableMapping
from typing import Any, TypeVar

import torch
from torch import nn

from fp8ext._native.compat import CPU, is_dense
from fp8ext._quant.casts import DTYPES

_Layer = TypeVar("_Layer")
# By mixin and original class, for as long as a layer has the class.
CLASSES: MutableMapping[tuple[type, type], type[Converted]] = weakref.WeakValueDictionary()


class Converted(nn.Module):
    """The base of the mixins. Pickles hold the names of a layer's `_fp8*` attributes."""

    weight: torch.Tensor
    bias: nn.Parameter
    _fp8_original: type[nn.Module]

    @classmethod
    def subclass_for(cls, original: type[nn.Module]) -> type[Converted]:
        """Return the class that has this mixin and `original` as its bases."""
        if (found := CLASSES.get((cls, original))) is None:
            members = {"_fp8_original": original, "__module__": cls.__module__}
            found = CLASSES[cls, original] = type(original.__name__, (cls, original), members)
        return found

    @classmethod
    def all_in(cls: type[_Layer], model: nn.Module) -> list[_Layer]:
        return [module for module in model.modules() if isinstance(module, cls)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the layer by its bases, since pickle cannot name a class made at run time."""
        reduced = super().__reduce_ex__(protocol)
        if not has_converted_class(self):
            return reduced
        return (new_layer, type(self).__bases__, *reduced[2:])


def has_converted_class(layer: nn.Module) -> bool:
    """Return whether the layer's class is the one from its conversion, and no subclass."""
    return "_fp8_original" in vars(type(layer))


def set_class(layer: Any, kind: type[nn.Module]) -> None:
    """Change the layer's class, also in a bound `forward` that it keeps, as for accelerate."""
    before, attributes = type(layer).forward, vars(layer)
    layer.__class__ = kind
    for key, value in attributes.items():
        if isinstance(value, types.MethodType) and value == types.MethodType(before, layer):
            attributes[key] = types.MethodType(kind.forward, layer)
    if cell := _forward_within_tp_plan(layer):
        cell.cell_contents = types.MethodType(kind.forward, layer)


def _forward_within_tp_plan(layer: nn.Module) -> Any:
    """Return the cell by which the `tp_plan` of transformers calls a linear layer's `forward`."""
    wrapper: Any = vars(layer).get("forward") if isinstance(layer, nn.Linear) else None
    if not isinstance(wrapper, types.FunctionType) or wrapper.__name__ != "tp_forward":
        return None
    cell = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or ())).get(
        "original_forward"
    )
    return cell if cell and getattr(cell.cell_contents, "__self__", None) is layer else None


def calls_own_forward(layer: nn.Module) -> bool:
    """Return whether a call reaches the class's `forward`, if only through a known wrapper."""
    own, attributes = types.MethodType(type(layer).forward, layer), vars(layer)
    if cell := _forward_within_tp_plan(layer):
        return bool(cell.cell_contents == own)
    return bool(
        attributes.get("_old_forward" if "_hf_hook" in attributes else "forward", own) == own
    )


def new_layer(mixin: type[Converted], original: type[nn.Module]) -> Converted:
    """Return an empty layer for pickle to fill."""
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
