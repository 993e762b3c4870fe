"""Turns a model's linear layers into FP8 ones in place, and back."""

from __future__ import annotations

import collections
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from fp8ext import _select, _step
from fp8ext._engine import Engine, note_adapter
from fp8ext._linear import Fp8Layer, fp8_class
from fp8ext._recipe import Recipe, checked_recipe
from fp8ext._select import Place

Model = TypeVar("Model", bound=nn.Module)

LEFT_ALONE = "_fp8_left_alone"  # on a layer: why
_SWITCHED_OFF = "_fp8_switched_off"  # on its ancestors: the attributes as they were
# In inference these have a fused path that reads the weights and calls no layer.
_FAST_PATHS = {
    nn.TransformerEncoderLayer: ["activation_relu_or_gelu"],
    nn.TransformerEncoder: ["use_nested_tensor", "enable_nested_tensor"],
}
_LITTLE = 0.25  # of the parameters outside embeddings and the output head


def convert(
    model: Model,
    recipe: Recipe | None = None,
    *,
    filter: Callable[[str, nn.Module], bool] | None = None,
) -> Model:
    """Makes the `nn.Linear` and transformers `Conv1D` layers of `model` compute in FP8.

    The layers stay the same objects, with their parameters, ties and hooks. `fp8ext.stats` shows
    which were left alone, and why.

    Args:
        model: It is changed in place, and returned.
        recipe: By default `Recipe()`.
        filter: Gets a layer's name and the layer, and says whether to convert it. Without one,
            the output head, routers and LoRA adapters are left alone.
    """
    recipe = checked_recipe(recipe)
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of a name and a module, not {filter!r}")
    places = list(_select.places(checked_model(model)))
    embeddings = {id(one.weight) for one in model.modules() if isinstance(one, nn.Embedding)}

    def why_not(place: Place) -> str | None:
        if reason := _select.why_impossible(place):
            return reason
        if filter is not None:
            return None if filter(place.name, place.layer) else "the filter declined it"
        return _select.HEAD if id(place.layer.weight) in embeddings else _select.why_unwise(place)

    # All is decided first, so that a filter that raises leaves the model as it was.
    reasons = {place.layer: reason for place in places if (reason := why_not(place))}
    for place in places:
        if place.layer not in reasons:
            _convert_layer(place, recipe)
        elif not isinstance(place.layer, Fp8Layer):
            vars(place.layer)[LEFT_ALONE] = reasons[place.layer]
    _warn_if_little(model, reasons, embeddings, filtered=filter is not None)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place."""
    for name, module in checked_model(model).named_modules():
        if isinstance(module, Fp8Layer) and type(module) is not fp8_class(module._fp8_original):
            raise ValueError(
                f"{name or 'the model'} is a {type(module).__name__}, which is built on an FP8 "
                "layer and so cannot be reverted. If it is parametrized, remove that first."
            )
    for module in model.modules():
        attributes = vars(module)
        attributes.pop(LEFT_ALONE, None)
        attributes.update(attributes.pop(_SWITCHED_OFF, {}))
        if isinstance(module, Fp8Layer):
            _set_class(module, module._fp8_original)
            del attributes["_fp8"]
            for key, value in attributes.items():  # accelerate's hooks keep the bound method
                if getattr(value, "__func__", None) is Fp8Layer.forward:
                    attributes[key] = types.MethodType(type(module).forward, module)
    return model


def step(model: nn.Module) -> None:
    """Ends a step, for a loop that has no torch optimizer to do so."""
    _step.end_step(_engines(model))


def invalidate(model: nn.Module) -> None:
    """Drops the cached weights. It is needed after a write through `.data`."""
    for engine in _engines(model):
        engine.invalidate()


def checked_model(model: Model) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    return model


def _engines(model: nn.Module) -> list[Engine]:
    return [one._fp8 for one in checked_model(model).modules() if isinstance(one, Fp8Layer)]


def _set_class(layer: Any, kind: type) -> None:
    layer.__class__ = kind


def _convert_layer(place: Place, recipe: Recipe) -> None:
    layer: Any = place.layer
    if not isinstance(layer, Fp8Layer) or layer.recipe != recipe:
        layer._fp8 = Engine(recipe, _select.in_axis(layer))
        layer._fp8.move_to(layer.weight.device)
    if not isinstance(layer, Fp8Layer):
        _set_class(layer, fp8_class(type(layer)))
    vars(layer).pop(LEFT_ALONE, None)
    if place.ancestors:
        note_adapter(place.ancestors[-1], place.name.rpartition(".")[2], layer)
    for ancestor in place.ancestors:
        attributes = vars(ancestor)
        for kind, switches in _FAST_PATHS.items():
            for switch in switches if isinstance(ancestor, kind) else ():
                if attributes.get(switch):
                    attributes.setdefault(_SWITCHED_OFF, {})[switch] = attributes[switch]
                    attributes[switch] = False


def _warn_if_little(
    model: nn.Module, reasons: dict[nn.Module, str], embeddings: set[int], *, filtered: bool
) -> None:
    heads = {id(layer.weight) for layer, reason in reasons.items() if reason == _select.HEAD}
    converted = {id(one.weight) for one in model.modules() if isinstance(one, Fp8Layer)}
    sizes = {
        id(parameter): parameter.numel()
        for parameter in model.parameters()
        if not isinstance(parameter, nn.parameter.UninitializedParameter)
        and parameter.dim() > 1
        and id(parameter) not in heads | embeddings
    }
    share = sum(sizes.get(key, 0) for key in converted) / max(sum(sizes.values()), 1)
    if converted and (filtered or share >= _LITTLE):
        return
    counts = collections.Counter(reasons.values())
    why = "; ".join(f"{count} left alone: {reason}" for reason, count in counts.items())
    what = f"only {share:.0%} of the model's weights" if converted else "nothing"
    rest = why or "its other weights are in no nn.Linear or Conv1D"
    warnings.warn(f"fp8ext.convert converted {what} ({rest}).", stacklevel=3)
