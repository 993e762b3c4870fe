"""GEMMs with a weight that is stored as FP8. The other operand keeps its precision.

`data` is outputs x inputs here, and `block` and `scale_inv` are laid out in the same way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8ext._gemm import backends
from fp8ext._gemm.flops import count_gemms
from fp8ext._native import compat
from fp8ext._native.library import ops
from fp8ext._native.transforms import ReverseModeFunction, call_under_transforms
from fp8ext._quant.tensor import decode

_Block = Sequence[int]
_PANEL = 1 << 21  # elements that the CPU decodes at a time, so that they stay in its cache
_SMALL = 16**3  # up to here a GEMM bypasses oneDNN, and old releases sum it in bfloat16
_MULTIPLY = compat.direct(ops.multiply)


def try_inference(
    x: Tensor, data: Tensor, block: _Block, scale_inv: Tensor, bias: Tensor | None
) -> Tensor | None:
    """Return `linear` of an unchecked `x` if the kernel is all that it needs, and else None.

    A GPU takes a few microseconds for a few tokens, so this does the least that it can.
    """
    if not compat.is_plain_eager() or type(x) is not Tensor or _needs_gradient(x, bias):
        return None
    try:
        out: Tensor | None = _MULTIPLY(x, data, block[0], block[1], scale_inv, bias)
    except NotImplementedError:  # for the tensors' device or layout
        return None
    return out


def _needs_gradient(x: Tensor, bias: Tensor | None) -> bool:
    return (
        x.requires_grad or (bias is not None and bias.requires_grad)
    ) and torch.is_grad_enabled()


def linear(
    x: Tensor, data: Tensor, block: _Block, scale_inv: Tensor, bias: Tensor | None
) -> Tensor:
    out: Tensor
    if compat.is_compiling():
        out = _forward_op(x, data, block, scale_inv, bias)
    elif compat.is_transformed():
        tensors = x, data, scale_inv, bias
        out = call_under_transforms(lambda x, data, *rest: linear(x, data, block, *rest), *tensors)
    elif compat.is_in_forward_ad() or _needs_gradient(x, bias):
        out = _Linear.apply(x, data, block, scale_inv, bias)
    else:
        out = _forward(x, data, block, scale_inv, bias)
    return out


def inner_dtype(x: Tensor) -> torch.dtype:
    """Return the type that the weight is dequantized to for torch's GEMM."""
    if x.dtype == torch.bfloat16:
        return x.dtype if backends.allows_bfloat16(x.device) else torch.float32
    return x.dtype if x.is_cuda else torch.float32


def _forward(
    x: Tensor, data: Tensor, block: _Block, scale_inv: Tensor, bias: Tensor | None
) -> Tensor:
    out: Tensor | None = _MULTIPLY(x, data, *block, scale_inv, bias)
    if out is None:
        return _decoded_gemm(x, data, block, scale_inv, bias, axis=0)
    count_gemms(1, x, data)
    return out


def _backward(grad: Tensor, data: Tensor, block: _Block, scale_inv: Tensor) -> Tensor:
    return _decoded_gemm(grad, data, block, scale_inv, None, axis=1)


def _decoded_gemm(
    x: Tensor, data: Tensor, block: _Block, scale_inv: Tensor, bias: Tensor | None, axis: int
) -> Tensor:
    """Multiply by the dequantized weight, whose `axis` the result keeps."""
    tokens, kept = math.prod(x.shape[:-1]), data.shape[axis]
    matrix = x.reshape(tokens, x.shape[-1]).to(inner_dtype(x))
    out = x.new_empty((*x.shape[:-1], kept))
    for start, panel, scales in _panels(data, block, scale_inv, axis):
        left = matrix if x.is_cuda or tokens * panel.numel() > _SMALL else matrix.float()
        inner = left.dtype
        values = decode(panel, "e4m3", block, scales, inner)
        right = values if axis else values.t()
        part = out.view(tokens, kept).narrow(1, start, right.shape[1])
        in_place = inner == x.dtype and part.is_contiguous()
        result = part if in_place else left.new_empty(part.shape)
        if bias is None:
            torch.mm(left, right, out=result)  # autocast leaves out= alone
        else:
            own = bias.narrow(0, start, right.shape[1]).to(x.dtype).to(inner)
            torch.addmm(own, left, right, out=result)
        if not in_place:
            part.copy_(result)
    return out


def _panels(
    data: Tensor, block: _Block, scale_inv: Tensor, axis: int
) -> Iterator[tuple[int, Tensor, Tensor]]:
    if data.is_cuda or data.numel() <= _PANEL:
        yield 0, data, scale_inv
        return
    length, side = data.shape[axis], block[axis]
    unit = math.lcm(side or 1, 16)
    step = max(_PANEL // data.shape[1 - axis] // unit, 1) * unit
    for start in range(0, length, step):
        size = min(step, length - start)
        scales = scale_inv.narrow(axis, start // side, -(-size // side)) if side else scale_inv
        yield start, data.narrow(axis, start, size), scales


def _gradients(backward: Any, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    data, scale_inv = ctx.saved_tensors
    of_x = backward(grad, data, ctx.block, scale_inv) if ctx.needs_input_grad[0] else None
    of_bias = None
    if ctx.bias_dtype is not None and ctx.needs_input_grad[4]:
        of_bias = grad.reshape(math.prod(grad.shape[:-1]), len(data)).sum(0, dtype=ctx.bias_dtype)
    return of_x, None, None, None, of_bias


def _save(ctx: Any, inputs: Sequence[Any], output: object = None) -> None:
    """Save the weight for backward, and nothing of the input: the weight gets no gradient."""
    _, data, ctx.block, scale_inv, bias = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(data, scale_inv)


class _Linear(ReverseModeFunction):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("FP8 weights have no second derivative: leave create_graph out")
        return _gradients(_backward, ctx, grad)


def _fake(axis: int) -> Any:
    return lambda x, data, *_: x.new_empty((*x.shape[:-1], data.shape[axis]))


if compat.CAN_COMPILE:
    _OPERANDS = "Tensor x, Tensor data, int[] block, Tensor scale_inv"
    _schema = f"({_OPERANDS}, Tensor? bias) -> Tensor"
    _forward_op = compat.custom_op("fp8ext::stored_linear", _schema, _forward, _fake(0))
    _schema = f"({_OPERANDS}) -> Tensor"
    _backward_op = compat.custom_op("fp8ext::stored_linear_backward", _schema, _backward, _fake(1))
    _forward_op.register_autograd(functools.partial(_gradients, _backward_op), setup_context=_save)
