"""Matches the tensors of a folder to those of a model, and raises unless they fit."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8ext._hf import conversions, grids
from fp8ext._hf.conversions import Conversion
from fp8ext._hf.folder import configured_block
from fp8ext._hf.grids import Value
from fp8ext._hf.safetensors import E4M3, TensorInfo
from fp8ext._hf.slots import Slot, never_saved, scale_keys, tensor_slots
from fp8ext._linear import weight_only
from fp8ext._linear.module import STATE_KEY
from fp8ext._linear.weight_only import Fp8Weight
from fp8ext._quant.casts import DTYPES
from fp8ext._quant.granularity import TENSOR, Block

_SCALE_SUFFIXES = "_scale_inv", "_scale"  # the same numbers
# Scales for activations, which stay in high precision here, and for training.
_NOT_NEEDED = ("input_scale", "activation_scale", "input_scale_ub", "k_scale", "v_scale", STATE_KEY)


class Stored(NamedTuple):
    """A tensor in a file, with its scales if it is FP8."""

    info: TensorInfo
    scales: TensorInfo | None = None
    block: Block = TENSOR

    def read(self) -> Value:
        data = self.info.read()
        if self.scales is None:
            return data
        scales = self.scales.read().float()
        if data.dim() == 2:
            return Fp8Weight(data, scales, self.block)
        return [Fp8Weight(*pair, self.block) for pair in zip(data, scales)]


class Source(NamedTuple):
    """Tensors of the files that together give one or more of the model's."""

    conversion: Conversion
    stored: Sequence[Stored]
    targets: dict[str, Sequence[Slot]]

    @property
    def is_fp8(self) -> bool:
        return all(stored.scales for stored in self.stored)

    def read(self) -> dict[str, Value]:
        return self.conversion.carry([stored.read() for stored in self.stored])


def match(
    folder: Path, model: nn.Module, infos: Mapping[str, TensorInfo], transforms: Sequence[Any]
) -> tuple[list[Source], list[Sequence[Slot]]]:
    """Return where the model's tensors are, and those that transformers never saves."""
    all_slots, known = tensor_slots(model), configured_block(folder)
    by_name = {slot.name: slots for slots in all_slots for slot in slots}
    scales = dict(_scales_by_weight(infos, by_name))
    taken = {info.name for own in scales.values() for info in own}
    names = [name for name in infos if name not in taken]
    sources, unused = [], []
    first: dict[int, tuple[Source, str]] = {}  # for each of the model's tensors
    for conversion in conversions.to_model(model, transforms, names, by_name):
        if conversion.target not in by_name:
            unused += [name for name in conversion.names if not name.endswith(_NOT_NEEDED)]
            continue
        slot, own = by_name[conversion.target][0], [infos[name] for name in conversion.names]
        stored = [_checked(info, scales.get(info.name, ()), slot, known) for info in own]
        source = Source(conversion, stored, {})
        for name in _checked_targets(conversion, own, by_name):
            earlier, other = first.setdefault(id(by_name[name]), (source, name))
            if earlier is source:
                source.targets[name] = by_name[name]
            else:
                _check_tie(folder, (earlier, other), (source, name))
        sources += [source] if source.targets else []
    absent: list[Sequence[Slot]] = [slots for slots in all_slots if id(slots) not in first]
    if missing := [slots[0].name for slots in absent if slots[0].name not in never_saved(model)]:
        raise ValueError(f"{folder} lacks what the model needs: {first_few(missing)}")
    _check_buffers(model, all_slots)
    if unused:
        warnings.warn(f"the model has no place for {first_few(unused)} of {folder}", stacklevel=3)
    return sources, absent


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _scales_by_weight(
    infos: Mapping[str, TensorInfo], in_model: Collection[str]
) -> Iterator[tuple[str, list[TensorInfo]]]:
    for name, info in infos.items():
        if info.kind in (E4M3, "U8") or name.endswith("weight"):
            keys = (name + suffix for suffix in _SCALE_SUFFIXES)
            yield name, [infos[key] for key in keys if key in infos and key not in in_model]


def _checked(
    info: TensorInfo, scales: Sequence[TensorInfo], slot: Slot, known: Block | None
) -> Stored:
    is_float = slot.tensor.is_floating_point() or slot.is_fp8
    if not scales and info.kind != E4M3 and (info.dtype.is_floating_point or not is_float):
        return Stored(info)
    where, key = f"{info.path}: {info.name}", info.name.rpartition(".")[2]
    if info.kind not in (E4M3, "U8") or len(info.shape) not in (2, 3):
        raise ValueError(f"{where} is {info.kind} of shape {info.shape}, and no E4M3 matrix")
    if not scales or scales[0].dtype not in DTYPES:
        raise ValueError(f"{where} has no {key}_scale_inv or {key}_scale in 16 or 32 bits")
    stack, grid = info.shape[:-2], scales[0].shape
    try:
        if grid[: len(stack)] != stack:
            raise ValueError(f"scales of shape {grid} are not those of {stack[0]} experts")
        block = weight_only.block_for(info.shape[-2:], grid[len(stack) :], known)
        weight_only.check_scales(scales[0].read(), scales[0].name)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    return Stored(info, scales[0], block)


def _checked_targets(
    conversion: Conversion, infos: Sequence[TensorInfo], by_name: Mapping[str, Sequence[Slot]]
) -> list[str]:
    """Return the names of the model's tensors that these give."""
    given = f"{infos[0].path}: {first_few(conversion.names)}"
    try:
        shapes = conversion.shapes(info.shape for info in infos)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{given} cannot be made into {conversion.target}: {error}") from None
    found = [name for name in shapes if name in by_name]
    for name in found:
        if shapes[name] != (wanted := by_name[name][0].shape):
            verb = f"would make {name}" if conversion.converter else "is"
            raise ValueError(f"{given} {verb} {shapes[name]}, but the model has {wanted}")
    return found


def _check_tie(folder: Path, *places: tuple[Source, str]) -> None:
    values = [grids.dequantized(source.read()[name]) for source, name in places]
    if values[0].dtype != values[1].dtype or not torch.equal(*values):
        names = " and ".join(source.conversion.names[0] for source, _ in places)
        raise ValueError(
            f"{folder} has different values for {names}, which the model ties. Untie them, as "
            "with tie_word_embeddings in config.json."
        )


def _check_buffers(model: nn.Module, all_slots: Sequence[Sequence[Slot]]) -> None:
    listed = {id(slots[0].tensor) for slots in all_slots}
    listed |= {id(own._buffers[key]) for own in model.modules() for key in scale_keys(own)}
    if unset := [name for name, x in model.named_buffers() if x.is_meta and id(x) not in listed]:
        raise ValueError(
            f"{first_few(unset)} would stay on the meta device, since no checkpoint has them. "
            "Leave the model out, or give it real buffers."
        )
