"""An all-gather that has not run yet, so that an FP8 layer can quantize before it gathers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fp8ext._native import compat

_aten = torch.ops.aten


class Gather(NamedTuple):
    """The all-gather of equal parts along one dimension."""

    dim: int
    ranks: int
    group_name: str


class _Results:
    """What the aliases of one `DeferredGather` have gathered so far."""

    def __init__(self, part: Tensor) -> None:
        self.version = compat.version_of(part)
        self.whole: Tensor | None = None
        self.casts: dict[Hashable, Any] = {}


class DeferredGather(Tensor):
    """Passes for a whole tensor, and holds this rank's `part` of it.

    An FP8 layer takes the part. Any other use gathers the values, once, as torch would have.
    """

    part: Tensor
    gather_spec: Gather
    results: _Results

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, part: Tensor, spec: Gather, results: _Results | None = None) -> Any:
        shape = list(part.shape)
        shape[spec.dim] *= spec.ranks
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=part.dtype, device=part.device)
        self.part, self.gather_spec, self.results = part, spec, results or _Results(part)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredGather(shape={tuple(self.shape)}, part={self.part})"

    def __tensor_flatten__(self) -> tuple[list[str], Gather]:
        return ["part"], self.gather_spec

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], spec: Gather, *_: Any) -> Any:
        return DeferredGather(inner["part"], spec)

    def __coerce_same_metadata_as_tangent__(self, _: Any, kind: type | None = None) -> Any:
        return self.whole() if kind is Tensor else None

    def unchanged_part(self) -> Tensor:
        if compat.version_of(self.part) != self.results.version:
            raise RuntimeError(
                "a sequence-parallel activation was changed in place before its FP8 layers had "
                "gathered it. Change a clone instead."
            )
        return self.part

    def whole(self) -> Tensor:
        """Return the values in their own precision. All ranks call it."""
        if self.results.whole is None:
            dim, ranks, group_name = self.gather_spec
            functional = torch.ops._c10d_functional
            part = self.unchanged_part().contiguous()
            parts = functional.wait_tensor(
                functional.all_gather_into_tensor(part, ranks, group_name)
            )
            self.results.whole = torch.cat(parts.chunk(ranks), dim) if dim else parts
        return self.results.whole

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        first = args[0]
        if isinstance(first, cls) and first.results.whole is None:
            is_view = op is _aten.view.default and tuple(args[1]) == first.shape
            # AOTAutograd expects a gradient like the detached output, and the gradient is plain.
            is_detach = op is _aten.detach.default and (
                type(first.part) is Tensor or not compat.is_guessing_a_gradient()
            )
            if is_view or is_detach or op is _aten.alias.default:
                return cls(first.part, first.gather_spec, first.results)
        return op(*tree_map(whole_of, args), **tree_map(whole_of, kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.whole().clone()

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, **options: Any) -> Any:
        return self.whole().numpy(**options)

    def data_ptr(self) -> int:
        return self.whole().data_ptr()


def whole_of(x: Any) -> Any:
    return x.whole() if isinstance(x, DeferredGather) else x
