"""The GEMMs of experts that are stored as FP8. The other operand keeps its precision."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8ext._experts.routing import Groups
from fp8ext._gemm.flops import count_gemms
from fp8ext._linear.weight_only_gemm import inner_dtype
from fp8ext._native import compat
from fp8ext._native.library import ops
from fp8ext._native.transforms import ReverseModeFunction, call_under_transforms

_MULTIPLY = compat.direct(ops.weight_only_experts)


def project(
    x: Tensor,
    data: Tensor,
    block: Sequence[int],
    scale_inv: Tensor,
    bias: Tensor | None,
    groups: Groups,
) -> Tensor:
    """Return each row of `x` through its expert's matrix in `data`, and its bias."""
    inputs = x, data, block, scale_inv, bias, groups.experts, groups.host_bounds, False
    out: Tensor
    if compat.is_compiling():
        out = _op(*inputs)
    elif compat.is_transformed():

        def plain(x: Tensor, data: Tensor, scale_inv: Tensor, bias: Any, *rest: Any) -> Tensor:
            return project(x, data, block, scale_inv, bias, Groups(*rest))

        out = call_under_transforms(plain, x, data, scale_inv, bias, *groups)
    elif torch.is_grad_enabled() or compat.is_in_forward_ad():
        out = _Project.apply(*inputs)
    else:
        out = _multiply(*inputs)
    return out


def project_values(x: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups) -> Tensor:
    """Do as `project`, with a `weight` in high precision, as an adapter has added to."""
    bounds = groups.checked_host_bounds("experts under an adapter").tolist()
    if bounds[0] or bounds[-1] != len(x):
        raise IndexError(
            f"a token is routed to an expert that does not exist: there are {len(weight)}"
        )
    *own, unrouted = x.split([end - start for start, end in zip(bounds, bounds[1:])])
    biases = [None] * len(weight) if bias is None else bias.to(x.dtype).unbind()
    results = map(torch.nn.functional.linear, own, weight.unbind(), biases)
    return torch.cat([*results, x.new_zeros(len(unrouted), weight.shape[1])])


def _multiply(x: Tensor, data: Tensor, block: Sequence[int], *rest: Any) -> Tensor:
    scale_inv, bias, experts, host_bounds, backward = rest
    if host_bounds is None:
        return _multiply_without_wait(x, data, block, scale_inv, bias, experts, backward)
    out: Tensor = _MULTIPLY(x, data, block, scale_inv, bias, host_bounds, inner_dtype(x), backward)
    count_gemms(1, x, data)
    return out


def _multiply_without_wait(x: Tensor, data: Tensor, block: Sequence[int], *rest: Any) -> Tensor:
    """Give each row a copy of its expert, so that the host need not know which that is."""
    scale_inv, bias, experts, backward = rest
    count, results = len(data), []
    for rows, chosen in zip(x.split(count), experts.clamp(max=count - 1).split(count)):
        own = [None if t is None else t.index_select(0, chosen) for t in (data, scale_inv, bias)]
        bounds = torch.arange(len(rows) + 2, device="cpu").clamp(max=len(rows))
        results.append(_multiply(rows, own[0], block, *own[1:], chosen, bounds, backward))  # type: ignore[arg-type]
    return torch.cat(results).masked_fill_((experts == count)[:, None], 0)


def _save(ctx: Any, inputs: Sequence[Any], output: object = None) -> None:
    _, data, ctx.block, scale_inv, bias, experts, host_bounds, _ = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(data, scale_inv, experts, host_bounds)


def _gradients(multiply: Any, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    data, scale_inv, experts, host_bounds = ctx.saved_tensors
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = multiply(grad, data, ctx.block, scale_inv, None, experts, host_bounds, True)
    if ctx.bias_dtype is not None and ctx.needs_input_grad[4]:
        is_own = torch.arange(len(data), device=grad.device)[:, None] == experts
        of_bias = (is_own.float() @ grad.float()).to(ctx.bias_dtype)
    return of_x, None, None, None, of_bias, None, None, None


class _Project(ReverseModeFunction):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _multiply(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("FP8 weights have no second derivative: leave create_graph out")
        return _gradients(_multiply, ctx, grad)


def _fake(x: Tensor, data: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((x.shape[0], data.shape[2 if rest[-1] else 1]))


if compat.CAN_COMPILE:
    _schema = (
        "(Tensor x, Tensor data, int[] block, Tensor scale_inv, Tensor? bias, Tensor experts,"
        " Tensor host_bounds, bool backward) -> Tensor"
    )
    _op = compat.custom_op(
        "fp8ext::stored_experts", _schema, _multiply, _fake, **compat.OUTSIDE_CUDA_GRAPHS
    )
    _op.register_autograd(functools.partial(_gradients, _op), setup_context=_save)
