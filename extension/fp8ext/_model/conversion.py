"""Turns a model's linear layers into FP8 ones in place, and back."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fp8ext._attention import hf_interface
from fp8ext._distributed import collectives, styles
from fp8ext._distributed.collectives import ProcessGroup
from fp8ext._distributed.reduction import AmaxReductionGroup
from fp8ext._distributed.state import DistributedScalingState
from fp8ext._experts import weight_only as weight_only_experts
from fp8ext._experts.module import Fp8Experts
from fp8ext._experts.weight_only import WeightOnlyExperts
from fp8ext._linear import splittable, steps
from fp8ext._linear.converted import Converted, has_converted_class, set_class
from fp8ext._linear.layer import Fp8Layer
from fp8ext._linear.module import Fp8Module
from fp8ext._linear.passes import link_adapter
from fp8ext._linear.weight_only import Fp8Weight, WeightOnlyLayer, from_weight_only, to_weight_only
from fp8ext._model import accounting, fusion, guards, offload, selection
from fp8ext._model.accounting import LEFT_ALONE
from fp8ext._model.selection import LayerSite
from fp8ext._native import compat
from fp8ext._quant.recipe import Recipe, Role, checked_recipe

Model = TypeVar("Model", bound=nn.Module)

# An attribute of a layer's ancestors, whose name pickles hold: their switches as they were.
_SWITCHED_OFF = "_fp8_switched_off"
# In inference these have a fused path that reads the weights and calls no layer.
_FAST_PATHS = {
    nn.TransformerEncoderLayer: ["activation_relu_or_gelu"],
    nn.TransformerEncoder: ["use_nested_tensor", "enable_nested_tensor"],
}
_LAYERS = Fp8Module, *selection.WEIGHT_ONLY


def convert(
    model: Model,
    recipe: Recipe | None = None,
    *,
    filter: Callable[[str, nn.Module], bool] | None = None,
    group: ProcessGroup = None,
    all_gather: bool = False,
    weights: str | None = None,
    fuse: bool = False,
) -> Model:
    """Make the linear layers of `model`, and its experts from transformers, compute in FP8.

    The layers stay the same objects, with their parameters, ties and hooks. `fp8ext.stats` shows
    which were left alone, and why.

    Args:
        model: It is changed in place, and returned.
        recipe: By default `Recipe()`.
        filter: Gets the name of a layer or a module of experts and that module, and says whether
            to convert it. Without one, the output head, routers and LoRA adapters are left alone.
        group: The data-parallel ranks, as a process group or a DeviceMesh of one dimension. They
            all make this call, and then keep the same delayed scales. Under FSDP2 they are by
            default those of the mesh.
        all_gather: Have FSDP2 gather the weights as FP8, under current or delayed scaling. Call
            `fully_shard` afterwards.
        weights: "fp8" stores the weights as FP8 only, frozen, for inference and LoRA. The inputs
            then keep their precision, and the recipe says only what shares a scale.
        fuse: Have norms, activations and gated MLPs write FP8 for the next layer, and keep FP8
            for backward. Each is recognized by what it computes on a sample.
    """
    recipe, group = checked_recipe(recipe), collectives.checked_group(group)
    for name, switch in (("all_gather", all_gather), ("fuse", fuse)):
        if not isinstance(switch, bool):
            raise TypeError(f"{name} must be True or False, not {switch!r}")
    if weights not in (None, "fp8"):
        raise ValueError(f"weights must be None or 'fp8', not {weights!r}")
    if weights and (all_gather or group is not None):
        raise ValueError("FP8 weights have nothing to share, so leave group and all_gather out")
    if weights and fuse:
        raise ValueError("layers with FP8 weights take no FP8 inputs, so leave fuse out")
    if all_gather and (too_old := compat.why_no_fp8_gather()):
        raise RuntimeError(f"{too_old}. Leave all_gather out: DDP and FSDP1 work without it.")
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of a name and a module, not {filter!r}")
    sites = list(selection.layer_sites(checked_model(model)))
    modules = list(model.modules())
    embeddings = {id(module.weight) for module in modules if isinstance(module, nn.Embedding)}
    uses = collections.Counter(id(p) for m in modules for p in m.parameters(recurse=False))

    def why_not(site: LayerSite) -> str | None:
        if reason := selection.why_unconvertible(site, weight_only=bool(weights)):
            return reason
        own = [id(getattr(site.layer, name)) for name in selection.weight_names(site.layer)]
        if filter is not None:
            reason = selection.why_filtered(site, filter)
        elif embeddings.intersection(own):
            reason = selection.HEAD
        else:
            reason = selection.why_skipped_by_default(site)
        if weights and not reason and any(uses[key] > 1 for key in own):
            return "its weight is tied to another module's"
        if not reason:
            weight = site.layer._parameters.get("weight")
            splittable.checked_split(site.layer, weight, recipe.block_of(Role.WEIGHT, 1))
        return reason

    # All is decided first, so that a filter that raises leaves the model as it was.
    reasons = {site.layer: reason for site in sites if (reason := why_not(site))}
    chosen = {site.layer: recipe for site in sites if site.layer not in reasons and not weights}
    # A weight that is tied to another module's is gathered in high precision, for that one's sake.
    linears = [layer for layer in chosen if all_gather and not selection.is_experts(layer)]
    gathered = {layer for layer in linears if uses[id(layer.weight)] == 1}
    reduction_group, members = _reduction_group(model, chosen, group, gathered)
    for site in sites:
        if site.layer in chosen:
            _convert_layer(site, recipe)
        elif site.layer not in reasons:
            make_weight_only(site, recipe)
        elif not isinstance(site.layer, Converted):
            vars(site.layer)[LEFT_ALONE] = reasons[site.layer]
    for number, (layer, name, gathers) in enumerate(() if weights else members):
        layer._fp8_passes()[name].scaling.join(reduction_group, number, gathers)
    for layer in Fp8Layer.all_in(model):
        layer._adopt_split()
    if fuse:
        fusion.fuse_modules(model)
    hf_interface.register()
    if little := accounting.why_little(model, filtered=filter is not None):
        warnings.warn(little, stacklevel=2)
    if all_gather and not recipe.has_one_scale:
        warnings.warn(
            f"{recipe.scaling} scaling casts a weight along both axes, so FSDP2 gathers it in "
            "high precision, and all_gather has no effect.",
            stacklevel=2,
        )
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place. A weight that was stored as FP8 is dequantized, and frozen."""
    for name, module in checked_model(model).named_modules():
        if isinstance(module, _LAYERS) and not has_converted_class(module):
            raise ValueError(
                f"{name or 'the model'} is a {type(module).__name__}, which is built on an FP8 "
                "layer and so cannot be reverted. If it is parametrized, remove that first."
            )
    for module in model.modules():
        attributes = vars(module)
        attributes.pop(LEFT_ALONE, None)
        guards.release(module)
        styles.restore_hooks(module)
        attributes.update(attributes.pop(_SWITCHED_OFF, {}))
        fusion.unfuse(module)
        if isinstance(module, _LAYERS):
            _revert_layer(module)
    return model


def _revert_layer(layer: Converted) -> None:
    if isinstance(layer, WeightOnlyLayer):
        with offload.onloaded(layer):
            from_weight_only(layer)
    elif isinstance(layer, WeightOnlyExperts):
        with offload.onloaded(layer, selection.weight_names(layer)):
            weight_only_experts.from_weight_only(layer)
    set_class(layer, layer._fp8_original)
    vars(layer).pop("_fp8", None)
    vars(layer).pop("_fp8_projections", None)


def step(model: nn.Module) -> None:
    """End a step, for a loop that has no torch optimizer to do so. All ranks call it."""
    steps.end_step(scaling_states(model))


def invalidate(model: nn.Module) -> None:
    """Drop the weights' amaxes that FP8 all-gather keeps within a step. All ranks call it.

    It is needed after a write through `.data` or `to_local()` between a step's training passes.
    """
    for state in scaling_states(model):
        state.invalidate()


def checked_model(model: Model) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    return model


def scaling_states(model: nn.Module) -> list[DistributedScalingState]:
    modules = Fp8Module.all_in(checked_model(model))
    return [passes.scaling for module in modules for passes in module._fp8_passes().values()]


def _reduction_group(
    model: nn.Module, chosen: dict[nn.Module, Recipe], group: ProcessGroup, gathered: set[nn.Module]
) -> tuple[AmaxReductionGroup, list[tuple[Any, str, bool]]]:
    """Return the group, once all ranks agree, and each layer, weight and whether it is gathered.

    Layers that an earlier call converted for the same group join it, so that one reduction serves.
    """
    members: list[tuple[Any, str, bool]] = []
    lines: list[str] = []
    for layer in model.modules():
        if layer in chosen:
            recipe = chosen[layer]
            gathers = layer in gathered and recipe.has_one_scale
        elif isinstance(layer, Fp8Module) and (state := _state_for(layer, group)):
            recipe, gathers = state.recipe, state.all_gather
        else:
            continue
        for name in selection.weight_names(layer):
            members.append((layer, name, gathers))
            shape = tuple(getattr(getattr(layer, name, None), "shape", ()))
            lines.append(f"layer {len(lines)} as {shape} with {recipe}, all_gather={gathers}")
    result = AmaxReductionGroup(model, group, lines)
    if group is not None:
        steps.watch_joins()
        result.check_ranks_agree((group,), next(model.parameters(), torch.empty(0)).device)
    return result, members


def _state_for(layer: Fp8Module, group: ProcessGroup) -> DistributedScalingState | None:
    """Return a state of the layer, if it reduces over `group`."""
    state = next(iter(layer._fp8_passes().values())).scaling
    return state if state.group is not None and state.group.process_group is group else None


def _convert_layer(site: LayerSite, recipe: Recipe) -> None:
    layer: Any = site.layer
    if not isinstance(layer, Fp8Module):
        mixin = Fp8Experts if selection.is_experts(layer) else Fp8Layer
        set_class(layer, mixin.subclass_for(type(layer)))
    if not layer._fp8_passes() or layer.recipe != recipe:
        layer._fp8_start(recipe)
        layer._follow_weights()
    if site.ancestors:
        link_adapter(site.ancestors[-1], site.name.rpartition(".")[2], layer)
    _disable_fast_paths(site)


def make_weight_only(site: LayerSite, recipe: Recipe, weight: Fp8Weight | None = None) -> None:
    """Convert a layer to hold `weight`, or else its own weights quantized."""
    layer = site.layer
    if isinstance(layer, Fp8Module):
        _revert_layer(layer)
    if weight or not isinstance(layer, selection.WEIGHT_ONLY):  # a shared layer has several sites
        with offload.onloaded(layer, selection.weight_names(layer)):
            if selection.is_experts(layer):
                weight_only_experts.to_weight_only(layer, site.name, recipe)
            else:
                to_weight_only(layer, site.name, recipe, weight)
    _disable_fast_paths(site)


def _disable_fast_paths(site: LayerSite) -> None:
    vars(site.layer).pop(LEFT_ALONE, None)
    for ancestor in site.ancestors:
        attributes = vars(ancestor)
        for kind, switches in _FAST_PATHS.items():
            for switch in switches if isinstance(ancestor, kind) else ():
                if attributes.get(switch):
                    attributes.setdefault(_SWITCHED_OFF, {})[switch] = attributes[switch]
                    attributes[switch] = False
