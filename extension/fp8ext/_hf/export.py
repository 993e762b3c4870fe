"""The tensors of an export, under the names and in the shapes that transformers writes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from fp8ext._hf import conversions, grids, safetensors
from fp8ext._hf.conversions import Conversion
from fp8ext._hf.formats import Contents, Format
from fp8ext._hf.grids import Value
from fp8ext._hf.slots import Slot, scale_keys, uncompiled
from fp8ext._linear.weight_only import Fp8Weight, check_scales

Tensors = dict[str, tuple[Tensor, bool]]  # each with whether it is E4M3 data


class Export:
    """Finds the FP8 matrices at once, and makes the other tensors only as they are written."""

    def __init__(self, model: nn.Module, slots: Sequence[Slot]) -> None:
        self._model, self._slots = model, {slot.name: slot for slot in slots}
        for slot in slots:
            for key in scale_keys(slot.module) if slot.is_fp8 else ():
                check_scales(getattr(slot.module, key), slot.name.removesuffix(slot.key) + key)
        found = conversions.to_files(model, conversions.for_saving(model), list(self._slots))
        self._steps = [(step, self._fp8_matrices(step)) for step in found]
        is_changed = any(step.converter or step.names != [step.target] for step in found)
        self.version = safetensors.CONVERTED_NAMES if is_changed else safetensors.OWN_NAMES
        self.dequantized = [
            slot.name
            for step, fp8 in self._steps
            if not fp8
            for slot in self._of(step)
            if slot.is_fp8
        ]
        if not any(fp8 for _, fp8 in self._steps):
            raise ValueError(
                f"no reader would take {self.dequantized[0]} or another weight of this model as "
                "FP8. Save its state_dict, or revert it and use its own save_pretrained."
            )

    def contents(self) -> Contents:
        kept = [(slot, step) for step, fp8 in self._steps if fp8 for slot in self._of(step)]
        modules = {_module_name(slot.name): slot.module for slot, _ in kept}
        weights = {name: weight for _, fp8 in self._steps for name, weight in fp8.items()}
        stored = {id(module) for module in modules.values()}
        left_alone = [
            uncompiled(name)
            for name, module in self._model.named_modules(remove_duplicate=False)
            if id(module) not in stored and (_has_matrices(module) or name.endswith(".experts"))
        ]
        for step, fp8 in self._steps:
            if not fp8 and any(
                len(s.shape) > 1 and _has_matrices(s.module) for s in self._of(step)
            ):
                left_alone += map(_module_name, self._shapes(step))
        # A reader would also leave alone all that lies within a listed module.
        around = {name[:at] for name in (*modules, *weights) for at in _dots(name)}
        listed = [name for name in dict.fromkeys(left_alone) if name and name not in around]
        is_rearranged = any(step.converter and not slot.projection for slot, step in kept)
        return Contents(self._model, list(weights.values()), modules, listed, is_rearranged)

    def tensors(self, form: Format) -> Iterator[Tensors]:
        """Yield groups that belong in one file."""
        for step, fp8 in self._steps:
            for name, weight in fp8.items():
                yield {name: (weight.data, True), name + form.suffix: (form.scales(weight), False)}
            if not fp8:
                for name, tensor in step.apply(map(_values, self._of(step))).items():
                    yield {name: (tensor, False)}

    def _of(self, step: Conversion) -> list[Slot]:
        return [self._slots[name] for name in step.names]

    def _shapes(self, step: Conversion) -> dict[str, tuple[int, ...]]:
        return step.shapes(slot.shape for slot in self._of(step))

    def _fp8_matrices(self, step: Conversion) -> dict[str, Fp8Weight]:
        """Return the step's results, if readers take each of them as FP8. Else return none."""
        slots = self._of(step)
        if not all(slot.is_fp8 for slot in slots):
            return {}
        shapes = self._shapes(step)
        patterns = step.converter.target_patterns if step.converter else ()
        if {*map(len, shapes.values())} != {2} or not all(map(_takes_scales, [*shapes, *patterns])):
            return {}
        projection = slots[0].projection
        if projection and len(slots) == 1 and (parts := step.expert_parts(projection)):
            experts = range(projection.experts)
            return dict(
                zip(shapes, (_matrix(slots[0], n, part) for part in parts for n in experts))
            )
        results = step.carry([_stored(slot) for slot in slots])
        return {name: grids.matrices_of(value)[0] for name, value in results.items()}


def _matrix(slot: Slot, expert: int, part: int | None) -> Fp8Weight:
    module: Any = slot.module
    matrix = module.get_matrix(slot.key, expert, part)
    return Fp8Weight(matrix._data, matrix.scale_inv, matrix._block)


def _stored(slot: Slot) -> Value:
    """Return an FP8 weight, laid out as its values are."""
    module: Any = slot.module
    if projection := slot.projection:
        matrices = [_matrix(slot, expert, None) for expert in range(projection.experts)]
        return [matrix.t() for matrix in matrices] if projection.is_transposed else matrices
    weight: Fp8Weight = module._fp8_weight()
    return weight


def _values(slot: Slot) -> Tensor:
    module: Any = slot.module
    return grids.dequantized(_stored(slot), module._fp8_dtype) if slot.is_fp8 else slot.tensor


def _takes_scales(name: str) -> bool:
    """Return whether transformers finds the scales of a tensor with this name or pattern."""
    *path, key = name.rstrip("$").split(".")
    return key == "weight" and not any(part.endswith("weight") for part in path)


def _has_matrices(module: nn.Module) -> bool:
    """Return whether a reader might expect it to be FP8, as a linear layer or as experts."""
    own = module.parameters(recurse=False)
    return not isinstance(module, nn.Embedding) and any(x.dim() > 1 for x in own)


def _module_name(name: str) -> str:
    return name.rpartition(".")[0]


def _dots(name: str) -> list[int]:
    return [at for at, letter in enumerate(name) if letter == "."]
