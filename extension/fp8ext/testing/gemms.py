"""Checks a layer's three GEMMs against the quantized computation in float64.

Products of two FP8 values are exact in float32. With u = 2**-24, K terms in a sum, P the exact GEMM
and A the GEMM of the operands' magnitudes, a result may be off by the sum of:

    (K + 6) u (A + |bias|)   float32 sums in any order, the scales and the bias. On tensor cores K
                             counts their instructions, whose results are all that float32 adds.
    2**-8 |P|                if the inner GEMM rounds to bfloat16; on a GPU, which may round each
                             part of a split sum, 2**-8 (|P| + A)
    tensor_cores.py          what the short accumulator of FP8 tensor cores can lose
    the result's own rounding; twice on tensor cores, where a bias or scales may come afterwards
    the bias's rounding      to the result's type, on tensor cores under autocast, as in nn.Linear
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import fp8ext
from fp8ext._quant.granularity import Granularity
from fp8ext.testing import reference, tensor_cores
from fp8ext.testing.parity import block_numbers
from fp8ext.testing.tensor_cores import Operand


def _granularity(recipe: fp8ext.Recipe, role: str, axis: int) -> Granularity:
    if recipe.scaling == "rowwise":
        return ("column", "row")[axis]
    if recipe.scaling == "blockwise":
        return (128, 128) if role == "weight" else ((128, 1), (1, 128))[axis]
    return "tensor"


def _operand(
    x: Tensor, recipe: fp8ext.Recipe, role: str, axis: int, scale: float | None
) -> Operand:
    """Return `x` as a GEMM along `axis` sees it, with that axis last."""
    format = "e5m2" if (role, recipe.format) == ("gradient", "hybrid") else "e4m3"
    options: dict[str, Any] = {"margin": recipe.margin, "power_of_two": recipe.power_of_two}
    granularity = _granularity(recipe, role, axis)
    options = {"scale": scale} if scale else options
    q = fp8ext.quantize(x.cpu(), format, granularity=granularity, **options)
    values = [reference.decode(code, format) for code in range(256)]
    scales = q.scale_inv.double().flatten()[block_numbers(x.shape, granularity)]
    unscaled = torch.tensor(values, dtype=torch.float64)[q.codes.long()]
    return Operand(unscaled, scales, format) if axis else Operand(unscaled.t(), scales.t(), format)


def _assert_gemm(
    name: str,
    found: Tensor,
    a: Operand,
    b: Operand,
    backend: str,
    *,
    bias: Tensor | None = None,
    fast: bool = False,
) -> None:
    """Check that `found` is `a @ b.T + bias`."""
    x, y = a.values, b.values.t()
    exact, magnitude, additions = x @ y, x.abs() @ y.abs(), float(len(y))
    addend = exact.new_zeros(()) if bias is None else bias.detach().cpu().double()
    wanted, kind = exact + addend, torch.finfo(found.dtype)
    if found.shape != wanted.shape:
        raise AssertionError(f"{name} has the shape {found.shape}, not {wanted.shape}")
    error = found.detach().cpu().double() - wanted
    allowed = torch.zeros_like(wanted)
    if backend == "bfloat16":
        allowed = 2**-8 * (exact.abs() + magnitude * found.is_cuda)
    if backend == "cublaslt":
        group = tensor_cores.group_size(found.device)
        below, above = tensor_cores.error_bounds(a, b, group, fast=fast)
        allowed, additions = torch.where(error < 0, below, above), additions / group
        allowed += kind.eps / 2 * (exact.abs() + allowed)
        allowed += (addend.to(found.dtype).double() - addend).abs()
    allowed += (additions + 6) * 2**-24 * (magnitude + addend.abs())
    allowed += kind.eps / 2 * (wanted.abs() + allowed + kind.tiny)
    if not bool((error.abs() <= allowed).all()):
        worst = (error.abs() / allowed.clamp(min=1e-300)).max().item()
        raise AssertionError(f"{name} is off by {worst:.3g} times what {backend} is allowed")


def assert_layer_matches(
    layer: Any, x: Tensor, grad: Tensor, *, scales: dict[str, float] | None = None
) -> Tensor:
    """Run a converted layer forward and backward, check all results, and return the output.

    `scales` holds the scales that delayed scaling should use for "input", "weight" and "gradient".
    """
    x = x.detach().requires_grad_()
    out: Tensor = layer(x)
    parameters = [param for param in (layer.weight, layer.bias) if param is not None]
    x_grad, weight_grad, *bias_grad = torch.autograd.grad(out, [x, *parameters], grad)
    backend = fp8ext.stats(layer).layers[0].backend

    weight = layer.weight.detach()
    if not isinstance(layer, torch.nn.Linear):
        weight, weight_grad = weight.t(), weight_grad.t()
    outputs, inputs = weight.shape
    tokens, grad = x.detach().reshape(-1, inputs), grad.reshape(-1, outputs)
    tensors = {"input": tokens, "weight": weight, "gradient": grad}

    def seen(role: str, axis: int) -> Operand:
        return _operand(tensors[role], layer.recipe, role, axis, (scales or {}).get(role))

    flat_out, flat_grad = out.reshape(-1, outputs), x_grad.reshape(-1, inputs)
    fast = layer.recipe.fast_accumulation and layer.recipe.scaling != "blockwise"
    operands = seen("input", 1), seen("weight", 1)
    _assert_gemm("the output", flat_out, *operands, backend, bias=layer.bias, fast=fast)
    operands = seen("gradient", 1), seen("weight", 0)
    _assert_gemm("the input's gradient", flat_grad, *operands, backend)
    operands = seen("gradient", 0), seen("input", 0)
    _assert_gemm("the weight's gradient", weight_grad, *operands, backend)
    for found in bias_grad:  # which is not quantized
        plain = tensors["gradient"].cpu().double().t()
        ones = torch.ones_like(plain)
        operands = Operand(ones[:1], ones[:1], ""), Operand(plain, ones, "")
        _assert_gemm("the bias's gradient", found[None], *operands, "float32")
    return out
