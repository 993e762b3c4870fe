"""Loads a Hugging Face folder, and keeps its FP8 weights as they are."""

from __future__ import annotations

import collections
import importlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8ext._attention import hf_interface
from fp8ext._hf import conversions, grids, histories, safetensors
from fp8ext._hf.folder import tensor_infos
from fp8ext._hf.grids import Value
from fp8ext._hf.safetensors import TensorInfo
from fp8ext._hf.slots import Slot
from fp8ext._hf.sources import Source, match
from fp8ext._linear.weight_only import Fp8Weight, WeightOnlyLayer
from fp8ext._model import conversion, selection
from fp8ext._native import compat
from fp8ext._quant.casts import DTYPES
from fp8ext._quant.recipe import Recipe
from fp8ext._quant.tensor import QuantizedTensor

_ExpertMatrix = tuple[int, Any, Any]  # the expert, its FP8 weight or values, and the part or None


def load_pretrained(
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """Load a folder of safetensors a tensor at a time, and return the model.

    Linear layers and experts that the folder has in FP8 keep those bytes, as after
    `convert(weights="fp8")`. All the files are checked against the model before it is changed.

    Args:
        model: It is filled in place, and its parameters may be on the meta device. By default,
            transformers builds the one that config.json names.
        device: By default the model's own, or the CPU.
        dtype: Of the other parameters. By default the model's own, or without a model the files'.
    """
    folder = Path(folder).expanduser()
    if dtype is not None and dtype not in DTYPES:
        raise TypeError(f"dtype must be float32, float16 or bfloat16, not {dtype}")
    infos, is_given = tensor_infos(folder), model is not None
    if model is None:
        model = _build_model(folder, dtype or _main_dtype(infos.values()))
    conversion.checked_model(model)
    has_own_names = any(info.version == safetensors.OWN_NAMES for info in infos.values())
    transforms = [] if has_own_names else conversions.for_loading(model)
    sources, never_saved = match(folder, model, infos, transforms)
    saved_histories = histories.read(model, infos, transforms)
    filler = _Filler(model, device, dtype, is_given)
    filler.prepare_experts(sources)
    for slots in never_saved:
        filler.initialize(slots)
    for source in sorted(sources, key=lambda s: (s.stored[0].info.path, s.stored[0].info.start)):
        filler.load(source)
    _set_weight_dtypes(model, dtype, is_given=is_given)
    histories.load(model, saved_histories)
    conversions.remember(model, transforms)
    hf_interface.register()
    return model if device is None else model.to(device)


class _Filler:
    """Puts the tensors of a folder into a model."""

    def __init__(self, model: Any, device: Any, dtype: torch.dtype | None, is_given: bool) -> None:
        self.model, self.device, self.dtype, self.is_given = model, device, dtype, is_given
        self.sites = {site.layer: site for site in selection.layer_sites(model)}

    def prepare_experts(self, sources: Sequence[Source]) -> None:
        """Convert each module of experts whose matrices are all FP8 in the files."""
        is_fp8: dict[nn.Module, bool] = {}
        for source in sources:
            for slots in source.targets.values():
                if slots[0].projection:
                    can_stay = source.is_fp8 and self._can_store(slots)
                    is_fp8[slots[0].module] = is_fp8.get(slots[0].module, True) and can_stay
        for module in filter(is_fp8.get, is_fp8):
            conversion.make_weight_only(self.sites[module], Recipe())

    def initialize(self, slots: Sequence[Slot]) -> None:
        """Make a tensor that transformers never saves."""
        if (own := slots[0].tensor).is_meta:
            _fill(slots, torch.zeros(own.shape, dtype=own.dtype, device=self._device_of(slots[0])))
            self.model._init_weights(slots[0].module)
        _fill(slots, slots[0].tensor.detach().to(self.dtype or own.dtype))

    def load(self, source: Source) -> None:
        (slot, *_), *others = source.targets.values()
        parts = source.conversion.expert_parts(slot.projection)
        if parts and slot.is_fp8 and not others:
            self._set_experts(slot, _matrices_in_files(source, parts))
            return
        values = source.read()
        for name, slots in source.targets.items():
            self._set(slots, values.pop(name), source.is_fp8)

    def _set(self, slots: Sequence[Slot], value: Value, is_fp8: bool) -> None:
        slot, where = slots[0], self._device_of(slots[0])
        if slot.is_fp8 and (projection := slot.projection):
            stack: Any = value
            matrices = (x.t() if projection.is_transposed else x for x in stack)
            return self._set_experts(slot, ((n, x, None) for n, x in enumerate(matrices)))
        if isinstance(value, Fp8Weight) and slot.key == "weight" and self._can_store(slots):
            weight = Fp8Weight(value.data.to(where), value.scale_inv.to(where), value.block)
            site = self.sites[slot.module]
            return conversion.make_weight_only(site, Recipe(), weight.deduplicated())
        values = grids.dequantized(value)
        if slot.is_fp8 and isinstance(slot.module, WeightOnlyLayer):
            return slot.module._set_weight(slot.module._quantize(values.to(where)))
        own, kind = slot.tensor, slot.tensor.dtype
        if isinstance(own, nn.Parameter) and own.is_floating_point():
            kind = self.dtype or (own.dtype if self.is_given or is_fp8 else values.dtype)
        elif own.is_floating_point() and not self.is_given:  # a buffer
            place = selection.LayerSite(slot.name, slot.module, (self.model,))
            if not self.dtype or selection.is_kept_in_float32(place):
                kind = torch.promote_types(kind, values.dtype)
        is_kept = slot.key == "weight" and slot.module in self.sites and kind == torch.float16
        if is_kept and selection.is_kept_in_float32(self.sites[slot.module]):
            kind = torch.float32
        return _fill(slots, values.to(where, kind))

    def _set_experts(self, slot: Slot, matrices: Iterator[_ExpertMatrix]) -> None:
        module: Any = slot.module
        where = self._device_of(slot)
        module.clear_matrices(slot.key, where)
        for expert, value, part in matrices:
            matrix = value.to(where) if isinstance(value, Tensor) else _quantized(value, where)
            module.set_matrix(slot.key, expert, matrix, part)

    def _can_store(self, slots: Sequence[Slot]) -> bool:
        module = slots[0].module
        if module not in self.sites or any(other.module is not module for other in slots):
            return False
        return slots[0].is_fp8 or not selection.why_unconvertible(
            self.sites[module], weight_only=True
        )

    def _device_of(self, slot: Slot) -> Any:
        return self.device or ("cpu" if slot.tensor.is_meta else slot.tensor.device)


def _matrices_in_files(source: Source, parts: Sequence[int | None]) -> Iterator[_ExpertMatrix]:
    """Read one expert's matrix at a time."""
    patterns = source.conversion.patterns
    for part, wanted in zip(parts, source.conversion.converter.source_patterns):
        own = (stored for stored, pattern in zip(source.stored, patterns) if pattern == wanted)
        for expert, stored in enumerate(own):
            yield expert, stored.read(), part


def _quantized(weight: Fp8Weight, device: Any) -> QuantizedTensor:
    data, scale_inv, block = weight.deduplicated()
    scale_inv = scale_inv.to(device)
    matrix = QuantizedTensor(data.to(device), 1 / scale_inv, scale_inv, "e4m3")
    matrix._block = block
    return matrix


def _fill(slots: Sequence[Slot], values: torch.Tensor) -> None:
    own = slots[0].tensor
    if (own.device, own.dtype) == (values.device, values.dtype):
        with torch.no_grad():
            own.copy_(values)
        return
    if isinstance(own, nn.Parameter):
        values = nn.Parameter(values, own.requires_grad)
    for slot in slots:
        setattr(slot.module, slot.key, values)


def _set_weight_dtypes(model: nn.Module, dtype: torch.dtype | None, *, is_given: bool) -> None:
    """Tell the weight-only layers which type their weights stand for."""
    kinds = (param.dtype for param in model.parameters() if param.dtype in DTYPES)
    for layer in model.modules() if dtype or not is_given else ():
        if isinstance(layer, selection.WEIGHT_ONLY):
            layer._fp8_dtype = dtype = dtype or next(kinds, torch.float32)
    conversion.invalidate(model)


def _main_dtype(infos: Iterable[TensorInfo]) -> torch.dtype:
    """Return the type of most values in the files, outside FP8 data and its scales."""
    sizes = collections.Counter({torch.float32: 0})
    for info in infos:
        if info.kind in ("F32", "F16", "BF16") and "scale" not in info.name.rpartition(".")[2]:
            sizes[info.dtype] += math.prod(info.shape)
    return sizes.most_common(1)[0][0]


def _build_model(folder: Path, dtype: torch.dtype) -> nn.Module:
    try:
        transformers: Any = importlib.import_module("transformers")
    except ImportError as error:
        raise ImportError(
            f"building the model needs transformers ({error}). Or pass one."
        ) from None
    config = transformers.AutoConfig.from_pretrained(str(folder), trust_remote_code=False)
    vars(config).pop("quantization_config", None)
    kind = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if kind is None:
        raise ValueError(f"{folder}/config.json names no class of transformers. Pass the model.")
    with compat.on_parameter_registration(_on_meta), compat.default_dtype(dtype):
        model = kind(config)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(str(folder))
    built: nn.Module = model.eval()
    return built


def _on_meta(_module: nn.Module, _name: str, param: nn.Parameter | None) -> nn.Parameter | None:
    """Move a parameter to the meta device as it is made. Buffers must stay real."""
    if param is None or param.is_meta:
        return param
    return nn.Parameter(param.detach().to("meta"), param.requires_grad)
