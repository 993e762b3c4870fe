"""Selects the layers of a model that can take FP8, and says why the others are left alone."""

from __future__ import annotations

import contextlib
import fnmatch
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from fp8ext._distributed.fsdp import is_sharded
from fp8ext._experts import interface
from fp8ext._experts.routing import Experts
from fp8ext._experts.weight_only import WeightOnlyExperts
from fp8ext._linear import splittable
from fp8ext._linear.converted import calls_own_forward
from fp8ext._linear.layer import Fp8Layer
from fp8ext._linear.weight_only import WeightOnlyLayer
from fp8ext._model.offload import offloading_hook
from fp8ext._model.plain_forward import has_plain_forward
from fp8ext._quant.casts import DTYPES

WEIGHT_ONLY = WeightOnlyLayer, WeightOnlyExperts
HEAD = "output head"
_HEAD_PARTS = {"lm_head", "classifier", "embed_out", "qa_outputs", "output_layer"}
_HEAD_NAMES = {"head", "output", "score"}  # outside the numbered blocks
_PEFT_WRAPPERS = {"base_layer", "original_module", "modules_to_save"}
_KEPT = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"


class LayerSite(NamedTuple):
    """Where a linear layer or a module of experts is in its model. A shared layer has several."""

    name: str
    layer: nn.Module
    ancestors: tuple[nn.Module, ...]  # from the model down


def _conv1d(layer: nn.Module) -> type[nn.Module] | None:
    """Return transformers' Conv1D if the layer is one: a linear layer with a transposed weight."""
    for kind in type(layer).__mro__:
        if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."):
            return kind
    return None


def is_experts(module: nn.Module) -> bool:
    return interface.interface_class(module) is not None


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    return interface.weight_names(layer) if is_experts(layer) else ("weight",)


def label(module: str, parameter: str) -> str:
    """Return a parameter's name in reports. A module's `weight` goes by the module's."""
    return module if parameter == "weight" else f"{module}.{parameter}".lstrip(".")


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or bool(_conv1d(module)) or is_experts(module)


def module_sites(
    module: nn.Module, name: str = "", above: tuple[nn.Module, ...] = ()
) -> Iterator[LayerSite]:
    """Yield every use of `module` and of those under it."""
    yield LayerSite(name, module, above)
    for key, child in module._modules.items():
        if child is not None and all(child is not ancestor for ancestor in (*above, module)):
            yield from module_sites(child, f"{name}.{key}" if name else key, (*above, module))


def layer_sites(model: nn.Module) -> Iterator[LayerSite]:
    """Yield every use of a linear layer or a module of experts."""
    return (site for site in module_sites(model) if is_layer(site.layer))


def why_unconvertible(site: LayerSite, *, weight_only: bool) -> str | None:
    """Return why no filter can have the layer converted, or None if one can."""
    layer = site.layer
    if isinstance(layer, WEIGHT_ONLY):
        return "its weight is stored as FP8"
    if not _has_known_forward(layer) or not calls_own_forward(layer):
        return "its forward is overridden"
    parent = site.ancestors[-1] if site.ancestors else None
    if isinstance(parent, nn.MultiheadAttention) and parent.out_proj is layer:
        return "nn.MultiheadAttention bypasses its forward"
    if nn.utils.parametrize.is_parametrized(layer):
        return "it is parametrized"
    for name in weight_names(layer):
        if reason := _why_unfit(layer, getattr(layer, name, None)):
            return reason
    if weight_only and is_kept_in_float32(site):
        return "its model keeps it in high precision"
    hooks = filter(None, map(offloading_hook, site.ancestors))
    if weight_only and any(hook.place_submodules for hook in hooks):
        return "accelerate offloads it as a part of another module"
    return None


def _has_known_forward(layer: nn.Module) -> bool:
    mixin = next((kind for kind in (Fp8Layer, Experts) if isinstance(layer, kind)), None)
    plain: type[nn.Module] = (
        mixin or interface.interface_class(layer) or _conv1d(layer) or nn.Linear
    )
    return type(layer).forward is plain.forward or (plain is nn.Linear and has_plain_forward(layer))


def _why_unfit(layer: nn.Module, weight: Any) -> str | None:
    if isinstance(weight, nn.parameter.UninitializedParameter):
        return "it is lazy, and has not run yet"
    if splittable.is_split(layer, weight):
        if reason := splittable.why_unfit(layer, weight):
            return reason
    elif is_sharded(weight):
        return "its weight is sharded already: convert before fully_shard"
    elif type(weight) is not nn.Parameter:
        return f"its weight is a {type(weight).__name__}, not a plain Parameter"
    if weight.dtype not in DTYPES:
        return f"its weight is {weight.dtype}"
    if weight.dim() != (3 if is_experts(layer) else 2) or (
        is_experts(layer) and not weight.numel()
    ):
        return f"its weight's shape is {tuple(weight.shape)}"
    return None


def why_filtered(site: LayerSite, filter: Callable[[str, nn.Module], bool]) -> str | None:
    try:
        return None if filter(site.name, site.layer) else "the filter declined it"
    except (AttributeError, LookupError) as error:  # it knows the sizes or names of linear layers
        if not is_experts(site.layer):
            raise
        return f"the filter cannot judge experts: {error!r}"


def why_skipped_by_default(site: LayerSite) -> str | None:
    """Return why the layer needs a filter: such layers are small, or lose too much in FP8."""
    parts = site.name.split(".")
    if any(part.lower().startswith("lora_") for part in parts):
        return "LoRA adapter"
    # The layer as its model knows it, without PEFT's wrappers.
    depth = next((i for i, part in enumerate(parts) if part in _PEFT_WRAPPERS), len(parts))
    parts, chain = parts[:depth], (*site.ancestors, site.layer)
    if not site.ancestors or not parts:
        return None
    beside_experts = "experts" in chain[depth - 1]._modules and parts[-1].endswith("gate")
    if beside_experts or any("router" in part.lower() for part in parts):
        return "router"
    named = parts[-1] in _HEAD_NAMES and not any(part.isdigit() for part in parts)
    if named or _HEAD_PARTS.intersection(parts):
        return HEAD
    for ancestor in site.ancestors:
        with contextlib.suppress(AttributeError, NotImplementedError):
            head = ancestor.get_output_embeddings()  # type: ignore[operator]
            if any(head is module for module in chain):
                return HEAD
    return None


def is_kept_in_float32(site: LayerSite) -> bool:
    """Return whether transformers keeps the layer in float32, as it does T5's wo.

    A pattern of its lists is some whole parts of a weight's name, or the end of a layer's.
    """
    lists = (getattr(ancestor, key, None) or () for ancestor in site.ancestors for key in _KEPT)
    path = ".".join(part for part in site.name.split(".") if part != "base_layer")
    return any(
        path.endswith(pattern) or fnmatch.fnmatchcase(f".{path}.weight.", f"*.{pattern}.*")
        for own in lists
        for pattern in own
    )
