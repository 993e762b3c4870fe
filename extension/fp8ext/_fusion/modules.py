"""The mixin of fused modules, and what each kind of them computes. Pickles hold these fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8ext._distributed import dtensors
from fp8ext._distributed.fsdp import is_sharded
from fp8ext._fusion import functions
from fp8ext._fusion.functions import Gating
from fp8ext._linear.converted import Converted
from fp8ext._linear.shared_cast import Consumer
from fp8ext._native import compat
from fp8ext._quant.casts import DTYPES

_PLAIN = Tensor, nn.Parameter
_GLOBALS = nn.modules.module
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


@dataclasses.dataclass(frozen=True)
class Norm:
    centered: bool
    eps: float
    weight: str | None  # the name of the parameter, as is `bias`
    bias: str | None
    weight_offset: float
    size: int | None  # None for any

    def __str__(self) -> str:
        return "LayerNorm" if self.centered else "RMSNorm"

    def run(self, module: Fused, x: Tensor, original: Callable[[Tensor], Tensor]) -> Tensor:
        weight: Any = None if self.weight is None else getattr(module, self.weight)
        bias = None if self.bias is None else getattr(module, self.bias)
        if type(x) in _PLAIN:
            fits = self._fits(x, weight, bias)
            return self._normalize(module, original, x, weight, bias) if fits else original(x)
        own = dtensors.local_tokens(x, weight, bias)  # under sequence parallelism
        if own is None or not _is_plain(own[0]) or not self._fits(*own):
            return original(x)
        part = self._normalize(module, lambda row: original(dtensors.replicated(row, x)), *own)
        out: Tensor = dtensors.with_part(part, x)
        return out

    def _fits(self, x: Tensor, weight: Any, bias: Tensor | None) -> bool:
        return (
            (self.size is None or x.shape[-1] == self.size)
            and (self.weight is None or _is_like(weight, x.device, None, x.shape[-1:]))
            and (self.bias is None or _is_like(bias, x.device, weight.dtype, weight.shape))
        )

    def _normalize(
        self,
        module: Fused,
        original: Callable[[Tensor], Tensor],
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        if compat.is_compiling():
            dtype = _result_dtype(original, x)
        else:
            key = x.dtype, getattr(weight, "dtype", None), x.is_cuda, compat.autocast_dtype(x)
            if key not in module._fp8_dtypes:
                module._fp8_dtypes[key] = _result_dtype(original, x)
            dtype = module._fp8_dtypes[key]
        options = self.weight_offset, self.eps, self.centered, dtype
        return functions.norm(x, weight, bias, module._fp8_consumer, *options)


@dataclasses.dataclass(frozen=True)
class Activation:
    function: str

    def __str__(self) -> str:
        return self.function

    def run(self, module: Fused, x: Tensor, original: Callable[[Tensor], Tensor]) -> Tensor:
        # An image with its channels last must keep that layout.
        if type(x) not in _PLAIN or not x.is_contiguous():
            return original(x)
        return functions.activation(x, None, module._fp8_consumer, self.function, int(Gating.PLAIN))


@dataclasses.dataclass(frozen=True)
class GatedMlp:
    """`down(function(gate(x)) * up(x))`, where one layer may give both halves."""

    function: str
    inputs: tuple[str, ...]  # the layers that take x, in the order of their calls
    is_gate_first: bool
    down: str

    def __str__(self) -> str:
        return f"gated {self.function}"

    def run(self, module: Fused, x: Tensor, original: Callable[[Tensor], Tensor]) -> Tensor:
        parts = [getattr(module, name)(x) for name in self.inputs]
        if len(parts) == 1:
            gate, up = parts[0], None
            gating = Gating.GATE_FIRST if self.is_gate_first else Gating.UP_FIRST
        else:
            gate, up = parts if self.is_gate_first else parts[::-1]
            gating = Gating.SEPARATE
        if _is_plain(gate) and (up is None or _is_like(up, gate.device, gate.dtype, gate.shape)):
            hidden = functions.activation(
                gate, up, module._fp8_consumer, self.function, int(gating)
            )
        else:  # such as the DTensors of tensor parallelism. The layers must not run twice.
            if up is None:
                gate, up = gate.chunk(2, -1)[:: 1 if self.is_gate_first else -1]
            hidden = functions.IN_TORCH[self.function](gate) * up
        out: Tensor = getattr(module, self.down)(hidden)
        return out


@dataclasses.dataclass(frozen=True)
class Fusion:
    """What a module was found to compute, and the conditions under which it was."""

    kind: Norm | Activation | GatedMlp
    dims: tuple[int, ...]  # of the input
    dtypes: tuple[torch.dtype, ...]
    bypassed: tuple[tuple[str, str], ...]  # the children that are not called, with their classes
    settings: tuple[tuple[str, str, object], ...]  # a child's name or "", an attribute, its value

    def why_outdated(self, module: nn.Module) -> str | None:
        """Return why the module must run its own forward now, or None."""
        for name, kind in self.bypassed:
            child = getattr(module, name, None)
            if type(child).__name__ != kind:
                return f"its {name} was replaced after convert"
            for hooks in _HOOKS:
                if getattr(child, hooks, None) or getattr(_GLOBALS, f"_global{hooks}", None):
                    return f"its {name} has hooks"
            if "forward" in child.__dict__:
                return f"the forward of its {name} is overridden"
        for name, attribute, value in self.settings:
            now = getattr(getattr(module, name) if name else module, attribute, None)
            if isinstance(now, Tensor) or now != value:
                return f"its {f'{name}.{attribute}'.lstrip('.')} was changed after convert"
        return None


class Fused(Converted):
    """The mixin that runs a module in fp8ext's kernels. Unusual calls go to its own forward."""

    _fp8_fusion: Fusion | None
    _fp8_consumer: Consumer
    _fp8_dtypes: dict[object, torch.dtype]  # of a norm's result

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fusion, original = self._fp8_fusion, super().forward
        if fusion is None or kwargs or len(args) != 1 or not _is_input(args[0]):
            return original(*args, **kwargs)
        x: Tensor = args[0]
        is_mlp = isinstance(fusion.kind, GatedMlp)  # whose layers give autocast's type
        dtype = (compat.autocast_dtype(x) if is_mlp else None) or x.dtype
        was_checked = x.dim() in fusion.dims and dtype in fusion.dtypes
        if not was_checked or fusion.why_outdated(self) or _is_transformed():
            return original(x)
        has_hooks = self._forward_hooks and not is_mlp
        if not compat.is_compiling() and (
            has_hooks or _GLOBALS._global_forward_hooks or _GLOBALS._global_forward_pre_hooks
        ):
            self._fp8_consumer.passes = None  # no cast, since a hook may write to the result unseen
        return fusion.kind.run(self, x, original)

    def extra_repr(self) -> str:
        own = f"fused={self._fp8_fusion.kind}" if self._fp8_fusion else ""
        return ", ".join(filter(None, [super().extra_repr(), own]))


def _is_transformed() -> bool:
    return not compat.is_compiling() and (compat.is_transformed() or compat.is_in_forward_ad())


def _is_plain(x: Any) -> bool:
    """Return whether `x` is a tensor that the kernels take."""
    return (
        type(x) in _PLAIN
        and x.dtype in DTYPES
        and compat.is_dense(x)
        and (x.is_cuda or x.device.type == "cpu")
        and x.numel() > 0
    )


def _is_input(x: Any) -> bool:
    return _is_plain(x) or (is_sharded(x) and x.dtype in DTYPES)


def _is_like(x: Any, device: torch.device, dtype: torch.dtype | None, shape: object) -> bool:
    return _is_plain(x) and x.device == device and x.shape == shape and dtype in (None, x.dtype)


def _result_dtype(original: Callable[[Tensor], Tensor], x: Tensor) -> torch.dtype:
    """Ask the norm itself, on one row: each has its own rule for mixed types and autocast."""
    with torch.no_grad():
        return original(x.detach()[(slice(1),) * (x.dim() - 1)]).dtype
