"""FSDP2: a weight's shard is cast before the all-gather, so that FP8 goes over the wire.

The shard stays an ordinary tensor but for its two hooks. So optimizers run at their usual speed,
and state dicts hold nothing of fp8ext's. The gathered weight holds the codes alone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map

from fp8ext._distributed import collectives
from fp8ext._distributed.collectives import ProcessGroup
from fp8ext._native import compat
from fp8ext._native.library import ops
from fp8ext._quant.casts import CastConfig, amax, cast
from fp8ext._quant.formats import format_number
from fp8ext._quant.granularity import TENSOR
from fp8ext._quant.tensor import QuantizedTensor
from fp8ext._scaling.weight_cache import version_of

if TYPE_CHECKING:
    from fp8ext._distributed.reduction import AmaxReductionGroup
    from fp8ext._linear.passes import Engine

_aten = torch.ops.aten


def is_sharded(weight: object) -> bool:
    """Whether it is a DTensor, whose module takes seconds to import."""
    return isinstance(weight, torch.Tensor) and hasattr(weight, "_local_tensor")


class Shard:
    """What a layer knows of a weight that FSDP2 has sharded. Only what all ranks do changes it."""

    def __init__(self, parameter: Any, *, all_gather: bool) -> None:
        self.mesh = mesh = parameter.device_mesh
        self.all_gather = all_gather
        self.groups = tuple(mesh.get_group(axis) for axis in range(mesh.ndim))
        if mesh.ndim > 1 and mesh.size() == dist.get_world_size():
            self.groups = (dist.group.WORLD,)
        self.known_version: int | None = None  # that the history describes; None for the next
        self.scales: QuantizedTensor | None = None  # of the codes that were gathered last
        self.has_common_history = False
        self._covered: dict[Sequence[ProcessGroup], bool] = {self.groups: True}
        self.adopt(parameter)
        self.invalidate()

    def adopt(self, parameter: Any) -> None:
        self.parameter = parameter
        if self.all_gather:
            _with_hooks(parameter._local_tensor)

    def invalidate(self) -> None:
        self._amax: tuple[torch.Tensor, int] | None = None  # with the version that it is of
        self._scales: QuantizedTensor | None = None
        self._data: torch.Tensor | None = None
        self._is_used = False  # the amax, by a gather

    def rides_with(self, groups: Sequence[ProcessGroup]) -> bool:
        """Whether the weight's amax can travel in a reduction over `groups`."""
        if groups not in self._covered:
            ranks = sorted(self.mesh.mesh.flatten().tolist())
            self._covered[groups] = sorted(collectives.global_ranks(groups[0])) == ranks
        return self.all_gather and self._covered[groups]

    def local_amax(self) -> torch.Tensor:
        return amax(self.parameter._local_tensor)

    def set_amax(self, whole: torch.Tensor) -> None:
        self.invalidate()
        self._amax = whole, version_of(self.parameter)

    def cast(
        self, local: torch.Tensor, engine: Engine, mesh: Any
    ) -> tuple[torch.Tensor, QuantizedTensor]:
        """The shard's part of the codes that the whole weight would get, and their scales."""
        version = version_of(self.parameter)
        assert engine.team is not None
        # Where no step ever ends, as in an averaged copy, nothing would tell of a foreach write.
        doubtful = self._is_used and not engine.team.has_stepped and not compat.is_in_backward()
        if self._amax is None or self._amax[1] != version or doubtful:
            self._share_amaxes(engine.team, mesh, local.device)
        assert self._amax is not None
        self._is_used = True
        if self.known_version is None:
            self.known_version = version
        if self._scales is None:
            # One number with the weight's amax gets the weight's scale, under any recipe.
            # Rounding keeps the order of numbers, so the amax may be rounded after the reduction.
            method = engine.weight_config(stored=self.known_version == version)
            self._scales = cast(self._amax[0].to(local.device, local.dtype), method)
        codes = self._data
        if codes is None:
            codes = cast(local, CastConfig("e4m3", TENSOR, 0, False, self._scales.scale)).codes
        if engine.recipe.cache_weights:
            self._data = codes
        return codes, self._scales

    def _share_amaxes(self, team: AmaxReductionGroup, mesh: Any, device: torch.device) -> None:
        if self.scales is None and compat.reshards_to_fewer_ranks(
            team.model, lambda local: isinstance(local, ShardedWeight)
        ):
            raise ValueError(
                "FSDP2 cannot gather in FP8 with a number for reshard_after_forward. "
                "Use True or False, or convert without all_gather."
            )
        shards, states = [], []
        for engine in team.engines:
            one = engine.shard
            if one and one.all_gather and one.mesh == self.mesh and not one.parameter.is_meta:
                shards.append(one)
                # Shards that were cast by different histories would make no weight together.
                if engine.state is not None and not one.has_common_history:
                    states.append(engine.state)
                one.has_common_history = True
        own = torch.stack([shard.local_amax().to(device) for shard in shards])
        groups = self.groups if states else [mesh.get_group()]
        for shard, whole in zip(shards, collectives.all_reduce_max_each(own, states, groups)):
            shard.set_amax(whole)


def _with_hooks(local: torch.Tensor) -> torch.Tensor:
    if type(local) is torch.Tensor:
        local.__class__ = ShardedWeight
    return local


def _keeping_hooks(method: Callable[..., torch.Tensor]) -> Any:
    @functools.wraps(method)
    def keep(*args: Any, **kwargs: Any) -> torch.Tensor:
        return _with_hooks(method(*args, **kwargs))

    return keep


class ShardedWeight(torch.Tensor):
    """The local part of a weight. Operations on it give plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    # With these, FSDP2 pads an uneven shard and moves an offloaded one.
    new_zeros = _keeping_hooks(torch.Tensor.new_zeros)
    narrow = _keeping_hooks(torch.Tensor.narrow)
    pin_memory = _keeping_hooks(torch.Tensor.pin_memory)
    cpu = _keeping_hooks(torch.Tensor.cpu)
    to = _keeping_hooks(torch.Tensor.to)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return _with_hooks(self.detach().clone())

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Sequence[int], module: nn.Module, policy: Any
    ) -> tuple[tuple[torch.Tensor], Any]:
        sent = self.detach().to(policy.param_dtype or self.dtype)
        engine: Engine | None = getattr(module, "_fp8", None)
        shard, scales = engine and engine.shard, None
        # Otherwise the layer was reverted, or tied to one that needs high precision.
        if engine and shard and shard.all_gather:
            engine.move_to(sent.device)
            sent, scales = shard.cast(sent, engine, mesh)
        if missing := max(math.ceil(size[0] / mesh.size()) - len(sent), 0):
            sent = torch.cat([sent.view(len(sent), size[1]), sent.new_zeros(missing, size[1])])
        return (sent,), (size, shard, scales)

    def fsdp_post_all_gather(
        self, outputs: Sequence[torch.Tensor], notes: Any, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[torch.Tensor, tuple[()]] | None:
        """FSDP2 fills the same memory each time, so after the first time only the scale is new."""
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
        out.scale_inv = scales.scale_inv
        return None


class GatheredWeight(torch.Tensor):
    """E4M3 codes that pass for a weight of `dtype`, so that autograd gives it such a gradient.

    An FP8 layer takes the codes. Anything else that reads it gets the dequantized values.
    """

    codes: torch.Tensor
    scale_inv: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, codes: torch.Tensor, scale_inv: torch.Tensor, dtype: torch.dtype) -> Any:
        self = torch.Tensor._make_wrapper_subclass(
            cls, codes.shape, dtype=dtype, device=codes.device
        )
        self.codes, self.scale_inv = codes, scale_inv
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(e4m3 for {self.dtype}, shape={tuple(self.shape)})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scale_inv"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], dtype: torch.dtype, *_: Any) -> Any:
        return GatheredWeight(inner["codes"], inner["scale_inv"], dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if op.name() in ("fp8ext::linear", "fp8ext::linear_backward"):
            return op(*map(fp8_data_of, args), **kwargs)
        if isinstance(first, cls):
            whole = op is _aten.as_strided.default and tuple(args[1]) == first.shape
            if whole or op in (_aten.detach.default, _aten.alias.default):
                return cls(first.codes.detach(), first.scale_inv, first.dtype)
            if op in (_aten.zeros_like.default, _aten.empty_like.default):  # the codes may be gone
                return op(first.codes, **{"dtype": first.dtype, **kwargs})
            if op._schema.is_mutable:
                raise RuntimeError(
                    "a weight that was gathered in FP8 cannot be changed. Change the sharded "
                    "parameter, outside the forward pass."
                )
        return op(*tree_map(_values_of, args), **tree_map(_values_of, kwargs))


def fp8_data_of(weight: torch.Tensor) -> torch.Tensor:
    return weight.codes if type(weight) is GatheredWeight else weight


def _values_of(one: object) -> object:
    if not isinstance(one, GatheredWeight):
        return one
    return ops.dequantize(one.codes, format_number("e4m3"), TENSOR, one.scale_inv, one.dtype)
