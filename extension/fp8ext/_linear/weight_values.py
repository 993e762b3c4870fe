"""What other code finds as the `weight` of a layer that has only FP8 data: its values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor
from torch.utils._pytree import tree_map

from fp8ext._native import compat

_ALIASES = {"data", "detach"}  # that autograd does not count as views


def refuse_write(layer: str) -> NoReturn:
    raise RuntimeError(
        f"the weight of {layer} is stored as FP8, and cannot be changed, trained or merged into. "
        "Call fp8ext.revert(model) first, and convert again afterwards."
    )


class WeightValues(Tensor):
    """A dequantized copy of a weight. It and its views refuse writes, which would be lost.

    It has real memory, since C++ extensions and `parameter.data = ...` bypass a subclass's hooks.
    """

    _plain: Tensor  # no inference tensor, so that writes are counted
    _layer: str

    @staticmethod
    def __new__(cls: Any, plain: Tensor, layer: str) -> Any:
        self = Tensor._make_subclass(cls, plain)
        self._plain, self._layer = plain, layer
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain.clone()

    def data_ptr(self) -> NoReturn:
        raise RuntimeError(
            f"the weight of {self._layer} is stored as FP8, so its values have no lasting address. "
            "Keep a weight.clone(), or leave the layer out with convert's filter."
        )

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        read: list[tuple[WeightValues, object]] = []
        name = getattr(function, "__name__", "")
        gives_alias = (function.__self__.__name__ if name == "__get__" else name) in _ALIASES

        def plain(x: object) -> object:
            if not isinstance(x, WeightValues):
                return x
            read.append((x, _write_marks(x._plain)))
            return x._plain

        def read_only(x: object) -> object:
            for values, _ in read:
                if type(x) is Tensor and (gives_alias or _base(x) is _base(values._plain)):
                    return WeightValues(x, values._layer)
            return x

        result = function(*tree_map(plain, args), **tree_map(plain, kwargs or {}))
        for values, before in read:
            if _write_marks(values._plain) != before:
                refuse_write(values._layer)
        if type(result) in (tuple, list):
            return type(result)(map(read_only, result))
        return read_only(result)


def _write_marks(x: Tensor) -> object:
    return compat.version_of(x), x.data_ptr(), x.requires_grad


def _base(x: Tensor) -> Tensor:
    return x if x._base is None else x._base
