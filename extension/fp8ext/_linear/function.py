"""Connects a layer's passes to autograd."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8ext._distributed.fsdp import STILL_SHARDED, fp8_data_of, is_sharded
from fp8ext._linear import compiled, parallel_function
from fp8ext._linear.passes import NO_SECOND_DERIVATIVE, LinearPasses, SavedInput
from fp8ext._native import compat
from fp8ext._native.transforms import ReverseModeFunction, call_under_transforms


def linear(
    passes: LinearPasses,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    training: bool,
    is_hooked: bool = False,
) -> Tensor:
    """Return the layer's output for `x`, whose last dimension has the features."""
    if passes.scaling.split is not None:
        return parallel_function.linear(passes, x, weight, bias, dtype, training)
    if x.dim() == 2:
        return _of_matrix(passes, x, x, weight, bias, dtype, training, is_hooked)
    *leading, features = x.shape
    matrix = x.reshape(math.prod(leading), features)
    out = _of_matrix(passes, matrix, x, weight, bias, dtype, training, is_hooked)
    return out.view(*leading, out.shape[1])


def _of_matrix(
    passes: LinearPasses,
    x: Tensor,
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    training: bool,
    is_hooked: bool,
) -> Tensor:
    record_amax = torch.is_grad_enabled()
    keep_input = record_amax and weight.requires_grad
    if compat.is_compiling():
        return compiled.linear(passes, x, weight, bias, dtype, record_amax, keep_input, training)
    if type(weight) is not torch.nn.Parameter and is_sharded(weight):
        raise RuntimeError(STILL_SHARDED)
    if compat.is_transformed():
        plain = functools.partial(linear, passes, dtype=dtype, training=training)
        return call_under_transforms(plain, x, weight, bias)
    return _apply(
        x, weight, bias, (passes, source, is_hooked, dtype, record_amax, keep_input, training)
    )


class _Linear(ReverseModeFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rest: Any) -> Tensor:
        passes: LinearPasses = rest[0]
        ctx.passes, ctx.x_dtype, ctx.training = passes, x.dtype, rest[-1]
        out, saved, ctx.cast = passes.forward(x, fp8_data_of(weight), bias, *rest[1:])
        data, scale_inv, ctx.transposed = saved
        ctx.save_for_backward(data, scale_inv, weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # it would silently come out as zero
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        ctx.cast.tensors.clear()  # from here on, the input may change unseen
        data, scale_inv, weight = ctx.saved_tensors
        saved, dtypes = SavedInput(data, scale_inv, ctx.transposed), (ctx.x_dtype, weight.dtype)
        options = dtypes, ctx.needs_input_grad, ctx.training
        return *ctx.passes.backward(grad, saved, fp8_data_of(weight), *options), None


_apply: Callable[..., Tensor] = compat.direct_apply(_Linear)
