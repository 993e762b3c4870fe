"""Attention on operands that are stored and sent as FP8: autograd, ranks and torch.compile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8ext._attention.arguments import Options, Segments, checked_segments, checked_settings
from fp8ext._attention.dropout import draw_seed
from fp8ext._attention.passes import AttentionPasses, HostInputs, global_amaxes
from fp8ext._attention.ring import Ring, at_positions
from fp8ext._distributed import collectives
from fp8ext._distributed.collectives import ProcessGroup
from fp8ext._native import compat
from fp8ext._native.transforms import ReverseModeFunction, call_under_transforms
from fp8ext._quant.recipe import Recipe


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    segments: Segments = None,
    dropout: float = 0.0,
    smooth_keys: bool = False,
    recipe: Recipe | None = None,
    group: ProcessGroup = None,
    layout: str = "contiguous",
    scale: float | None = None,
) -> Tensor:
    """Return exact attention on Q, K, V and the output's gradient, each quantized to FP8.

    Args:
        q: (batch, heads, queries, dim). With more keys than queries, masks take the queries for
            the last tokens, as after a cached prefix.
        k: (batch, key heads, keys, dim). Each key head serves a run of query heads.
        v: (batch, key heads, keys, any dim).
        causal: A query sees no later key.
        window: A query sees only keys that are fewer than so many positions away.
        segments: (batch, keys) integers. Tokens see only their own segment. A negative one is
            padding, which gives zeros and changes nothing else. For cross-attention, a pair: those
            of the queries and of the keys. On the CPU, they cause no wait for the GPU.
        dropout: The probability of dropping an attention weight, by torch's seed.
        smooth_keys: Subtract the keys' mean before they are quantized. Softmax ignores it.
        recipe: Its `format`, `margin` and `power_of_two` count. The scaling is always current,
            with one scale for a tensor.
        group: The ranks that share the sequence, as a process group or a DeviceMesh of one
            dimension. Each passes its `sequence_slice`, and gets that of the output.
        layout: How the sequence was sliced: "contiguous" or "balanced".
        scale: Of the scores. By default `1 / sqrt(dim)`.
    """
    options = Options(causal, window, segments, dropout, smooth_keys, recipe, layout, scale)
    if group is not None:
        if compat.is_transformed():
            raise RuntimeError("attention across ranks does not work under torch.func")
        out: Tensor = _across_ranks(group, q, k, v, options)
        return out
    settings = checked_settings(q, k, v, options)
    of_queries, of_keys = checked_segments(q, k, options)
    if of_queries is None and of_keys is not None:
        of_queries = of_keys[:, k.shape[2] - q.shape[2] :]
    tensors = q, k, v, of_queries, of_keys, draw_seed() if dropout else None
    if compat.is_compiling():
        op = _forward_op if segments is None and not dropout else _planned_forward_op
        out = op(*tensors, *settings)[0]
    elif compat.is_transformed():
        passes = AttentionPasses(*settings)
        out = call_under_transforms(lambda *plain: _Attention.apply(passes, None, *plain), *tensors)
    else:
        out = _Attention.apply(AttentionPasses(*settings), None, *tensors)
    return out


@compat.outside_compile
def _across_ranks(group: ProcessGroup, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    ring, layout = Ring.of(collectives.checked_group(group)), options.layout
    try:
        passes = AttentionPasses(*checked_settings(q, k, v, options), ring, layout)
        of_queries, of_keys = checked_segments(q, k, options)
        is_masked = passes.causal or passes.window is not None or of_keys is not None
        for length in (q.shape[2], k.shape[2]):
            if is_masked and layout == "balanced" and ring.size > 1 and length % 2:
                raise ValueError(f"a balanced slice has two equal halves, but this has {length}")
    except (TypeError, ValueError) as error:
        # The other ranks are waiting in the reduction, and must hear of it.
        device = q.device if isinstance(q, Tensor) else torch.device("cpu")
        global_amaxes([f"bad arguments ({error})"], ring, torch.zeros(3, device="cpu"), device)
        raise
    record_amax = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    kind = "no" if of_keys is None else "the keys'" if of_queries is None else "a pair of"
    lines = [
        *(f"{name} of shape {tuple(x.shape)}" for name, x in zip("qkv", (q, k, v))),
        *(f"{name}={value!r}" for name, value in passes._asdict().items() if name != "ring"),
        f"{kind} segments",
        "a backward pass to come" if record_amax else "no need of gradients",
    ]
    amaxes = None
    if of_keys is None and not passes.smooth_keys:
        amaxes = global_amaxes(lines, ring, passes.amaxes(q, k, v), q.device)
    else:  # the amaxes depend on collectives that are safe only once the shapes are known to agree
        global_amaxes(lines, ring, q.new_zeros(3, dtype=torch.float32), q.device)
    if of_keys is not None:
        of_keys = ring.gather(of_keys, layout, q.device)
        if of_queries is None:
            of_queries = at_positions(of_keys, passes.query_pieces(q.shape[2], k.shape[2]))
    seed = draw_seed() if passes.dropout else None
    out: Tensor = _Attention.apply(passes, amaxes, q, k, v, of_queries, of_keys, seed)
    return out


class _Attention(ReverseModeFunction):
    @staticmethod
    def forward(ctx: Any, passes: AttentionPasses, amaxes: Tensor | None, *tensors: Any) -> Tensor:
        ctx.passes, ctx.host = passes, HostInputs(*tensors[3:])
        ctx.dtypes = [x.dtype for x in tensors[:3]]
        saved = passes.forward(*tensors[:3], ctx.host, amaxes)
        ctx.save_for_backward(*saved)
        return saved[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # it would silently come out as zero
            raise RuntimeError("FP8 attention has no second derivative: leave create_graph out")
        gradients = ctx.passes.backward(grad, ctx.saved_tensors, ctx.host, ctx.dtypes)
        return (None, None, *gradients, *[None] * len(ctx.host))


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    return AttentionPasses(*rest[3:]).forward(q, k, v, HostInputs(*rest[:3]), None)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    return [
        q.new_empty((*q.shape[:3], v.shape[3]), dtype=AttentionPasses(*rest[3:]).dtype),
        q.new_empty(q.shape[:3], dtype=torch.float32),
        q.new_empty(3, dtype=torch.float32),
        *(x.new_empty(x.shape, dtype=torch.uint8) for x in (q, k, v)),
    ]


def _backward(grad: Tensor, saved: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return AttentionPasses(*rest[6:]).backward(grad, saved, HostInputs(*rest[3:6]), rest[:3])


def _fake_grads(grad: Tensor, saved: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=dtype) for x, dtype in zip(saved[3:], rest)]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.dtypes, ctx.settings = [x.dtype for x in inputs[:3]], inputs[6:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output, *inputs[3:6])


def _declare(name: str, **options: Any) -> Any:
    """Declare both passes as ops, and return the forward one."""
    rest = (
        "Tensor? query_segments, Tensor? key_segments, Tensor? seed, bool causal, float scale,"
        " ScalarType dtype, str gradient_format, int margin, bool power_of_two, SymInt? window,"
        " float dropout, bool smooth_keys) -> Tensor[]"
    )
    schema = f"(Tensor q, Tensor k, Tensor v, {rest}"
    forward = compat.custom_op(name, schema, _forward, _fake_forward, **options)
    schema = f"(Tensor grad, Tensor[] saved, ScalarType q, ScalarType k, ScalarType v, {rest}"
    backward = compat.custom_op(f"{name}_backward", schema, _backward, _fake_grads, **options)

    def differentiate(ctx: Any, grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        found = backward(grads[0], list(tensors[:-3]), *ctx.dtypes, *tensors[-3:], *ctx.settings)
        return (*found, *[None] * (3 + len(ctx.settings)))

    forward.register_autograd(differentiate, setup_context=_save)
    return forward


if compat.CAN_COMPILE:
    _forward_op = _declare("fp8ext::attention")
    _planned_forward_op = _declare("fp8ext::planned_attention", **compat.OUTSIDE_CUDA_GRAPHS)
