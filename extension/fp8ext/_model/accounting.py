"""Accounts for every parameter of two or more dimensions: it is in FP8, or there is a reason."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from fp8ext._linear.module import Fp8Module
from fp8ext._model import selection
from fp8ext._model.selection import HEAD, LayerSite

LEFT_ALONE = "_fp8_left_alone"  # an attribute of a layer, whose name pickles hold: why
EMBEDDING = "embedding"
_LITTLE = 0.25  # of the weights outside embeddings and the output head
_KINDS: dict[tuple[type, ...], str] = {
    (nn.Embedding, nn.EmbeddingBag): EMBEDDING,
    (nn.modules.conv._ConvNd,): "convolution",
    (nn.RNNBase, nn.RNNCellBase): "recurrent layer",
    (nn.LayerNorm,): "norm",
    (nn.MultiheadAttention,): "nn.MultiheadAttention uses it directly",
}


class Weight(NamedTuple):
    name: str
    key: object  # the same for tied ones
    size: int
    why: str | None  # it is not in FP8


def weights_of(model: nn.Module) -> Iterator[Weight]:
    """Yield each module's weights. A shared module comes under its first name."""
    seen: set[nn.Module] = set()
    for site in selection.module_sites(model):
        module = site.layer
        if module in seen:
            continue
        seen.add(module)
        own = dict(module.named_parameters(recurse=False))
        if nn.utils.parametrize.is_parametrized(module):
            for name, originals in module._modules["parametrizations"].named_children():  # type: ignore[union-attr]
                own[name] = next(originals.parameters(), nn.Parameter())
                seen.add(originals)
        is_layer = selection.is_layer(module)
        for name in selection.weight_names(module) if is_layer else ():
            weight = own.pop(name, None)  # FSDP1 may have taken it away
            is_fp8 = isinstance(module, (Fp8Module, *selection.WEIGHT_ONLY))
            why = None if is_fp8 else vars(module).get(LEFT_ALONE, "convert has not seen it")
            key = (module, name) if weight is None else id(weight)
            yield Weight(selection.label(site.name, name), key, _size(weight), why)
        for name, weight in own.items():
            if _size(weight) and weight.dim() > 1:
                why = _why_no_layer(site, name, weight.dim())
                yield Weight(selection.label(site.name, name), id(weight), weight.numel(), why)


def _size(weight: nn.Parameter | None) -> int:
    is_absent = weight is None or isinstance(weight, nn.parameter.UninitializedParameter)
    return 0 if is_absent else weight.numel()  # type: ignore[union-attr]


def _why_no_layer(site: LayerSite, name: str, dimensions: int) -> str:
    """Return why a parameter that is no layer's weight stays as it is."""
    module = site.layer
    if name.endswith("bias"):
        return "bias"
    for kinds, reason in _KINDS.items():
        if isinstance(module, kinds):
            return reason
    if skipped := selection.why_skipped_by_default(site):
        return skipped
    if "embed" in name.lower():
        return EMBEDDING
    is_stack = dimensions == 3 and "expert" in f"{site.name} {type(module).__name__}".lower()
    if is_stack and not selection.is_layer(module):
        return f"{type(module).__name__} does not use the experts interface of transformers"
    return f"{type(module).__name__} uses it directly, and not through a linear layer"


def why_little(model: nn.Module, *, filtered: bool) -> str | None:
    """Return a warning if no weights are in FP8, or without a filter few. Large causes go first."""
    weights = list(weights_of(model))
    converted = {weight.key for weight in weights if not weight.why}
    ends = {weight.key for weight in weights if weight.why in (HEAD, EMBEDDING)}
    sizes = {weight.key: weight.size for weight in weights if weight.key not in ends}
    total = max(sum(sizes.values()), 1)
    share = sum(sizes.get(key, 0) for key in converted) / total
    if converted and (filtered or share >= _LITTLE):
        return None
    left = [weight for weight in weights if weight.why and weight.key not in converted]
    causes = collections.defaultdict(list)
    for weight in [weight for weight in left if weight.key not in ends] or left:
        causes[weight.why].append(weight)
    parts = []
    for why, own in sorted(causes.items(), key=lambda item: -sum(w.size for w in item[1])):
        size = sum(sizes.get(key, 0) for key in {weight.key for weight in own})
        parts.append(f"{len(own)} left alone: {why}" + (f", {size / total:.0%}" if size else ""))
    what = f"only {share:.0%} of the model's weights" if converted else "nothing"
    rest = "; ".join(parts) or "it has no weight of two or more dimensions"
    return f"fp8ext.convert converted {what} ({rest})."
