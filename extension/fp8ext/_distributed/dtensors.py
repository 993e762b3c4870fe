"""Between the DTensors of tensor parallelism and the plain tensors that a layer's GEMMs take.

Dynamo leaves the first three functions whole, and AOTAutograd traces through them. DTensor takes
seconds to import and old releases lack it, so it is imported where it is used.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8ext._distributed.deferred import DeferredGather, Gather
from fp8ext._distributed.fsdp import is_sharded
from fp8ext._distributed.split import split_mesh_dim
from fp8ext._native import compat
from fp8ext._native.transforms import ReverseModeFunction


def replicate_lazily(x: Any) -> Any:
    """Return the DTensor `x` replicated. If its tokens are evenly split, the gather is deferred."""
    from torch.distributed.tensor import Replicate

    if _gather_of(x) is None:
        return x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)
    return _ReplicateLazily.apply(x)


def local_operands(x: Any, weight: Any, bias: Any, lazily: bool) -> tuple[Tensor, ...]:
    """Return this rank's input, weight and, if there is one, bias.

    With `lazily`, the input may be a `DeferredGather`.
    """
    from torch.distributed.tensor import Partial, Shard

    if not is_sharded(x) or x.device_mesh != weight.device_mesh:
        raise TypeError(
            "the weight of this FP8 layer is a DTensor, so its input must be one on the same mesh. "
            "Call the layer itself, not its forward: the hooks of its parallel style make it one."
        )
    mesh_dim = split_mesh_dim(weight)
    if not all(place.is_replicate() for dim, place in enumerate(x.placements) if dim != mesh_dim):
        raise ValueError(
            f"the input is placed as {x.placements}, but an FP8 layer needs it replicated wherever "
            f"its weight is, which is placed as {weight.placements}"
        )
    if type(weight.placements[mesh_dim]) is not Shard:
        raise ValueError("an FP8 layer with a packed weight takes local tensors, not DTensors")
    if weight.placements[mesh_dim].dim == 0:
        if lazily and not x.placements[mesh_dim].is_replicate():
            x = replicate_lazily(x)
        x = _placed(x, _along(weight, None)).to_local(grad_placements=_along(weight, Partial()))
        biases = [] if bias is None else [_placed(bias, _along(weight, Shard(0))).to_local()]
    else:
        x = _placed(x, _along(weight, Shard(x.dim() - 1))).to_local()
        biases = [] if bias is None else [_placed(bias, _along(weight, None)).to_local()]
        if biases and weight.device_mesh.get_local_rank(mesh_dim):
            biases = [biases[0] - biases[0].detach()]  # one rank adds it, and all get its gradient
    return x, weight.to_local(), *biases


def distributed_output(out: Tensor, weight: Any, scatter_dim: int | None) -> Tensor:
    """Return a layer's local result as a DTensor.

    With a `scatter_dim`, partial sums are reduce-scattered along it. Their gradient then comes
    back as a `DeferredGather`, if the tokens are evenly split.
    """
    from torch.distributed.tensor import Partial, Shard

    if weight.placements[split_mesh_dim(weight)].dim == 0:
        made = placed = _along(weight, Shard(out.dim() - 1))
    else:
        made = _along(weight, Partial())
        placed = made if scatter_dim is None else _along(weight, Shard(scatter_dim % out.dim()))
    shape = *out.shape[:-1], len(weight)
    whole: Tensor = _Distribute.apply(out, weight.device_mesh, shape, made, placed)
    return whole


def split_like(whole: Tensor, like: Any) -> Any:
    """Return this rank's part of `whole`, which all ranks have, as a DTensor placed like `like`."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, **compat.FROM_OWN_COPY)


def with_part(part: Tensor, like: Any) -> Any:
    """Return a DTensor with the shape and placements of `like`, of which this rank has `part`."""
    return _from_local(part, like.device_mesh, like.shape, like.placements)


def local_tokens(x: Any, *parameters: Any) -> list[Any] | None:
    """Return this rank's tokens of `x`, and its copies of the parameters that act on each token.

    Return None unless the ranks have whole tokens, and each parameter is replicated or None.
    """
    from torch.distributed.tensor import Partial, Shard

    for place in x.placements:
        if not place.is_replicate() and (type(place) is not Shard or place.dim == x.dim() - 1):
            return None
    for own in parameters:
        if own is not None and not (is_sharded(own) and own.placements == _along(x, None)):
            return None
    sums = _along(x, Partial())
    copies = [None if own is None else own.to_local(grad_placements=sums) for own in parameters]
    return [x.to_local(), *copies]


def replicated(x: Tensor, like: Any) -> Any:
    """Return `x` as a DTensor that is replicated on the mesh of `like`."""
    return _from_local(x, like.device_mesh, x.shape, _along(like, None))


def _along(x: Any, place: Any) -> tuple[Any, ...]:
    """Return placements that have `place` where `x` is split, and else replicate."""
    from torch.distributed.tensor import Replicate

    return tuple(
        Replicate() if place is None or own.is_replicate() else place for own in x.placements
    )


def _placed(x: Any, placements: Sequence[Any]) -> Any:
    """Redistribute `x` only if it must be: a call that does nothing still reduces the gradient."""
    return x if x.placements == placements else x.redistribute(placements=placements)


def _gather_of(x: Any) -> Gather | None:
    """Return the gather that would replicate `x`, if only its tokens are split, and evenly."""
    from torch.distributed.tensor import Shard

    split = [(dim, place) for dim, place in enumerate(x.placements) if not place.is_replicate()]
    if len(split) != 1 or type(split[0][1]) is not Shard:
        return None
    dim, group = split[0][1].dim, x.device_mesh.get_group(split[0][0])
    if dim == x.dim() - 1 or x.shape[dim] % group.size() or 0 in x.shape:
        return None
    return Gather(dim, group.size(), group.group_name)


def _from_local(local: Tensor, mesh: Any, shape: Sequence[int], placements: Sequence[Any]) -> Any:
    from torch.distributed.tensor import DTensor

    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    layout: Any = {"shape": torch.Size(shape), "stride": tuple(strides)}
    return DTensor.from_local(local, mesh, placements, run_check=False, **layout)


def _deferred(x: Any, spec: Gather) -> Tensor:
    whole: Tensor = DeferredGather(compat.arrived(x._local_tensor).detach(), spec)
    return whole


class _ReplicateLazily(ReverseModeFunction):
    @staticmethod
    @compat.outside_compile
    def forward(ctx: Any, x: Any) -> Any:
        spec, ctx.placements = _gather_of(x), x.placements
        assert spec is not None
        ctx.set_materialize_grads(False)  # the zeros would be no DTensor
        return _from_local(_deferred(x, spec), x.device_mesh, x.shape, _along(x, None))

    @staticmethod
    @compat.outside_compile
    def backward(ctx: Any, grad: Any) -> Any:
        """Reduce-scatter the sum of all the layers' gradients, once."""
        return None if grad is None else _placed(grad, ctx.placements)


class _Distribute(ReverseModeFunction):
    @staticmethod
    @compat.outside_compile
    def forward(ctx: Any, out: Tensor, mesh: Any, shape: Any, made: Any, placed: Any) -> Any:
        ctx.is_partial, ctx.placed = any(place.is_partial() for place in made), placed
        ctx.set_materialize_grads(False)
        # Not asynchronous: a compiled graph of 2.13 drops the gradient of such an input.
        return _placed(_from_local(out, mesh, shape, made), placed)

    @staticmethod
    @compat.outside_compile
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        if grad is None:
            local = None
        elif not ctx.is_partial:
            local = _placed(grad, ctx.placed)._local_tensor
        elif spec := _gather_of(grad):
            local = _deferred(grad, spec)
        else:
            local = _placed(grad, _along(grad, None))._local_tensor
        return local, None, None, None, None
