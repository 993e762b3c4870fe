"""Attention on operands that are stored and sent as FP8: arguments, autograd and torch.compile."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8ext._attention.passes import AttentionPasses, global_amaxes
from fp8ext._attention.ring import Ring, check_layout
from fp8ext._distributed import collectives
from fp8ext._distributed.collectives import ProcessGroup
from fp8ext._native import compat
from fp8ext._native.transforms import ReverseModeFunction, call_under_transforms
from fp8ext._quant.casts import DTYPES
from fp8ext._quant.recipe import Recipe, Role, checked_recipe

_DEFAULT = Recipe()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    recipe: Recipe | None = None,
    group: ProcessGroup = None,
    layout: str = "contiguous",
    scale: float | None = None,
) -> Tensor:
    """Return exact attention on Q, K, V and the output's gradient, each quantized to FP8.

    Args:
        q: (batch, heads, queries, dim).
        k: (batch, key heads, keys, dim). Each key head serves a run of query heads.
        v: (batch, key heads, keys, any dim).
        causal: A query sees no later key. There must be as many keys as queries.
        recipe: Its `format`, `margin` and `power_of_two` count. The scaling is always current,
            with one scale for a tensor.
        group: The ranks that share the sequence, as a process group or a DeviceMesh of one
            dimension. Each passes its `sequence_slice`, and gets that of the output.
        layout: How the sequence was sliced: "contiguous" or "balanced".
        scale: Of the scores. By default `1 / sqrt(dim)`.
    """
    if group is not None:
        if compat.is_transformed():
            raise RuntimeError("attention across ranks does not work under torch.func")
        out: Tensor = _across_ranks(group, q, k, v, causal, recipe, layout, scale)
        return out
    settings = _settings(q, k, v, causal, recipe, layout, scale)
    if compat.is_compiling():
        out = _forward_op(q, k, v, *settings)[0]
    elif compat.is_transformed():
        passes = AttentionPasses(*settings)
        out = call_under_transforms(lambda *qkv: _Attention.apply(*qkv, passes, None), q, k, v)
    else:
        out = _Attention.apply(q, k, v, AttentionPasses(*settings), None)
    return out


@compat.outside_compile
def _across_ranks(group: ProcessGroup, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    ring, (causal, _, layout, _) = Ring.of(collectives.checked_group(group)), options
    try:
        passes = AttentionPasses(*_settings(q, k, v, *options), ring, layout)
        if causal and layout == "balanced" and ring.size > 1 and q.shape[2] % 2:
            raise ValueError(f"a balanced slice has two equal halves, but this has {q.shape[2]}")
    except (TypeError, ValueError) as error:
        # The other ranks are waiting in the reduction, and must hear of it.
        device = q.device if isinstance(q, Tensor) else torch.device("cpu")
        global_amaxes([f"bad arguments ({error})"], ring, torch.zeros(3, device="cpu"), device)
        raise
    record_amax = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    lines = [
        *(f"{name} of shape {tuple(x.shape)}" for name, x in zip("qkv", (q, k, v))),
        *(f"{name}={value!r}" for name, value in passes._asdict().items() if name != "ring"),
        "a backward pass to come" if record_amax else "no need of gradients",
    ]
    amaxes = global_amaxes(lines, ring, passes.amaxes(q, k, v), q.device)
    out: Tensor = _Attention.apply(q, k, v, passes, amaxes)
    return out


def _settings(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    recipe: Recipe | None,
    layout: str,
    scale: float | None,
) -> tuple[bool, float, torch.dtype, str, int, bool]:
    """Check the arguments, and return the first fields of `AttentionPasses`."""
    _check_tensors(q, k, v)
    check_layout(layout)
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, not {causal!r}")
    if causal and q.shape[2] != k.shape[2]:
        raise ValueError(
            f"causal attention needs as many keys as queries, not {k.shape[2]} for {q.shape[2]}"
        )
    if scale is None:
        scale = 1 / math.sqrt(q.shape[3])
    elif isinstance(scale, bool) or not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a float, not {type(scale).__name__}")
    elif not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}")
    dtype = compat.autocast_dtype(q)
    if dtype is None and not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}. Cast them, or use torch.autocast."
        )
    recipe = _DEFAULT if recipe is None else checked_recipe(recipe)
    scaling = recipe.format_of(Role.GRADIENT), recipe.margin, recipe.power_of_two
    return (causal, float(scale), dtype or q.dtype, *scaling)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in zip("qkv", (q, k, v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
        if x.dtype not in DTYPES:
            raise TypeError(f"{name} must be float32, float16 or bfloat16, not {x.dtype}")
        if not compat.is_dense(x):
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        if x.dim() != 4 or x.shape[1] == 0 or x.shape[3] == 0:
            raise ValueError(f"{name} must be (batch, heads, seq, dim), not {tuple(x.shape)}")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device}, but q is on {q.device}")
    if q.device.type not in ("cpu", "cuda"):
        raise ValueError(f"fp8ext runs on the CPU and on CUDA devices, not on {q.device}")
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise ValueError(
            f"q, k and v of shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)} do not "
            "fit: all share the batch, q and k the dim, and k and v the heads and the length"
        )
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads cannot share {k.shape[1]} key heads evenly")


class _Attention(ReverseModeFunction):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, passes: AttentionPasses, amaxes: Tensor | None
    ) -> Tensor:
        saved = passes.forward(q, k, v, amaxes)
        ctx.save_for_backward(*saved)
        ctx.passes, ctx.dtypes = passes, (q.dtype, k.dtype, v.dtype)
        return saved[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # it would silently come out as zero
            raise RuntimeError("FP8 attention has no second derivative: leave create_graph out")
        return (*ctx.passes.backward(grad, ctx.saved_tensors, ctx.dtypes), None, None)


def _forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> list[Tensor]:
    return AttentionPasses(*settings).forward(q, k, v, None)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> list[Tensor]:
    return [
        q.new_empty((*q.shape[:3], v.shape[3]), dtype=AttentionPasses(*settings).dtype),
        q.new_empty(q.shape[:3], dtype=torch.float32),
        q.new_empty(3, dtype=torch.float32),
        *(x.new_empty(x.shape, dtype=torch.uint8) for x in (q, k, v)),
    ]


def _backward(grad: Tensor, saved: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return AttentionPasses(*rest[3:]).backward(grad, saved, rest[:3])


def _fake_grads(grad: Tensor, saved: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=dtype) for x, dtype in zip(saved[3:], rest)]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.rest = [*(x.dtype for x in inputs[:3]), *inputs[3:]]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output)


def _differentiate(ctx: Any, grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    return (*_backward_op(grads[0], list(ctx.saved_tensors), *ctx.rest), *[None] * 6)


if compat.CAN_COMPILE:
    _SETTINGS = (
        "bool causal, float scale, ScalarType dtype, str gradient_format, int margin,"
        " bool power_of_two) -> Tensor[]"
    )
    _schema = f"(Tensor q, Tensor k, Tensor v, {_SETTINGS}"
    _forward_op = compat.custom_op("fp8ext::attention", _schema, _forward, _fake_forward)
    _schema = f"(Tensor grad, Tensor[] saved, ScalarType q, ScalarType k, ScalarType v, {_SETTINGS}"
    _backward_op = compat.custom_op("fp8ext::attention_backward", _schema, _backward, _fake_grads)
    _forward_op.register_autograd(_differentiate, setup_context=_save)
