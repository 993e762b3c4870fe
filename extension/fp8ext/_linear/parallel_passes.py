"""The forward and backward pass of a layer whose weight tensor parallelism has split.

Each rank quantizes its parts with the scales that the whole matrices would get, so the FP8 data
are one rank's. A pass needs at most one all-reduce for that, which carries all its amaxes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8ext._distributed import collectives
from fp8ext._distributed.state import DistributedScalingState
from fp8ext._gemm import backends, cublaslt
from fp8ext._gemm.flops import count_gemms
from fp8ext._linear.passes import LinearPasses, Plan
from fp8ext._native import compat
from fp8ext._native.library import ops
from fp8ext._quant.formats import format_number
from fp8ext._quant.recipe import Role
from fp8ext._scaling.amax_history import SCALE

_QUANTIZE, _OBSERVE, _GEMM_PASS = map(compat.direct, (ops.quantize, ops.observe, ops.gemm_pass))
_TOKENS, _FEATURES = 0, 1  # the axes of an input and of a gradient


class _Request(NamedTuple):
    """A matrix to quantize for a GEMM that contracts `axis`."""

    x: Tensor
    role: Role
    axis: int
    split_axis: int | None  # along which the other ranks have the rest
    transpose: bool = False  # write the transposed FP8 data too
    stats: Tensor | None = None  # to fill in
    record_amax: bool = False
    amax: Tensor | None = None  # of the whole matrix, if an earlier pass has reduced it


class _Cast(NamedTuple):
    data: Tensor
    scale_inv: Tensor  # a row-major grid
    data_t: Tensor | None = None
    amax: Tensor | None = None  # of the whole matrix, if the scale depends on it

    def operand(self, role: Role, axis: int) -> tuple[object, ...]:
        """Return the arguments of the binding's `gemm_pass` that stand for it."""
        if axis == 0 and self.data_t is not None:
            return self.data_t, self.scale_inv, True, role, axis
        return self.data, self.scale_inv, False, role, axis

    def kept(self) -> list[Tensor]:
        """Return the FP8 data and inverse scales of an input, as the backward pass takes them."""
        if not keeps_transpose(self.data.device):
            return [self.data, self.scale_inv]
        return [ops.transpose(self.data) if self.data_t is None else self.data_t, self.scale_inv]


def keeps_transpose(device: torch.device) -> bool:
    """Return whether the input is saved transposed, as tensor cores read it."""
    return cublaslt.has_fp8_cores(device)


def forward(
    passes: LinearPasses,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    given: Sequence[Tensor],
    runs: int,
    dtype: torch.dtype,
    record_amax: bool,
    keep_input: bool,
    training: bool,
) -> list[Tensor]:
    """Return this rank's output, the weight's amax for `backward`, and then the input's cast.

    The cast is statistics, FP8 data and inverse scales. With `keep_input`, its last two tensors
    are for `backward`. If another layer's is `given`, none is returned.

    Args:
        x: All the tokens if `runs` is 0. Otherwise that many runs of them, to be gathered as FP8.
    """
    state = passes.scaling
    plan, delayed = passes.forward_plan(weight, dtype, record_amax, training)
    assert state.split is not None
    requests, made = [], []
    if not given:
        split_axis = _FEATURES if state.split.axis else _TOKENS if runs else None
        one_scale, row = state.recipe.has_one_scale, state.stats[Role.INPUT]
        made = [torch.empty_like(row) if x.numel() else torch.zeros_like(row)]
        transpose = keep_input and keeps_transpose(x.device)
        extras = transpose and one_scale and not runs, made[0], record_amax
        requests = [_Request(x, Role.INPUT, _FEATURES, split_axis, *extras)]
        if keep_input and not one_scale:
            requests += [_Request(x, Role.INPUT, _TOKENS, split_axis, transpose and not runs)]
    own = _Request(weight, Role.WEIGHT, 1, state.split.axis, record_amax=record_amax)
    *casts, w = _quantize(state, [*requests, own], delayed)
    if not given:
        a = _gather(state, casts[:1], [_FEATURES], runs, delayed)[0] if runs else casts[0]
        made += a[:2]
        if len(casts) > 1:  # a part stays one until the backward pass
            made += casts[1][:2] if runs else casts[1].kept()
        elif transpose:
            made += a.kept()
    stats, data, scale_inv, *_ = given or made
    state.stats[Role.INPUT].copy_(stats)
    if given and record_amax and state.pending:
        _OBSERVE(stats[0], 0, (0, 0), stats[1], stats[0], state.pending[Role.INPUT], None)
    operands = *_Cast(data, scale_inv).operand(Role.INPUT, _FEATURES), *w.operand(Role.WEIGHT, 1)
    out, backend = _multiply(state, plan, operands, bias, dtype)
    passes.backend = backend or passes.backend
    count_gemms(1, data, weight)
    amax = w.amax if state.recipe.has_one_scale else None
    return [out, stats.new_empty(()) if amax is None else amax, *made]


def gather_kept_input(passes: LinearPasses, kept: Sequence[Tensor], runs: int) -> list[Tensor]:
    """Return the whole of an input that was saved in parts, under row or block scales."""
    whole = _gather(passes.scaling, [_Cast(*kept)], [_TOKENS], runs, delayed=False)[0]
    return whole.kept()


def backward(
    passes: LinearPasses,
    grad: Tensor,
    kept: Sequence[Tensor],
    weight: Tensor,
    weight_amax: Tensor,
    runs: int,
    dtypes: Sequence[torch.dtype],
    wanted: Sequence[bool],
    training: bool,
) -> list[Tensor | None]:
    """Return the `wanted` gradients of this rank's input and weight. `dtypes` has their types.

    `grad` is in `runs` as the input of `forward` is, and `kept` has all the tokens.
    """
    state = passes.scaling
    plan, one_scale = passes.backward_plan(weight, grad.dtype, training), state.recipe.has_one_scale
    delayed = training and state.history is not None
    assert state.split is not None
    split_axis = _FEATURES if state.split.axis == 0 else _TOKENS if runs else None
    axes = [axis for axis, is_wanted in zip((_FEATURES, _TOKENS), wanted) if is_wanted]
    axes = axes[:1] if one_scale else axes
    requests = [_Request(grad, Role.GRADIENT, axis, split_axis) for axis in axes]
    requests[0] = requests[0]._replace(stats=state.stats[Role.GRADIENT], record_amax=True)
    if wanted[1] and plan.cublaslt and not runs:
        requests[-1] = requests[-1]._replace(transpose=True)
    if wanted[0]:
        amax = weight_amax if one_scale else None
        requests += [_Request(weight, Role.WEIGHT, 0, state.split.axis, plan.cublaslt, amax=amax)]
    casts = _quantize(state, requests, delayed)
    g = _gather(state, casts[: len(axes)], axes, runs, delayed) if runs else casts[: len(axes)]
    gradients: list[Tensor | None] = [None, None]
    if wanted[0]:
        operands = *g[0].operand(Role.GRADIENT, _FEATURES), *casts[-1].operand(Role.WEIGHT, 0)
        gradients[0] = _multiply(state, plan, operands, None, dtypes[0])[0]
    if wanted[1]:
        x = *kept, keeps_transpose(grad.device), Role.INPUT, _TOKENS
        operands = *g[-1].operand(Role.GRADIENT, _TOKENS), *x
        gradients[1] = _multiply(state, plan, operands, None, dtypes[1])[0]
    count_gemms(sum(wanted), g[0].data, weight)
    return gradients


def _multiply(
    state: DistributedScalingState,
    plan: Plan,
    operands: Sequence[object],
    bias: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, str | None]:
    out, backend = _GEMM_PASS(*operands, bias, state.stats, plan.settings, dtype)
    return out, backends.checked_name(backend, plan.cublaslt)


def _quantize(
    state: DistributedScalingState, requests: Sequence[_Request], delayed: bool
) -> list[_Cast]:
    """Quantize each part as its whole matrix would be."""
    assert state.split is not None
    amaxes = {
        index: request.amax
        for index, request in enumerate(requests)
        if _needs_other_ranks(state, request, delayed)
    }
    local = {
        at: _local_amaxes(state, requests[at]) for at, known in amaxes.items() if known is None
    }
    if local:
        parts = [amax.view(-1) for amax in local.values()]
        sent = torch.cat(parts) if len(parts) > 1 else parts[0]
        found = collectives.all_reduce_max(sent, [state.split.group]).split([*map(len, parts)])
        amaxes.update({at: new.view_as(own) for (at, own), new in zip(local.items(), found)})
    return [_cast(state, request, amaxes.get(at), delayed) for at, request in enumerate(requests)]


def _needs_other_ranks(state: DistributedScalingState, request: _Request, delayed: bool) -> bool:
    """Return whether a scale depends on values that other ranks have. No block's does."""
    if request.split_axis is None or request.x.dtype == torch.uint8 or not request.x.numel():
        return False
    if state.recipe.has_one_scale:
        return not delayed or state.may_lack_scale(request.role)
    return state.recipe.scaling == "rowwise" and request.split_axis == request.axis


def _local_amaxes(state: DistributedScalingState, request: _Request) -> Tensor:
    amaxes: Tensor
    if state.recipe.has_one_scale:
        amaxes = ops.amax(request.x)
    else:
        amaxes = torch.linalg.vector_norm(
            request.x, torch.inf, request.axis, keepdim=True, dtype=torch.float32
        ).abs_()  # of a NaN's sign, since the reduction compares bits
    return amaxes


def _cast(
    state: DistributedScalingState, request: _Request, whole_amax: Tensor | None, delayed: bool
) -> _Cast:
    x, role, recipe = request.x, request.role, state.recipe
    if x.dtype == torch.uint8:  # FSDP2 has gathered it, with the amax of the whole mesh
        assert state.shard is not None
        assert state.shard.scales is not None
        if request.record_amax and state.pending:
            state.record_weight_amax(state.shard.scales.scale, state.shard.scales)
        return _Cast(x, state.shard.scales.scale_inv, None, state.shard.scales.amax)
    kind = format_number(recipe.format_of(role)), recipe.block_of(role, request.axis)
    past = state.uncounted_history[role, SCALE] if delayed else None
    scaling = recipe.margin, recipe.power_of_two, past, delayed, None
    if whole_amax is None:
        data, data_t, scale, scale_inv, amax = _QUANTIZE(x, *kind, *scaling, request.transpose)
    else:  # a matrix of just the amaxes gets the same scales, under any recipe
        _, _, scale, scale_inv, amax = _QUANTIZE(whole_amax, *kind, *scaling, False)
        data, data_t, *_ = _QUANTIZE(x, *kind, 0, False, scale, False, None, request.transpose)
    pending = state.pending[role] if request.record_amax and state.pending else None
    if x.numel() and (pending is not None or request.stats is not None):
        _OBSERVE(x, *kind, scale, amax, pending, request.stats)
    return _Cast(data, scale_inv, data_t if request.transpose else None, amax)


def _gather(
    state: DistributedScalingState,
    casts: Sequence[_Cast],
    axes: Sequence[int],
    runs: int,
    delayed: bool,
) -> list[_Cast]:
    """Return the casts with the tokens of all ranks, by one all-gather."""
    assert state.split is not None
    recipe, group = state.recipe, state.split.group
    if recipe.has_one_scale:
        data, scale_inv, *_ = casts[0]
        if not delayed:
            return [_Cast(collectives.all_gather_each([data], runs, group)[0], scale_inv)]
        # No amax may have been reduced, so only its scale tells that a rank has met an infinity.
        parts = [data, scale_inv.expand(runs, 1).contiguous()]
        data, scales = collectives.all_gather_each(parts, runs, group)
        least, most = scales.aminmax()
        return [_Cast(data, most.masked_fill_(least != most, torch.nan))]
    sent_as = torch.bfloat16 if recipe.power_of_two else torch.float32  # which is exact
    have_own = [axis == _FEATURES or recipe.scaling == "blockwise" for axis in axes]
    parts = [cast.data for cast in casts]
    parts += [cast.scale_inv.to(sent_as) for cast, has_own in zip(casts, have_own) if has_own]
    wholes = collectives.all_gather_each(parts, runs, group)
    grids = iter(wholes[len(casts) :])
    return [
        _Cast(data, next(grids).float() if has_own else cast.scale_inv)
        for data, cast, has_own in zip(wholes, casts, have_own)
    ]
