"""Loads a Hugging Face folder, and keeps its FP8 weights as they are."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8ext._hf.folder import configured_block, tensor_infos
from fp8ext._hf.safetensors import E4M3, TensorInfo
from fp8ext._linear import weight_only
from fp8ext._linear.module import STATE_KEY
from fp8ext._linear.weight_only import OTHER_SCALE_KEY, SCALE_KEY, Fp8Weight, WeightOnlyLayer
from fp8ext._model import conversion, selection
from fp8ext._native import compat
from fp8ext._quant.casts import DTYPES
from fp8ext._quant.granularity import Block
from fp8ext._quant.recipe import Recipe

# Scales for activations, which stay in high precision here, and for training.
_NOT_NEEDED = ("input_scale", "activation_scale", "input_scale_ub", "k_scale", "v_scale", STATE_KEY)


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


class _Source(NamedTuple):
    slots: Sequence[Slot]
    info: TensorInfo
    scales: TensorInfo | None = None
    block: Block = (0, 0)


def load_pretrained(
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """Load a folder of safetensors a tensor at a time, and return the model.

    Linear layers that the folder has in FP8 keep those bytes, as after `convert(weights="fp8")`.
    All the files are checked against the model before it is changed.

    Args:
        model: It is filled in place, and its parameters may be on the meta device. By default,
            transformers builds the one that config.json names.
        device: By default the model's own, or the CPU.
        dtype: Of the other parameters. By default the model's own, or without a model the files'.
    """
    folder = Path(folder).expanduser()
    if dtype is not None and dtype not in DTYPES:
        raise TypeError(f"dtype must be float32, float16 or bfloat16, not {dtype}")
    infos, known = tensor_infos(folder), configured_block(folder)
    is_given = model is not None
    model = _build_model(folder) if model is None else conversion.checked_model(model)
    sources = _sources(folder, model, infos, known)
    sites = {site.layer: site for site in selection.layer_sites(model)}
    for source in sorted(sources, key=lambda source: (source.info.path, source.info.start)):
        slot, values = source.slots[0], source.info.read()
        own = slot.tensor
        where = device or ("cpu" if own.is_meta else own.device)
        kind = own.dtype
        if isinstance(own, nn.Parameter) and own.is_floating_point():
            kind = dtype or (own.dtype if is_given or source.scales else values.dtype)
        site = sites.get(slot.module) if slot.key == "weight" else None
        if site and kind == torch.float16 and selection.is_kept_in_float32(site):
            kind = torch.float32
        if source.scales:
            scale_inv = source.scales.read().float().to(where)
            weight = Fp8Weight(values.to(where), scale_inv, source.block)
            is_tied = any(other.module is not slot.module for other in source.slots)
            if site and not is_tied and _can_store(site):
                conversion.make_weight_only(site, Recipe(), weight.deduplicated())
                continue
            values = weight.dequantize(torch.float32)
        if site and isinstance(slot.module, WeightOnlyLayer):
            slot.module._set_weight(slot.module._quantize(values.to(where)))
        else:
            _fill(source.slots, values.to(where, kind))
    _set_weight_dtypes(model, dtype, is_given=is_given)
    return model if device is None else model.to(device)


def _can_store(site: selection.LayerSite) -> bool:
    is_stored = isinstance(site.layer, WeightOnlyLayer)
    return is_stored or not selection.why_unconvertible(site, weight_only=True)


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
    for layer in WeightOnlyLayer.all_in(model) if dtype or not is_given else ():
        layer._fp8_dtype = dtype = dtype or next(kinds, torch.float32)
    conversion.invalidate(model)


def tensor_slots(model: nn.Module) -> list[list[Slot]]:
    """Return the slots of each tensor in a checkpoint, but for the scales of FP8 weights."""
    by_tensor: dict[int, list[Slot]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for key, tensor in [*module._parameters.items(), *module._buffers.items()]:
            is_scale = key == SCALE_KEY and isinstance(module, WeightOnlyLayer)
            if not (tensor is None or is_scale or key in module._non_persistent_buffers_set):
                slot = Slot(f"{name}.{key}" if name else key, module, key)
                by_tensor.setdefault(id(tensor), []).append(slot)
    return list(by_tensor.values())


def _sources(
    folder: Path, model: nn.Module, infos: dict[str, TensorInfo], known: Block | None
) -> list[_Source]:
    """Match the folder's tensors to the model's, and raise unless they fit."""
    prefix, left = f"{getattr(model, 'base_model_prefix', '')}.", dict(infos)
    sources, missing = [], []
    for slots in tensor_slots(model):
        names = [n for slot in slots for n in (slot.name, slot.name.removeprefix(prefix))]
        found = [left.pop(name) for name in names if name in left]
        if not found:
            missing.append(slots[0].name)
            continue
        info, shape = found[0], tuple(slots[0].tensor.shape)
        for other in found[1:]:
            if other.dtype != info.dtype or not torch.equal(other.read(), info.read()):
                raise ValueError(
                    f"{folder} has different values for {info.name} and {other.name}, which the "
                    "model ties. Untie them, as with tie_word_embeddings in config.json."
                )
        if info.shape != shape:
            raise ValueError(f"{info.path}: {info.name} is {info.shape}, but the model has {shape}")
        sources.append(_with_scales(_Source(slots, info), left, known))
    if missing:
        raise ValueError(f"{folder} lacks what the model needs: {_first_few(missing)}")
    listed = {id(slot.tensor) for source in sources for slot in source.slots}
    listed |= {id(layer.weight_scale_inv) for layer in WeightOnlyLayer.all_in(model)}
    if unset := [name for name, x in model.named_buffers() if x.is_meta and id(x) not in listed]:
        raise ValueError(
            f"{_first_few(unset)} would stay on the meta device, since no checkpoint has them. "
            "Leave the model out, or give it real buffers."
        )
    if unused := [name for name in left if name.rpartition(".")[2] not in _NOT_NEEDED]:
        warnings.warn(f"the model has no place for {_first_few(unused)} of {folder}", stacklevel=3)
    return sources


def _with_scales(source: _Source, left: dict[str, TensorInfo], known: Block | None) -> _Source:
    info = source.info
    stem = info.name.removesuffix("weight")
    found = [left.pop(stem + key) for key in (SCALE_KEY, OTHER_SCALE_KEY) if stem + key in left]
    is_float = source.slots[0].tensor.is_floating_point()
    is_float |= isinstance(source.slots[0].module, WeightOnlyLayer)
    if not found and info.kind != E4M3 and (info.dtype.is_floating_point or not is_float):
        return source
    where = f"{info.path}: {info.name}"
    if info.kind not in (E4M3, "U8") or len(info.shape) != 2:
        raise ValueError(f"{where} is {info.kind} of shape {info.shape}, and no E4M3 matrix")
    if not found or found[0].dtype not in DTYPES:
        raise ValueError(f"{where} has no {SCALE_KEY} or {OTHER_SCALE_KEY} in 16 or 32 bits")
    try:
        block = weight_only.block_for(info.shape, found[0].shape, known)
        weight_only.check_scales(found[0].read(), found[0].name)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    return source._replace(scales=found[0], block=block)


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _build_model(folder: Path) -> nn.Module:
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
    with compat.on_parameter_registration(_on_meta):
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
