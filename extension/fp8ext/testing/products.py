"""A layer's three products against the quantized computation in float64.

Products of two FP8 values are exact in float32. With u = 2**-24, a depth of K, P the exact product
and A the product of the operands' magnitudes, a result may be off by the sum of:

    (K + 6) u (A + |bias|)   float32 sums in any order, the scales and the bias
    2**-8 |P|                if the inner GEMM rounds to bfloat16; on a GPU, which may round each
                             part of a split sum, 2**-8 (|P| + A)
    (32 + K / 32) 2**-13 A   on tensor cores, taking them to cut each of 32 products and each
                             partial sum to 14 bits
    the result's own rounding; twice on tensor cores, where a bias may be added afterwards
"""

from __future__ import annotations

from typing import Any

import torch

import fp8ext
from fp8ext._blocks import Granularity
from fp8ext.testing import reference
from fp8ext.testing.parity import block_numbers


def _granularity(recipe: fp8ext.Recipe, role: str, axis: int) -> Granularity:
    if recipe.scaling == "rowwise":
        return ("column", "row")[axis]
    if recipe.scaling == "blockwise":
        return (128, 128) if role == "weight" else ((128, 1), (1, 128))[axis]
    return "tensor"


def _values(
    x: torch.Tensor, recipe: fp8ext.Recipe, role: str, axis: int, scale: float | None
) -> torch.Tensor:
    """`x` as a product along `axis` sees it, in float64."""
    format = "e5m2" if (role, recipe.format) == ("gradient", "hybrid") else "e4m3"
    options: dict[str, Any] = {"margin": recipe.margin, "power_of_two": recipe.power_of_two}
    granularity = _granularity(recipe, role, axis)
    q = fp8ext.quantize(
        x.cpu(), format, granularity=granularity, **({"scale": scale} if scale else options)
    )
    table = torch.tensor(
        [reference.decode(code, format) for code in range(256)], dtype=torch.float64
    )
    return (
        table[q.codes.long()] * q.scale_inv.double().flatten()[block_numbers(x.shape, granularity)]
    )


def _assert_product(
    name: str,
    found: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | float,
    backend: str,
) -> None:
    product, magnitude, depth = a @ b, a.abs() @ b.abs(), a.shape[1]
    wanted = product + bias
    allowed = (depth + 6) * 2**-24 * (magnitude + torch.as_tensor(bias).abs())
    if backend == "bfloat16":
        allowed += 2**-8 * (product.abs() + magnitude * found.is_cuda)
    kind = torch.finfo(found.dtype)
    if backend == "cublaslt":
        allowed += (32 + depth / 32) * 2**-13 * magnitude + kind.eps / 2 * product.abs()
    allowed += kind.eps / 2 * (wanted.abs() + allowed + kind.tiny)
    if found.shape != wanted.shape:
        raise AssertionError(f"{name} has the shape {found.shape}, not {wanted.shape}")
    error = (found.detach().cpu().double() - wanted).abs()
    if not bool((error <= allowed).all()):
        worst = (error / allowed.clamp(min=1e-300)).max().item()
        raise AssertionError(f"{name} is off by {worst:.3g} times what {backend} is allowed")


def assert_layer_matches(
    layer: Any, x: torch.Tensor, grad: torch.Tensor, *, scales: dict[str, float] | None = None
) -> torch.Tensor:
    """Runs a converted layer forward and backward, checks all results, and returns the output.

    `scales` holds the scales that delayed scaling should use for "input", "weight" and "gradient".
    """
    x = x.detach().requires_grad_()
    out: torch.Tensor = layer(x)
    parameters = [one for one in (layer.weight, layer.bias) if one is not None]
    x_grad, weight_grad, *bias_grad = torch.autograd.grad(out, [x, *parameters], grad)
    backend = fp8ext.stats(layer).layers[0].backend

    weight = layer.weight.detach()
    if not isinstance(layer, torch.nn.Linear):
        weight, weight_grad = weight.t(), weight_grad.t()
    outputs, inputs = weight.shape
    tensors = {
        "input": x.detach().reshape(-1, inputs),
        "weight": weight,
        "gradient": grad.reshape(-1, outputs),
    }

    def seen(role: str, axis: int) -> torch.Tensor:
        return _values(tensors[role], layer.recipe, role, axis, (scales or {}).get(role))

    bias = 0.0 if layer.bias is None else layer.bias.detach().cpu().double()
    flat_out, flat_grad = out.reshape(-1, outputs), x_grad.reshape(-1, inputs)
    _assert_product("the output", flat_out, seen("input", 1), seen("weight", 1).t(), bias, backend)
    _assert_product(
        "the input's gradient", flat_grad, seen("gradient", 1), seen("weight", 0), 0.0, backend
    )
    _assert_product(
        "the weight's gradient",
        weight_grad,
        seen("gradient", 0).t(),
        seen("input", 0),
        0.0,
        backend,
    )
    for found in bias_grad:  # which is not quantized
        plain = tensors["gradient"].cpu().double()
        _assert_product(
            "the bias's gradient", found[None], plain.new_ones(1, len(plain)), plain, 0.0, "float32"
        )
    return out
