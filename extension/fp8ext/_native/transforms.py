"""Runs a function with its own backward pass under torch.func's `grad`, `vjp` and `vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

_Function = Callable[..., Any]


def call_under_transforms(function: _Function, *tensors: Tensor | None) -> Tensor:
    """Return `function(*tensors)`. It is given plain tensors, and `vmap`'s one sample at a time.

    Its backward pass runs it again, as activation checkpointing does.
    """
    out: Tensor = _Forward.apply(lambda *plain: (function(*plain),), *tensors)[0]
    return out


class ReverseModeFunction(torch.autograd.Function):
    """The base of fp8ext's autograd functions."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise RuntimeError("fp8ext has no forward-mode derivative. Use vjp or jacrev.")


class _Call(ReverseModeFunction):
    """Calls a function from tensors to a tuple of tensors. It cannot be differentiated."""

    @staticmethod
    def forward(function: _Function, *tensors: Tensor | None) -> Any:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: object) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError("fp8ext has no second derivative, as for hessian or a grad of grad")

    @classmethod
    def vmap(cls, info: Any, dims: Sequence[int | None], function: _Function, *tensors: Any) -> Any:
        if info.batch_size == 0:
            raise RuntimeError("fp8ext cannot be mapped over an empty batch")
        samples = (
            [x if dim is None else x.select(dim, index) for x, dim in zip(tensors, dims[1:])]
            for index in range(info.batch_size)
        )
        results = zip(*(cls.apply(function, *sample) for sample in samples))
        return tuple(map(torch.stack, results)), 0


class _Forward(_Call):
    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        wanted = ctx.needs_input_grad[1:]
        pullback = functools.partial(_gradients, ctx.function, wanted)
        found = iter(_Call.apply(pullback, *grads, *ctx.saved_tensors))
        return None, *(next(found) if needed else None for needed in wanted)


def _gradients(
    function: _Function, wanted: Sequence[bool], grad: Tensor, *tensors: Tensor | None
) -> tuple[Tensor, ...]:
    leaves = [x if x is None else x.detach().requires_grad_(w) for x, w in zip(tensors, wanted)]
    with torch.enable_grad():
        out = function(*leaves)
    return torch.autograd.grad(out, [x for x in leaves if x is not None and x.requires_grad], grad)
