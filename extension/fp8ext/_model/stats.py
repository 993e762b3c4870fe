"""What FP8 is doing to each layer of a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fp8ext._linear.layer import Fp8Layer
from fp8ext._model import fusion, selection
from fp8ext._model.conversion import LEFT_ALONE, checked_model


@dataclass(frozen=True)
class TensorStats:
    """A tensor's quantization. The shares come from a sample of about 4096 elements."""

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
    left_alone: dict[str, str]  # why, for each name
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
    layers, left_alone, seen = [], {}, set()
    for site in selection.layer_sites(checked_model(model)):
        layer = site.layer
        if layer in seen:
            continue
        seen.add(layer)
        if isinstance(layer, selection.WEIGHT_ONLY):
            for key in selection.weight_names(layer):
                name = selection.label(site.name, key)
                layers.append(LayerStats(name, "weights", "stored as FP8", None, None, None))
            continue
        if not isinstance(layer, Fp8Layer):
            left_alone[site.name] = vars(layer).get(LEFT_ALONE, "convert has not seen it")
            continue
        state = layer._fp8.scaling
        # Under FSDP1 the weight exists only during a pass.
        weight = state.shard.parameter._local_tensor if state.shard else None
        weight = weight if state.is_fsdp_managed else layer.weight
        weight = getattr(weight, "_local_tensor", weight)  # under tensor parallelism
        if weight is not None and weight.device.type != "meta":
            state.sample_weight(weight, training=layer.training)
        tensors = [TensorStats(*row) if row[1] else None for row in state.stats.tolist()]
        backend = layer._fp8.backend or "not run"
        layers.append(LayerStats(site.name, state.recipe.scaling, backend, *tensors))
    fused, not_fused = fusion.report(model)
    return Stats(layers, {**left_alone, **not_fused}, fused)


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
