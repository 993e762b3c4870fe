"""The conversions by which transformers renames, joins and splits tensors as it loads and saves.

They are its own objects, so every model that it knows is covered. Other models have none.
"""

from __future__ import annotations

import copy
import importlib
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8ext._experts.interface import Projection
from fp8ext._hf import grids
from fp8ext._hf.grids import Value

_LOADING = "transformers.core_model_loading"  # from transformers 5


class Conversion(NamedTuple):
    """Some named tensors, and what becomes of them."""

    target: str  # the first result's name
    names: list[str]
    converter: Any  # None for one tensor that is at most renamed
    patterns: list[str]  # of the converter, that each name matched
    renamings: Sequence[Any]  # of the results
    model: Any

    def apply(self, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return dict(zip([self.target], tensors))
        converter = copy.deepcopy(self.converter)
        for name, pattern, tensor in zip(self.names, self.patterns, tensors):
            converter.add_tensor(self.target, name, pattern, tensor)
        results = converter.convert(self.target, model=self.model, config=self.model.config)
        results = results[0] if isinstance(results, tuple) else results  # as in transformers 5.0
        return {
            _renamed(name, self.renamings): result[0] if isinstance(result, list) else result
            for name, result in results.items()
        }

    def shapes(self, given: Iterable[Sequence[int]]) -> dict[str, tuple[int, ...]]:
        """Return the shape of each result, in their order."""
        results = self.apply(torch.empty(shape, device="meta") for shape in given)
        return {name: tuple(result.shape) for name, result in results.items()}

    def carry(self, values: Sequence[Value]) -> dict[str, Value]:
        """Apply it so that FP8 data keeps its bytes, unless it is joined with plain values."""
        if self.converter is None:
            return {self.target: values[0]}
        if not all(map(grids.matrices_of, values)):
            return dict(self.apply(map(grids.dequantized, values)))
        # A converter only moves elements, so each one's scale can go the same way.
        data, scales = map(self.apply, zip(*map(grids.by_element, values)))
        return {name: grids.from_elements(data[name], scales[name]) for name in data}

    def expert_parts(self, projection: Projection | None) -> Sequence[int | None]:
        """Return the parts of `projection` of which the files hold a matrix for each expert.

        It is empty unless the conversion does no more than stack and join those, or the reverse.
        """
        if projection is None or projection.is_transposed or self.converter is None:
            return ()
        steps = {(type(op).__name__, getattr(op, "dim", None)) for op in self.converter.operations}
        if steps in ({("MergeModulelist", 0)}, {("SplitModulelist", 0)}):
            return (None,)
        joined = (
            {("MergeModulelist", 0), ("Concatenate", 1)},
            {("SplitModulelist", 0), ("Chunk", 1)},
        )
        has_halves = projection.parts == 2 and not projection.is_interleaved
        return (0, 1) if has_halves and steps in joined else ()


def for_loading(model: nn.Module) -> list[Any]:
    if not _has_transforms(model):
        return []
    mappings = importlib.import_module("transformers.conversion_mapping")
    return list(mappings.get_model_conversion_mapping(model))


def for_saving(model: nn.Module) -> list[Any]:
    """Return the reverse of those that loaded the model unquantized, or of those for its kind."""
    if not _has_transforms(model):
        return []
    transforms = getattr(model, "_weight_conversions", None)
    operations = (op for one in transforms or () for op in getattr(one, "operations", ()))
    if transforms is None or any(hasattr(op, "hf_quantizer") for op in operations):
        mappings = importlib.import_module("transformers.conversion_mapping")
        optional = getattr(sys.modules[_LOADING], "PrefixChange", ())  # only some folders need it
        found = mappings.get_model_conversion_mapping(model, add_legacy=False)
        transforms = [transform for transform in found if not isinstance(transform, optional)]
    return [transform.reverse_transform() for transform in reversed(transforms)]


def remember(model: Any, transforms: Sequence[Any]) -> None:
    """Have the model saved under the names that it was loaded from, as transformers does.

    Its first releases of 5 cannot tell which were used, and then save by the model's kind.
    """
    if used := [one for one in transforms if hasattr(one, "was_used") and one.was_used()]:
        model._weight_conversions = used


def to_model(
    model: nn.Module, transforms: Sequence[Any], names: Iterable[str], wanted: Collection[str]
) -> list[Conversion]:
    """Group the `names` of a folder's tensors. Those for a model have a target among `wanted`."""
    renamings, converters = _by_kind(transforms)
    prefix = f"{getattr(model, 'base_model_prefix', '')}."  # which a model without a head lacks

    def placed(name: str) -> str | None:
        tried = name, prefix + name, name.removeprefix(prefix)
        return next((candidate for candidate in tried if candidate in wanted), None)

    found: list[Conversion] = []
    by_target: dict[str, Conversion] = {}
    for name in _in_order(names, transforms):
        target, converter, pattern = _matched(_renamed(name, renamings), converters)
        if not placed(target):
            target, converter = name, None
        one = Conversion(placed(target) or name, [name], converter, [pattern], (), model)
        _add(one, found, by_target)
    return found


def to_files(model: nn.Module, transforms: Sequence[Any], names: Sequence[str]) -> list[Conversion]:
    """Group the `names` of a model's tensors."""
    renamings, converters = _by_kind(transforms)
    found: list[Conversion] = []
    by_target: dict[str, Conversion] = {}
    for name in _in_order(names, transforms):
        target, converter, pattern = _matched(name, converters)
        target = target if converter else _renamed(name, renamings)
        _add(Conversion(target, [name], converter, [pattern], renamings, model), found, by_target)
    return found


def _add(one: Conversion, found: list[Conversion], by_target: dict[str, Conversion]) -> None:
    first = by_target.setdefault(one.target, one) if one.converter else one
    if first is one:
        found.append(one)
    else:
        first.names.extend(one.names)
        first.patterns.extend(one.patterns)


def _has_transforms(model: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(model, base) and _LOADING in sys.modules


def _by_kind(transforms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return the renamings and the converters."""
    converters = [transform for transform in transforms if hasattr(transform, "operations")]
    return [transform for transform in transforms if transform not in converters], converters


def _in_order(names: Iterable[str], transforms: Sequence[Any]) -> Iterable[str]:
    """Sort them as transformers does, so that expert 2 comes before expert 10."""
    return sorted(names, key=sys.modules[_LOADING].dot_natural_key) if transforms else names


def _renamed(name: str, renamings: Sequence[Any]) -> str:
    for renaming in renamings:
        name = renaming.rename_source_key(name)[0]
    return name


def _matched(name: str, converters: Sequence[Any]) -> tuple[str, Any, str]:
    """Return the first result's name, the first converter that takes `name`, and its pattern."""
    for converter in converters:
        target, pattern = converter.rename_source_key(name)
        if pattern is not None:
            return target, converter, pattern
    return name, None, ""
