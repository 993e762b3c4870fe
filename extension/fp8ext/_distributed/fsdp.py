"""FSDP2: a weight's shard is cast before the all-gather, so that FP8 goes over the wire.

The shard stays an ordinary tensor but for its two hooks. So optimizers run at their usual speed,
and state dicts hold nothing of fp8ext's. The gathered weight holds only the FP8 data.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map

from fp8ext._distributed import collectives
from fp8ext._distributed.collectives import ProcessGroup
from fp8ext._native import compat
from fp8ext._quant.casts import CastConfig, amax, cast
from fp8ext._quant.granularity import TENSOR
from fp8ext._quant.tensor import QuantizedTensor, decode
from fp8ext._scaling.state import ScalingState

_aten = torch.ops.aten
STILL_SHARDED = (
    "the weight of this FP8 layer is a DTensor that it cannot use. Under FSDP2, call the module "
    "that fully_shard was given. For tensor parallelism, use parallelize_module."
)


def is_sharded(weight: object) -> bool:
    """Return whether `weight` is a DTensor, without the seconds that importing it takes."""
    return isinstance(weight, Tensor) and hasattr(weight, "_local_tensor")


class Shard:
    """The amax and scales of a weight that FSDP2 has sharded. Only what all ranks do changes it."""

    def __init__(self, parameter: Any, *, all_gather: bool) -> None:
        self.mesh = mesh = parameter.device_mesh
        self.all_gather = all_gather
        self.groups = tuple(mesh.get_group(axis) for axis in range(mesh.ndim))
        if mesh.ndim > 1 and mesh.size() == dist.get_world_size():
            self.groups = (dist.group.WORLD,)
        self.known_version: int | None = None  # that the history describes; None for the next
        self.scales: QuantizedTensor | None = None  # of the FP8 data that was gathered last
        self.has_common_history = False
        self._covered: dict[Sequence[ProcessGroup], bool] = {self.groups: True}
        self.set_parameter(parameter)
        self.invalidate()

    def set_parameter(self, parameter: Any) -> None:
        self.parameter = parameter
        if self.all_gather:
            _with_hooks(parameter._local_tensor)

    @property
    def version(self) -> int:
        return compat.version_of(self.parameter)

    def invalidate(self) -> None:
        self._amax: tuple[Tensor, int] | None = None  # with the version that it is of
        self._scales: QuantizedTensor | None = None
        self._is_used = self._is_for_training = False  # the amax

    def can_reduce_over(self, groups: Sequence[ProcessGroup]) -> bool:
        """Return whether an all-reduce over `groups` can carry the weight's amax."""
        if groups not in self._covered:
            ranks = sorted(self.mesh.mesh.flatten().tolist())
            self._covered[groups] = sorted(collectives.global_ranks(groups[0])) == ranks
        return self.all_gather and self._covered[groups]

    def local_amax(self) -> Tensor:
        return amax(self.parameter._local_tensor)

    def set_amax(self, whole: Tensor, *, for_training: bool = False) -> None:
        """Take the whole weight's amax. One `for_training` was reduced ahead, as the step ended."""
        self.invalidate()
        self._amax = whole, self.version
        self._is_for_training = for_training

    def needs_amax(self, *, has_stepped: bool, training: bool) -> bool:
        """Return whether the amax must be reduced again.

        Nothing tells of a write through `.data`, so only the training passes of a step share one.
        """
        if self._amax is None or self._amax[1] != self.version:
            return True
        is_new = not (self._is_used or self._is_for_training)
        is_within_step = has_stepped and training and self._is_for_training
        return not (is_new or is_within_step or compat.is_in_backward())

    def quantize(
        self, x: Tensor, state: ScalingState, *, training: bool
    ) -> tuple[Tensor, QuantizedTensor]:
        """Return the FP8 data of the local part `x` under the whole weight's scale, and that."""
        assert self._amax is not None
        self._is_used, self._is_for_training = True, training
        if self.known_version is None:
            self.known_version = self.version
        if self._scales is None:
            # One number with the weight's amax gets the weight's scale, under any recipe.
            # Rounding keeps the order of numbers, so the amax may be rounded after the reduction.
            delayed = training and self.known_version == self.version
            config = (state.weight_configs if delayed else state.current_configs)[state.in_axis]
            self._scales = cast(self._amax[0].to(x.device, x.dtype), config)
        data = cast(x, CastConfig("e4m3", TENSOR, 0, False, self._scales.scale)).codes
        return data, self._scales


def _with_hooks(local: Tensor) -> Tensor:
    if type(local) is Tensor:
        local.__class__ = ShardedWeight
    return local


def _keeping_hooks(method: Callable[..., Tensor]) -> Any:
    @functools.wraps(method)
    def keep(*args: Any, **kwargs: Any) -> Tensor:
        return _with_hooks(method(*args, **kwargs))

    return keep


class ShardedWeight(Tensor):
    """The local part of a weight. Operations on it give plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    # With these, FSDP2 pads an uneven shard and moves an offloaded one.
    new_zeros = _keeping_hooks(Tensor.new_zeros)
    narrow = _keeping_hooks(Tensor.narrow)
    pin_memory = _keeping_hooks(Tensor.pin_memory)
    cpu = _keeping_hooks(Tensor.cpu)
    to = _keeping_hooks(Tensor.to)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _with_hooks(self.detach().clone())

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Sequence[int], module: Any, policy: Any
    ) -> tuple[tuple[Tensor], Any]:
        sent = self.detach().to(policy.param_dtype or self.dtype)
        state = module._fp8.scaling if hasattr(module, "_fp8") else None
        shard, scales = state and state.shard, None
        # Otherwise the layer was reverted, or tied to one that needs high precision.
        if state and shard and shard.all_gather:
            sent, scales = state.quantize_shard(sent, mesh, training=module.training)
        if missing := max(math.ceil(size[0] / mesh.size()) - len(sent), 0):
            sent = torch.cat([sent.view(len(sent), size[1]), sent.new_zeros(missing, size[1])])
        return (sent,), (size, shard, scales)

    def fsdp_post_all_gather(
        self, outputs: Sequence[Tensor], notes: Any, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[()]] | None:
        """Wrap the gathered data. FSDP2 reuses its memory, so later only the scale is new."""
        size, shard, scales = notes
        whole = outputs[0].view(-1)[: size.numel()].view(size)
        if scales is None:
            return (whole, ()) if out is None else None
        shard.scales = scales
        if whole.is_cuda:  # they were made on the stream that gathers
            for number in (scales.scale, scales.scale_inv, scales.amax):
                number.record_stream(torch.cuda.current_stream())
        if out is None:
            return GatheredWeight(whole, scales.scale_inv, dtype), ()
        getattr(out, "_local_tensor", out).scale_inv = scales.scale_inv  # it may be split too
        return None


class GatheredWeight(Tensor):
    """E4M3 data that passes for a weight of `dtype`, so that autograd gives it such a gradient.

    An FP8 layer takes the FP8 data. Anything else that reads it gets the dequantized values.
    """

    fp8: Tensor
    scale_inv: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, fp8: Tensor, scale_inv: Tensor, dtype: torch.dtype) -> Any:
        self = Tensor._make_wrapper_subclass(cls, fp8.shape, dtype=dtype, device=fp8.device)
        self.fp8, self.scale_inv = fp8, scale_inv
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(e4m3 for {self.dtype}, shape={tuple(self.shape)})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["fp8", "scale_inv"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> Any:
        return GatheredWeight(inner["fp8"], inner["scale_inv"], dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if op.name() in ("fp8ext::linear", "fp8ext::linear_backward"):
            return op(*map(fp8_data_of, args), **kwargs)
        if isinstance(first, cls):
            is_view = op in (_aten.as_strided.default, _aten.view.default)
            whole = is_view and tuple(args[1]) == first.shape
            if whole or op in (_aten.detach.default, _aten.alias.default):
                return cls(first.fp8.detach(), first.scale_inv, first.dtype)
            if op in (_aten.zeros_like.default, _aten.empty_like.default):  # the data may be gone
                return op(first.fp8, **{"dtype": first.dtype, **kwargs})
            if op._schema.is_mutable:
                raise RuntimeError(
                    "a weight that was gathered in FP8 cannot be changed. Change the sharded "
                    "parameter, outside the forward pass."
                )
        return op(*tree_map(_values_of, args), **tree_map(_values_of, kwargs))


def fp8_data_of(weight: Tensor) -> Tensor:
    """Return the FP8 data of a weight that was gathered as such, and any other as it is."""
    return weight.fp8 if type(weight) is GatheredWeight else weight


def _values_of(x: object) -> object:
    if not isinstance(x, GatheredWeight):
        return x
    return decode(x.fp8, "e4m3", TENSOR, x.scale_inv, x.dtype)
