"""A layer's work for autograd, and for torch.compile.

To the compiler the two passes are opaque ops that run the very code of eager mode. So the bytes
are equal, and no layer's state has to be traced.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8ext import _compat
from fp8ext._engine import Engine
from fp8ext._recipe import BLOCK


def linear(
    engine: Engine, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`x` is tokens x features."""
    learn = torch.is_grad_enabled()
    keep_input = learn and weight.requires_grad
    out: Tensor
    if _compat.is_compiling():
        layout = (engine.in_axis, engine.recipe.scaling)
        out = _forward_op(x, weight, bias, engine.handle, dtype, learn, keep_input, *layout)[0]
    else:
        out = _Linear.apply(x, weight, bias, engine, dtype, learn, keep_input)
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, engine: Engine, *options: Any
    ) -> Tensor:
        out, codes, scale_inv = engine.forward(x, weight, bias, *options)
        ctx.save_for_backward(codes, scale_inv, weight)
        ctx.engine, ctx.x_dtype = engine, x.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # it would silently come out as zero
            raise RuntimeError(
                "an FP8 layer has no second derivative, so create_graph=True cannot pass through "
                "it. Leave the layer out with convert's filter."
            )
        wanted = ctx.needs_input_grad[:3]
        gradients = ctx.engine.backward(grad, *ctx.saved_tensors, ctx.x_dtype, wanted)
        return (*gradients, None, None, None, None)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, handle: Tensor, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return Engine.of(handle).forward(x, weight, bias, *options[:3])


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, handle: Tensor, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, _, keep_input, in_axis, scaling = options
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
    )


def _backward(
    grad: Tensor, codes: Tensor, scale_inv: Tensor, weight: Tensor, handle: Tensor, *options: Any
) -> list[Tensor]:
    gradients = Engine.of(handle).backward(grad, codes, scale_inv, weight, *options[:2])
    return [grad.new_empty(0) if one is None else one for one in gradients]


def _fake_backward(
    grad: Tensor, codes: Tensor, scale_inv: Tensor, weight: Tensor, handle: Tensor, *options: Any
) -> list[Tensor]:
    x_dtype, wanted, in_axis = options
    gradients = [
        grad.new_empty((grad.shape[0], weight.shape[in_axis]), dtype=x_dtype),
        weight.new_empty(weight.shape),
        weight.new_empty(grad.shape[1]),
    ]
    return [one if is_wanted else grad.new_empty(0) for one, is_wanted in zip(gradients, wanted)]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, weight, _, handle, *_, ctx.in_axis, _ = inputs
    ctx.x_dtype = x.dtype
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(*output[1:], weight, handle)


def _differentiate(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    gradients = _backward_op(grad, *ctx.saved_tensors, ctx.x_dtype, wanted, ctx.in_axis)
    return (*(one if is_wanted else None for one, is_wanted in zip(gradients, wanted)), *[None] * 6)


if _compat.CAN_COMPILE:
    _forward_op = torch.library.custom_op(
        "fp8ext::linear",
        _forward,
        mutates_args=(),
        schema="(Tensor x, Tensor weight, Tensor? bias, Tensor handle, ScalarType dtype,"
        " bool learn, bool keep_input, int in_axis, str scaling) -> (Tensor, Tensor, Tensor)",
    )
    _backward_op = torch.library.custom_op(
        "fp8ext::linear_backward",
        _backward,
        mutates_args=(),
        schema="(Tensor grad, Tensor codes, Tensor scale_inv, Tensor weight, Tensor handle,"
        " ScalarType x_dtype, bool[] wanted, int in_axis) -> Tensor[]",
    )
    _forward_op.register_fake(_fake_forward)
    _backward_op.register_fake(_fake_backward)
    _forward_op.register_autograd(_differentiate, setup_context=_save)
