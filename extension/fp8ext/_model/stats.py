"""What FP8 is doing to each layer of a model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fp8ext._linear.module import Fp8Module
from fp8ext._model import accounting, fusion, selection
from fp8ext._model.conversion import checked_model


@dataclass(frozen=True)
class TensorStats:
    """A tensor's quantization. The shares come from a sample of about 4096 elements.

    Those of experts are the largest amax, the smallest scale and the mean shares.
    """

    amax: float
    scale: float  # the smallest, where there are several
    saturated: float  # beyond the format's largest value
    flushed: float  # not zero, but cast to zero


@dataclass(frozen=True)
class LayerStats:
    name: str
    scaling: str
    backend: str  # of the last forward pass
    input: TensorStats | None  # of the last cast; None before the first
    weight: TensorStats | None  # as it would be cast now; if it is sharded, of this rank's part
    gradient: TensorStats | None


@dataclass(frozen=True, repr=False)
class Stats:
    """What `stats` returns. It prints as a table."""

    layers: list[LayerStats]
    left_alone: dict[str, str]  # why, for each other weight of two or more dimensions
    fused: dict[str, str] = field(default_factory=dict)  # what each such module computes

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"fused": {}}, **state)  # which a pickle of format 1 lacks

    def __repr__(self) -> str:
        rows = [["layer", "scaling", "back end", "tensor", "amax", "scale", "saturated", "flushed"]]
        for layer in self.layers:
            start = [layer.name or "(model)", layer.scaling, layer.backend]
            for role in ("input", "weight", "gradient"):
                rows.append([*start, role, *_numbers(getattr(layer, role))])
                start = [""] * len(start)
        tables = [_table(rows, numbers=4) if self.layers else "No layer is converted."]
        for titles, lines in (
            (["fused", "as"], self.fused),
            (["left alone", "why"], self.left_alone),
        ):
            if lines:
                rows = [[name or "(model)", text] for name, text in lines.items()]
                tables.append(_table([titles, *rows]))
        return "\n\n".join(tables)


def stats(model: nn.Module) -> Stats:
    """Return each layer's amaxes and scales. It waits for the device, and changes no state."""
    layers, seen = [], set()
    for site in selection.layer_sites(checked_model(model)):
        layer = site.layer
        for key in () if layer in seen else selection.weight_names(layer):
            name = selection.label(site.name, key)
            if isinstance(layer, selection.WEIGHT_ONLY):
                layers.append(LayerStats(name, "weights", "stored as FP8", None, None, None))
            elif isinstance(layer, Fp8Module):
                layers.append(_layer_stats(name, layer, key))
        seen.add(layer)
    left_alone = {weight.name: weight.why for weight in accounting.weights_of(model) if weight.why}
    fused, not_fused = fusion.report(model)
    return Stats(layers, {**left_alone, **not_fused}, fused)


def _layer_stats(name: str, layer: Fp8Module, key: str) -> LayerStats:
    passes = layer._fp8_passes()[key]
    state = passes.scaling
    # Under FSDP1 the weight exists only during a pass.
    weight: Any = state.shard.parameter if state.shard else None
    weight = weight if state.is_fsdp_managed else getattr(layer, key)
    if weight is not None and weight.device.type != "meta":
        local, first = getattr(weight, "_local_tensor", weight), 0
        if state.stack and len(local) != len(
            weight
        ):  # FSDP2 shards along its mesh's last dimension
            mesh = weight.device_mesh
            first = mesh.get_coordinate()[-1] * -(-len(weight) // mesh.size(mesh.ndim - 1))
        state.sample_weight(local, training=layer.training, first=first)
    by_role = zip(*state.stats.view(-1, *state.stats.shape[-2:]).tolist())
    return LayerStats(
        name, state.recipe.scaling, passes.backend or "not run", *map(_merged, by_role)
    )


def _merged(rows: Sequence[Sequence[float]]) -> TensorStats | None:
    """Merge the statistics of the experts that have been cast, or of one layer."""
    if not (rows := [row for row in rows if row[1]]):
        return None
    amaxes, scales, saturated, flushed = zip(*rows)
    amax = math.nan if any(map(math.isnan, amaxes)) else max(amaxes)
    return TensorStats(amax, min(scales), sum(saturated) / len(rows), sum(flushed) / len(rows))


def _numbers(row: TensorStats | None) -> list[str]:
    if row is None:
        return ["-"] * 4
    return [f"{row.amax:.3g}", f"{row.scale:.3g}", f"{row.saturated:.2%}", f"{row.flushed:.2%}"]


def _table(rows: Sequence[Sequence[str]], numbers: int = 0) -> str:
    """Format `rows`, with the last `numbers` columns aligned on the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    aligns = "<" * (len(widths) - numbers) + ">" * numbers
    lines = ("  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
