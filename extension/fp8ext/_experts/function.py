"""Connects the experts' passes to autograd, and to torch.compile as two opaque ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8ext._experts.passes import ExpertsPasses
from fp8ext._linear.passes import NO_SECOND_DERIVATIVE, SavedInput
from fp8ext._native import compat
from fp8ext._native.transforms import ReverseModeFunction, call_under_transforms

# As in fp8kernels.h and the binding's GroupOperands.
_DATA_UNIT, _SCALE_UNIT, _ALIGNED_SCALES = 16, 128, 64


def project(
    passes: ExpertsPasses,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    bounds: Tensor,
    host_bounds: Tensor,
    dtype: torch.dtype,
    training: bool,
) -> Tensor:
    """Return each row of `x` through its expert's matrix and bias."""
    record_amax = torch.is_grad_enabled()
    options = dtype, record_amax, record_amax and weight.requires_grad, training
    out: Tensor
    if compat.is_compiling():
        layout = passes.scaling.in_axis, passes.scaling.recipe.has_one_scale
        out = _forward_op(x, weight, bias, bounds, host_bounds, passes.handle, *options, *layout)[0]
    elif compat.is_transformed():
        plain = functools.partial(project, passes, dtype=dtype, training=training)
        out = call_under_transforms(plain, x, weight, bias, bounds, host_bounds)
    else:
        out = _apply(x, weight, bias, (passes, (bounds, host_bounds), *options))
    return out


class _Project(ReverseModeFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rest: Any) -> Tensor:
        passes: ExpertsPasses = rest[0]
        ctx.passes, ctx.x_dtype, ctx.training = passes, x.dtype, rest[-1]
        out, (data, scale_inv, ctx.transposed) = passes.grouped_forward(x, weight, bias, *rest[1:])
        ctx.save_for_backward(data, scale_inv, weight, *rest[1])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        data, scale_inv, weight, *bounds = ctx.saved_tensors
        saved, dtypes = SavedInput(data, scale_inv, ctx.transposed), (ctx.x_dtype, weight.dtype)
        options = dtypes, ctx.needs_input_grad, ctx.training
        return *ctx.passes.grouped_backward(grad, saved, weight, bounds, *options), None


_apply = compat.direct_apply(_Project)


def _passes_of(handle: Tensor) -> ExpertsPasses:
    passes = ExpertsPasses.from_handle(handle)
    assert isinstance(passes, ExpertsPasses)
    return passes


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    bounds, handle, options = rest[:2], rest[2], rest[3:-2]
    out, saved = _passes_of(handle).grouped_forward(x, weight, bias, bounds, *options)
    data = x.new_empty(0, dtype=torch.uint8) if saved.data is None else saved.data
    scale_inv = x.new_empty(0, dtype=torch.float32) if saved.scale_inv is None else saved.scale_inv
    return out, data, scale_inv, torch.tensor(saved.transposed, device="cpu")


def _fake_forward(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, dtype, _, keep_input, _, in_axis, has_one_scale = rest
    (rows, cols), experts = x.shape, weight.shape[0]
    per_slot = 1 if has_one_scale else cols
    per_slot = (per_slot + _ALIGNED_SCALES - 1) // _ALIGNED_SCALES * _ALIGNED_SCALES
    data = (rows // _DATA_UNIT + experts) * _DATA_UNIT * cols
    scales = (rows // _SCALE_UNIT + experts) * per_slot
    return (
        x.new_empty((rows, weight.shape[2 - in_axis]), dtype=dtype),
        x.new_empty(data if keep_input else 0, dtype=torch.uint8),
        x.new_empty(scales if keep_input else 0, dtype=torch.float32),
        x.new_empty((), dtype=torch.bool, device="cpu"),
    )


def _backward(grad: Tensor, weight: Tensor, saved: Sequence[Tensor], *options: Any) -> list[Tensor]:
    *dtypes, wanted, training, _ = options
    *bounds, handle, data, scale_inv, transposed = saved
    kept = SavedInput(data, scale_inv, bool(transposed))
    found = _passes_of(handle).grouped_backward(
        grad, kept, weight, bounds, dtypes, wanted, training
    )
    return [grad.new_empty(0) if gradient is None else gradient for gradient in found]


def _fake_backward(grad: Tensor, weight: Tensor, _: object, *options: Any) -> list[Tensor]:
    x_dtype, weight_dtype, wanted, _, in_axis = options
    gradients = [
        grad.new_empty((grad.shape[0], weight.shape[1 + in_axis]), dtype=x_dtype),
        grad.new_empty(weight.shape, dtype=weight_dtype),
        grad.new_empty((weight.shape[0], grad.shape[1]), dtype=weight_dtype),
    ]
    return [x if needed else grad.new_empty(0) for x, needed in zip(gradients, wanted)]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, weight, *_, ctx.training, ctx.in_axis, _ = inputs
    ctx.dtypes = x.dtype, weight.dtype
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(weight, *inputs[3:6], *output[1:])


def _differentiate(ctx: Any, grad: Tensor, *_: object) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    weight, *saved = ctx.saved_tensors
    gradients = _backward_op(grad, weight, saved, *ctx.dtypes, wanted, ctx.training, ctx.in_axis)
    return *(x if needed else None for x, needed in zip(gradients, wanted)), *[None] * 9


if compat.CAN_COMPILE:
    _declare: Any = functools.partial(compat.custom_op, **compat.OUTSIDE_CUDA_GRAPHS)
    _schema = (
        "(Tensor x, Tensor weight, Tensor? bias, Tensor bounds, Tensor host_bounds, Tensor handle,"
        " ScalarType dtype, bool record_amax, bool keep_input, bool training, int in_axis,"
        " bool has_one_scale) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    _forward_op = _declare("fp8ext::experts_linear", _schema, _forward, _fake_forward)
    _schema = (
        "(Tensor grad, Tensor weight, Tensor[] saved, ScalarType x_dtype, ScalarType weight_dtype,"
        " bool[] wanted, bool training, int in_axis) -> Tensor[]"
    )
    _backward_op = _declare("fp8ext::experts_linear_backward", _schema, _backward, _fake_backward)
    _forward_op.register_autograd(_differentiate, setup_context=_save)
