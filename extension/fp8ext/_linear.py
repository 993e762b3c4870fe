"""The FP8 layer, and the classes that converted layers take on."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from fp8ext import _compat
from fp8ext._cast import DTYPES
from fp8ext._engine import Engine
from fp8ext._function import linear
from fp8ext._recipe import Recipe, checked_recipe
from fp8ext._weight_cache import version_of

STATE_KEY = "fp8_state"


class Fp8Layer(nn.Module):
    """What a layer gains by conversion. Its own class stays among its bases."""

    weight: torch.Tensor
    bias: nn.Parameter
    _fp8: Engine
    _fp8_original: type[nn.Module]

    @property
    def recipe(self) -> Recipe:
        return self._fp8.recipe

    @property
    def fp8_state(self) -> torch.Tensor:
        """Under delayed scaling. It is no buffer, which .half() would round and DDP broadcast."""
        if self._fp8.state is None:
            raise AttributeError(STATE_KEY)
        return self._fp8.state

    @fp8_state.setter
    def fp8_state(self, saved: torch.Tensor) -> None:
        self._fp8.load(saved)
        self._fp8.invalidate()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        engine, weight = self._fp8, self.weight
        features = weight.shape[engine.in_axis]
        _check(input, weight, features)
        if input.device.type == "meta":
            return nn.functional.linear(input, weight if engine.in_axis else weight.t(), self.bias)
        dtype = _compat.autocast_dtype(input.device)
        if dtype is None and input.dtype != weight.dtype:
            raise TypeError(
                f"the input is {input.dtype}, but the weight is {weight.dtype}. "
                "Cast one of them, or use torch.autocast."
            )
        leading = list(input.shape[:-1])
        tokens = input.reshape(math.prod(leading), features)
        out = linear(engine, tokens, weight, self.bias, dtype or input.dtype)
        return out if len(leading) == 1 else out.view(*leading, out.shape[1])

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"fp8={self.recipe.scaling}"]))

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._fp8.move_to(self.weight.device)
        self._fp8.invalidate()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._fp8.follow_merges()
        if self._fp8.state is not None:
            destination[prefix + STATE_KEY] = self._fp8.state.detach()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved, errors = state_dict.pop(prefix + STATE_KEY, None), rest[-1]  # from torch's own copy
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._fp8.move_to(self.weight.device)
        self._fp8.invalidate()
        # Another weight needs another history, but loading only an adapter or a bias does not.
        if saved is not None or prefix + "weight" in state_dict:
            self._fp8.known_version = version_of(self.weight)
            try:
                self._fp8.load(saved)
            except ValueError as error:
                errors.append(f"{prefix}{STATE_KEY}: {error}")

    def _replicate_for_data_parallel(self) -> Any:
        if self._fp8.is_stateful:
            raise RuntimeError(
                "nn.DataParallel makes new replicas for every batch, so they cannot keep delayed "
                "scales or cached weights. Use DistributedDataParallel."
            )
        replica = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        replica._fp8 = Engine(self.recipe, self._fp8.in_axis)
        return replica

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "weight" in self._parameters:
            self._fp8.known_version = version_of(self.weight)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot name a class that was made at run time, so it gets the original one."""
        reduced = super().__reduce_ex__(protocol)
        is_made = type(self) is fp8_class(self._fp8_original) and type(self) is not Linear
        return (_blank, (self._fp8_original,), *reduced[2:]) if is_made else reduced


class Linear(Fp8Layer, nn.Linear):
    """`nn.Linear` with all three matrix products on FP8 operands."""

    _fp8_original = nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | None = None,
    ) -> None:
        recipe = checked_recipe(recipe)
        super().__init__(in_features, out_features, bias, device=device, dtype=dtype)
        self._fp8 = Engine(recipe, in_axis=1)
        self._fp8.move_to(self.weight.device)


_CLASSES: dict[type[nn.Module], type[Fp8Layer]] = {nn.Linear: Linear}


def fp8_class(original: type[nn.Module]) -> type[Fp8Layer]:
    if original not in _CLASSES:
        members = {"_fp8_original": original, "__module__": __name__}
        _CLASSES[original] = type(original.__name__, (Fp8Layer, original), members)
    return _CLASSES[original]


def _blank(original: type[nn.Module]) -> Fp8Layer:
    return object.__new__(fp8_class(original))


def _check(x: torch.Tensor, weight: torch.Tensor, features: int) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(x).__name__}")
    for name, dtype in (("input", x.dtype), ("weight", weight.dtype)):
        if dtype not in DTYPES:
            raise TypeError(f"the {name} must be float32, float16 or bfloat16, not {dtype}")
    if x.layout != torch.strided or getattr(x, "is_nested", False):
        raise TypeError("the input must be a dense tensor, not a sparse or nested one")
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(
            f"the input's shape is {tuple(x.shape)}, but the layer takes {features} features"
        )
    if x.device != weight.device:
        raise ValueError(f"the input is on {x.device}, but the weight is on {weight.device}")
    if x.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"fp8ext runs on the CPU and on CUDA devices, not on {x.device}")
