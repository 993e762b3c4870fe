"""Connects a layer's passes to autograd, and to torch.compile.

To the compiler the two passes are opaque ops that run the very code of eager mode. So the bytes
are equal, and no layer's state has to be traced.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8ext._distributed.fsdp import fp8_data_of, is_sharded
from fp8ext._linear.passes import LinearPasses, SavedInput
from fp8ext._native import compat
from fp8ext._native.transforms import ReverseModeFunction, call_under_transforms
from fp8ext._quant.recipe import BLOCK


def linear(
    passes: LinearPasses,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    training: bool,
) -> Tensor:
    """Return the layer's output for `x`, which is tokens x features."""
    record_amax = torch.is_grad_enabled()
    keep_input = record_amax and weight.requires_grad
    if compat.is_compiling():
        state = passes.scaling
        options = dtype, record_amax, keep_input, training, state.in_axis, state.recipe.scaling
        out: Tensor = _forward_op(x, weight, bias, passes.handle, *options)[0]
        return out
    if type(weight) is not torch.nn.Parameter and is_sharded(weight):
        raise RuntimeError(
            "the weight of this FP8 layer is a DTensor. Under FSDP2, call the module that "
            "fully_shard was given. Tensor parallelism is not supported."
        )
    if compat.is_transformed():
        plain = functools.partial(linear, passes, dtype=dtype, training=training)
        return call_under_transforms(plain, x, weight, bias)
    return _apply(x, weight, bias, (passes, dtype, record_amax, keep_input, training))


class _Linear(ReverseModeFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rest: Any) -> Tensor:
        passes: LinearPasses = rest[0]
        ctx.passes, ctx.x_dtype, ctx.training = passes, x.dtype, rest[-1]
        out, saved = passes.forward(x, fp8_data_of(weight), bias, *rest[1:])
        data, scale_inv, ctx.transposed = saved
        ctx.save_for_backward(data, scale_inv, weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # it would silently come out as zero
            raise RuntimeError(
                "an FP8 layer has no second derivative, so create_graph=True cannot pass through "
                "it. Leave the layer out with convert's filter."
            )
        data, scale_inv, weight = ctx.saved_tensors
        saved, dtypes = SavedInput(data, scale_inv, ctx.transposed), (ctx.x_dtype, weight.dtype)
        options = dtypes, ctx.needs_input_grad, ctx.training
        return *ctx.passes.backward(grad, saved, fp8_data_of(weight), *options), None


_apply: Callable[..., Tensor] = compat.direct_apply(_Linear)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, handle: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    """Run the forward pass. It returns the saved layout, which may change after tracing."""
    out, saved = LinearPasses.from_handle(handle).forward(x, weight, bias, *options[:4])
    return out, saved.data, saved.scale_inv, handle.new_full((), saved.transposed)


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, handle: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    dtype, _, keep_input, _, in_axis, scaling = options
    tokens, features = x.shape
    scales = 1
    if scaling == "rowwise":
        scales = features if tokens > 0 else 0
    elif scaling == "blockwise":
        scales = (tokens + BLOCK - 1) // BLOCK * features
    return (
        x.new_empty((tokens, weight.shape[1 - in_axis]), dtype=dtype),
        x.new_empty(x.numel() if keep_input else 0, dtype=torch.uint8),
        x.new_empty(scales if keep_input else 0, dtype=torch.float32),
        handle.new_empty(()),
    )


def _backward(
    grad: Tensor, saved: Sequence[Tensor], weight: Tensor, handle: Tensor, *options: Any
) -> list[Tensor]:
    *dtypes, wanted, training, _ = options
    kept = SavedInput(saved[0], saved[1], bool(saved[2]))
    passes = LinearPasses.from_handle(handle)
    gradients = passes.backward(grad, kept, weight, dtypes, wanted, training)
    return [grad.new_empty(0) if gradient is None else gradient for gradient in gradients]


def _fake_backward(
    grad: Tensor, saved: Sequence[Tensor], weight: Tensor, handle: Tensor, *options: Any
) -> list[Tensor]:
    x_dtype, weight_dtype, wanted, _, in_axis = options
    gradients = [
        grad.new_empty((grad.shape[0], weight.shape[in_axis]), dtype=x_dtype),
        grad.new_empty(weight.shape, dtype=weight_dtype),
        grad.new_empty(grad.shape[1], dtype=weight_dtype),
    ]
    return [x if needed else grad.new_empty(0) for x, needed in zip(gradients, wanted)]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, weight, _, handle, *_, ctx.training, ctx.in_axis, _ = inputs
    ctx.dtypes = x.dtype, weight.dtype
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(*output[1:], weight, handle)


def _differentiate(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    *saved, weight, handle = ctx.saved_tensors
    options = *ctx.dtypes, wanted, ctx.training, ctx.in_axis
    gradients = _backward_op(grad, saved, weight, handle, *options)
    return *(x if needed else None for x, needed in zip(gradients, wanted)), *[None] * 7


if compat.CAN_COMPILE:
    # Inductor must not capture them: a cached weight would land in its graph's memory, and the
    # host would no longer see the passes that end a step.
    _declare: Any = functools.partial(compat.custom_op, **compat.OUTSIDE_CUDA_GRAPHS)
    _schema = (
        "(Tensor x, Tensor weight, Tensor? bias, Tensor handle, ScalarType dtype, bool record_amax,"
        " bool keep_input, bool training, int in_axis, str scaling)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    )
    _forward_op = _declare("fp8ext::linear", _schema, _forward, _fake_forward)
    _schema = (
        "(Tensor grad, Tensor[] saved, Tensor weight, Tensor handle, ScalarType x_dtype,"
        " ScalarType weight_dtype, bool[] wanted, bool training, int in_axis) -> Tensor[]"
    )
    _backward_op = _declare("fp8ext::linear_backward", _schema, _backward, _fake_backward)
    _forward_op.register_autograd(_differentiate, setup_context=_save)
