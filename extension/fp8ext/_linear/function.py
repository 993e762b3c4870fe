"""A layer's work for autograd, and for torch.compile.

To the compiler the two passes are opaque ops that run the very code of eager mode. So the bytes
are equal, and no layer's state has to be traced.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8ext._distributed.fsdp import fp8_data_of, is_sharded
from fp8ext._linear.passes import Engine, SavedInput
from fp8ext._native import compat
from fp8ext._quant.recipe import BLOCK


def linear(
    engine: Engine, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`x` is tokens x features."""
    record_amax = torch.is_grad_enabled()
    keep_input = record_amax and weight.requires_grad
    out: Tensor
    if compat.is_compiling():
        layout = (engine.in_axis, engine.recipe.scaling)
        out = _forward_op(x, weight, bias, engine.handle, dtype, record_amax, keep_input, *layout)[
            0
        ]
    elif type(weight) is not torch.nn.Parameter and is_sharded(weight):
        raise RuntimeError(
            "the weight of this FP8 layer is a DTensor. Under FSDP2, call the module that "
            "fully_shard was given. Tensor parallelism is not supported."
        )
    else:
        out = _apply(x, weight, bias, (engine, dtype, record_amax, keep_input))
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rest: Any) -> Tensor:
        engine: Engine = rest[0]
        out, (data, scale_inv, ctx.transposed) = engine.forward(
            x, fp8_data_of(weight), bias, *rest[1:]
        )
        ctx.save_for_backward(data, scale_inv, weight)
        ctx.engine, ctx.x_dtype = engine, x.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # it would silently come out as zero
            raise RuntimeError(
                "an FP8 layer has no second derivative, so create_graph=True cannot pass through "
                "it. Leave the layer out with convert's filter."
            )
        data, scale_inv, weight = ctx.saved_tensors
        of_x, of_weight, of_bias = ctx.engine.backward(
            grad,
            SavedInput(data, scale_inv, ctx.transposed),
            fp8_data_of(weight),
            ctx.x_dtype,
            weight.dtype,
            ctx.needs_input_grad,
        )
        return of_x, of_weight, of_bias, None


_apply = compat.direct_apply(_Linear)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, handle: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    """The saved layout is a result, since the back end may change after a graph is traced."""
    out, saved = Engine.of(handle).forward(x, weight, bias, *options[:3])
    return out, saved.codes, saved.scale_inv, handle.new_full((), saved.transposed)


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, handle: Tensor, *options: Any
) -> tuple[Tensor, ...]:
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
        handle.new_empty(()),
    )


def _backward(
    grad: Tensor, saved: Sequence[Tensor], weight: Tensor, handle: Tensor, *options: Any
) -> list[Tensor]:
    x_dtype, weight_dtype, wanted, _ = options
    kept = SavedInput(saved[0], saved[1], bool(saved[2]))
    gradients = Engine.of(handle).backward(grad, kept, weight, x_dtype, weight_dtype, wanted)
    return [grad.new_empty(0) if gradient is None else gradient for gradient in gradients]


def _fake_backward(
    grad: Tensor, saved: Sequence[Tensor], weight: Tensor, handle: Tensor, *options: Any
) -> list[Tensor]:
    x_dtype, weight_dtype, wanted, in_axis = options
    gradients = [
        grad.new_empty((grad.shape[0], weight.shape[in_axis]), dtype=x_dtype),
        grad.new_empty(weight.shape, dtype=weight_dtype),
        grad.new_empty(grad.shape[1], dtype=weight_dtype),
    ]
    return [
        gradient if is_wanted else grad.new_empty(0)
        for gradient, is_wanted in zip(gradients, wanted)
    ]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, weight, _, handle, *_, ctx.in_axis, _ = inputs
    ctx.dtypes = x.dtype, weight.dtype
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(*output[1:], weight, handle)


def _differentiate(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    *saved, weight, handle = ctx.saved_tensors
    gradients = _backward_op(grad, saved, weight, handle, *ctx.dtypes, wanted, ctx.in_axis)
    return (
        *(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted)),
        *[None] * 6,
    )


if compat.CAN_COMPILE:
    # Inductor must not capture them: a cached weight would land in its graph's memory, and the
    # host would no longer see the passes that end a step.
    _forward_op = torch.library.custom_op(
        "fp8ext::linear",
        _forward,
        mutates_args=(),
        schema="(Tensor x, Tensor weight, Tensor? bias, Tensor handle, ScalarType dtype,"
        " bool learn, bool keep_input, int in_axis, str scaling)"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        **compat.OUTSIDE_CUDA_GRAPHS,
    )
    _backward_op = torch.library.custom_op(
        "fp8ext::linear_backward",
        _backward,
        mutates_args=(),
        schema="(Tensor grad, Tensor[] saved, Tensor weight, Tensor handle, ScalarType x_dtype,"
        " ScalarType weight_dtype, bool[] wanted, int in_axis) -> Tensor[]",
        **compat.OUTSIDE_CUDA_GRAPHS,
    )
    _forward_op.register_fake(_fake_forward)
    _backward_op.register_fake(_fake_backward)
    _forward_op.register_autograd(_differentiate, setup_context=_save)
