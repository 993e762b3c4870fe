"""The amax histories in a folder that transformers saved for a model with delayed scaling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fp8ext._hf import conversions
from fp8ext._hf.safetensors import TensorInfo
from fp8ext._hf.slots import uncompiled
from fp8ext._linear.module import STATE_KEY, Fp8Module, state_key
from fp8ext._scaling import amax_history

Histories = dict[tuple[Fp8Module, str], Tensor]  # by the module and the name of its weight


def read(model: nn.Module, infos: Mapping[str, TensorInfo], transforms: Sequence[Any]) -> Histories:
    """Return those that the model has a place for, and raise unless they fit."""
    places = {
        uncompiled(f"{name}.{state_key(key)}".lstrip(".")): (module, key)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Fp8Module)
        for key, passes in module._fp8_passes().items()
        if passes.scaling.history is not None
    }
    names = [name for name in infos if name.endswith(STATE_KEY)]
    found: Histories = {}
    for conversion in conversions.to_model(model, transforms, names, places):
        if conversion.target in places and conversion.converter is None:
            (module, key), info = places[conversion.target], infos[conversion.names[0]]
            state = module._fp8_passes()[key].scaling
            try:
                found[module, key] = amax_history.restored(info.read(), state.recipe, state.stack)
            except ValueError as error:
                raise ValueError(f"{info.path}: {info.name}: {error}") from None
    return found


def load(model: nn.Module, found: Histories) -> None:
    """Give each weight that trains in FP8 its history. Any other was of the weight before."""
    for module in Fp8Module.all_in(model):
        module._follow_weights()
        for key, passes in module._fp8_passes().items():
            passes.scaling.bind_history_to(getattr(module, key))
            passes.load_history(found.get((module, key)))
