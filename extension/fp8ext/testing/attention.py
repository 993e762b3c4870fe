"""Checks attention against its definition in float64, and a ring of ranks against one rank."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import fp8ext
from fp8ext._attention import flash
from fp8ext._attention.arguments import Segments
from fp8ext._distributed import collectives
from fp8ext._distributed.collectives import ProcessGroup
from fp8ext._gemm import backends
from fp8ext._quant.recipe import Recipe, checked_recipe
from fp8ext.testing.sharding import raise_on_all

_NAMES = ("the output", "dQ", "dK", "dV")


def assert_attention_matches(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    segments: Segments = None,
    smooth_keys: bool = False,
    recipe: Recipe | None = None,
    group: ProcessGroup = None,
    layout: str = "contiguous",
    scale: float | None = None,
) -> list[Tensor]:
    """Run and check both passes of `fp8ext.attention`. Return the output and gradients.

    The tensors are those of the whole sequence, and `grad` is the output's gradient. With `group`,
    every rank passes the same ones, and its slice of the results is also checked against those of
    one rank. The reference holds all the scores, so keep the sequence short.
    """
    recipe = checked_recipe(recipe)
    options: dict[str, Any] = {"causal": causal, "recipe": recipe, "scale": scale}
    options.update(window=window, segments=segments, smooth_keys=smooth_keys)
    wanted, allowed = reference(q, k, v, grad, **options)
    results = run(q, k, v, grad, **options)
    faults = _faults(results, wanted, allowed, "the float64 reference")
    if group is None:
        if faults:
            raise AssertionError("; ".join(faults))
        return results

    def own(*tensors: Tensor) -> list[Tensor]:
        return [fp8ext.sequence_slice(x, group, layout=layout) for x in tensors]

    if isinstance(segments, Tensor):
        options["segments"] = own(segments[..., None])[0][..., 0]
    elif segments:
        options["segments"] = tuple(x[..., 0] for x in own(*(x[..., None] for x in segments)))
    alone, results = own(*results), run(*own(q, k, v, grad), group=group, layout=layout, **options)
    faults += _faults(results, own(*wanted), own(*allowed), "its slice of the float64 reference")
    faults += _faults(results, alone, own(*allowed), "one rank's")
    raise_on_all(faults, collectives.checked_group(group), q.device)
    return results


def run(*tensors: Tensor, **options: Any) -> list[Tensor]:
    """Return the output and the gradients, from Q, K, V and the output's gradient."""
    leaves = [x.detach().requires_grad_() for x in tensors[:3]]
    out = fp8ext.attention(*leaves, **options)
    return [out.detach(), *torch.autograd.grad(out, leaves, tensors[3])]


def _faults(
    results: list[Tensor], wanted: list[Tensor], allowed: list[Tensor], other: str
) -> list[str]:
    faults = []
    for name, found, expected, bound in zip(_NAMES, results, wanted, allowed):
        if found.shape != expected.shape:
            faults.append(f"{name} has the shape {tuple(found.shape)}")
        elif wrong := int((~((found.cpu().double() - expected.cpu()).abs() <= bound)).sum()):
            faults.append(f"{wrong} of {found.numel()} values of {name} differ from {other}")
    return faults


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    segments: Segments = None,
    smooth_keys: bool = False,
    recipe: Recipe | None = None,
    scale: float | None = None,
    factors: Tensor | float = 1.0,
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the four results by autograd in float64, and how far off each value may be.

    `factors` multiply the attention weights, as dropout does.
    """
    recipe, scale = checked_recipe(recipe), scale or q.shape[3] ** -0.5
    kind, narrow = torch.finfo(q.dtype), q.dtype != torch.float32
    in_bfloat16 = narrow and backends.allows_bfloat16(q.device)
    in_bfloat16 &= flash.can_fuse(q.device, torch.bfloat16, q.shape[3], v.shape[3])
    if segments is None:
        segments = torch.zeros(len(q), q.shape[2]), torch.zeros(len(k), k.shape[2])
    elif isinstance(segments, Tensor):
        segments = segments[:, k.shape[2] - q.shape[2] :], segments
    asking, offered = (x.cpu()[:, None, :, None] for x in segments)
    behind = torch.arange(-q.shape[2], 0)[:, None] - torch.arange(-k.shape[2], 0)
    seen = (asking == offered.transpose(2, 3)) & (asking >= 0)
    seen &= (behind.abs() < (window or sum(behind.shape))) & ((behind >= 0) | (not causal))
    q, grad = (x.cpu().masked_fill(asking < 0, 0) for x in (q, grad))
    k, v = (x.cpu().masked_fill(offered < 0, 0) for x in (k, v))
    if smooth_keys:
        mean = k.double().sum(2, keepdim=True) / (offered >= 0).sum(2, keepdim=True).clamp(min=1)
        k = (k - mean.float()).masked_fill(offered < 0, 0)
    formats = ["e4m3"] * 3 + ["e5m2" if recipe.format == "hybrid" else "e4m3"]
    q, k, v, grad = (
        fp8ext.quantize(x, format, margin=recipe.margin, power_of_two=recipe.power_of_two)
        .dequantize()
        .double()
        for x, format in zip((q, k, v, grad), formats)
    )
    leaves, shared = [x.requires_grad_() for x in (q, k, v)], q.shape[1] // k.shape[1]
    keys, values = k.repeat_interleave(shared, 1), v.repeat_interleave(shared, 1)
    scores = q @ keys.transpose(2, 3) * scale
    p = scores.masked_fill(~seen, -1e300).softmax(3) * seen
    out = p * factors @ values
    wanted = [out.detach(), *torch.autograd.grad(out, leaves, grad)]

    # The same sums over magnitudes, since a rounding error is relative to a term, not to a sum.
    q, keys, values, grad, p = (x.detach().abs() for x in (q, keys, values, grad, p))
    out, dp = p * factors @ values, grad @ values.transpose(2, 3) * factors
    ds = p * (dp + (grad * out).sum(3, keepdim=True)) * scale
    by_head = (len(k), k.shape[1], shared, k.shape[2])
    dk, dv = ((a.transpose(2, 3) @ b) for a, b in ((ds, q), (p * factors, grad)))
    sizes = [out, ds @ keys, *(x.view(*by_head, x.shape[3]).sum(2) for x in (dk, dv))]

    magnitudes = q @ keys.transpose(2, 3) * scale
    largest = magnitudes.max().item() if magnitudes.numel() else 0.0
    terms = 2 * q.shape[3] * largest + v.shape[3] + k.shape[2] + shared * q.shape[2] + 32
    relative = terms * 2**-24 + kind.eps + (largest + 4) * 2**-8 * in_bfloat16
    floor = kind.tiny * kind.eps
    return wanted, [relative * size + floor for size in sizes]
