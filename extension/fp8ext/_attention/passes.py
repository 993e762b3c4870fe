"""Attention's two passes, on plain tensors. One rank is a ring of one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Union

import torch
from torch import Tensor

from fp8ext._attention import flash, masks
from fp8ext._attention.calls import PackedCall, SpanCall, calls_for
from fp8ext._attention.dropout import Dropout
from fp8ext._attention.ring import Ring, at_positions
from fp8ext._distributed import collectives
from fp8ext._gemm import backends
from fp8ext._native.library import is_capturing
from fp8ext._quant.casts import CastConfig, amax, cast
from fp8ext._quant.granularity import TENSOR
from fp8ext._quant.tensor import decode

_Step = Iterator[Union[SpanCall, PackedCall]]  # the work on one rank's keys
_OPERAND_FORMAT = "e4m3"
_ALIGNMENT = 16  # of V's FP8 data in the block that goes round


class HostInputs(NamedTuple):
    """The CPU tensors of a call, which the host reads to plan it."""

    query_segments: Tensor | None = None  # of this rank
    key_segments: Tensor | None = None  # of the whole sequence
    seed: Tensor | None = None  # for dropout


def global_amaxes(lines: Sequence[str], ring: Ring, own: Tensor, device: torch.device) -> Tensor:
    """Return the amaxes over the ring. Raise on all its ranks if their `lines` differ."""
    wire = collectives.comm_device(ring.group, device)
    found = collectives.check_same_on_all_ranks("fp8ext.attention", lines, [ring.group], wire, own)
    return found.to(device)


def _without_autocast(method: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """Turn autocast off in `method`, so that both passes compute the same scores."""

    @functools.wraps(method)
    def plain(self: AttentionPasses, x: Tensor, *rest: Any) -> list[Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            return method(self, x, *rest)

    return plain


class AttentionPasses(NamedTuple):
    """The settings of one attention call, and its two passes."""

    causal: bool
    scale: float
    dtype: torch.dtype  # of the output
    gradient_format: str
    margin: int
    power_of_two: bool
    window: int | None
    dropout: float
    smooth_keys: bool
    ring: Ring = Ring.of(None)
    layout: str = "contiguous"

    @staticmethod
    def amaxes(*tensors: Tensor) -> Tensor:
        return torch.stack([amax(x) for x in tensors])

    def query_pieces(self, queries: int, keys: int) -> tuple[range, ...]:
        """Return the positions of this rank's queries, which are the last of the sequence."""
        start = (keys - queries) * self.ring.size
        return self.ring.pieces(self.ring.rank, queries, self.layout, start)

    @_without_autocast
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, host: HostInputs, amaxes: Tensor | None
    ) -> list[Tensor]:
        """Return the output, its log-sum-exp, the inverse scales, and Q, K and V in FP8.

        `amaxes` has those of the whole sequence, if the ring has reduced them already.
        """
        if any(x is not None for x in host) and is_capturing(q.device):
            raise RuntimeError(
                "attention with segments or dropout is planned on the host, so a CUDA graph would "
                "replay one mask for ever. Call it outside the capture."
            )
        data, inverses = zip(
            *self._quantize(self._prepared(q, k, v, host), _OPERAND_FORMAT, amaxes)
        )
        scales_inv = torch.stack(inverses)
        shape = (*q.shape[:3], v.shape[3])
        if not (q.numel() and k.numel()):
            nothing = q.new_zeros(shape[:3], dtype=torch.float32)
            return [q.new_zeros(shape, dtype=self.dtype), nothing, scales_inv, *data]
        steps = self._steps(data, scales_inv, _OPERAND_FORMAT, host)
        calls = (call for step in steps for call in step)
        if self.ring.size == 1 and host.key_segments is None:
            out, lse = next(calls).forward()
        else:
            alone = self.ring.size == 1  # and then no query is in two calls
            out = q.new_zeros(shape, dtype=self._inner_dtype(data) if alone else torch.float32)
            lse = q.new_full(shape[:3], -math.inf, dtype=torch.float32)
            for call in calls:
                part, part_lse = call.forward()
                if not alone:
                    so_far = call.queries.take(out), call.queries.take(lse)
                    part, part_lse = _merged(*so_far, part, part_lse)
                call.queries.put(out, part)
                call.queries.put(lse, part_lse)
        return [_as_result(out, self.dtype, scales_inv), lse.contiguous(), scales_inv, *data]

    @_without_autocast
    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], host: HostInputs, dtypes: Sequence[torch.dtype]
    ) -> list[Tensor]:
        out, lse, scales_inv, *data = saved
        if not (data[0].numel() and data[1].numel()):
            return [x.new_zeros(x.shape, dtype=dtype) for x, dtype in zip(data, dtypes)]
        grad = _zeroed(grad, _padding(host.query_segments, grad.device))
        ((grad_data, grad_scale_inv),) = self._quantize([grad], self.gradient_format, None)

        operand_format, gradient_format = self.formats_to_read()
        inner = self._inner_dtype(data)
        given = (
            decode(grad_data, gradient_format, TENSOR, grad_scale_inv, inner),
            out.to(inner),
            lse,
        )
        steps = self._steps(data, scales_inv, operand_format, host)
        if self.ring.size == 1:
            gradients = _own_backward(next(steps), given, data)
        else:
            gradients = self._ring_backward(steps, given, data)
        scales_inv = torch.cat([scales_inv, grad_scale_inv[None]])
        return [_as_result(x, dtype, scales_inv) for x, dtype in zip(gradients, dtypes)]

    def formats_to_read(self) -> tuple[str, str]:
        """Return the backward pass's formats: of the saved Q, K and V, and of the gradient."""
        return _OPERAND_FORMAT, self.gradient_format

    def _prepared(self, q: Tensor, k: Tensor, v: Tensor, host: HostInputs) -> list[Tensor]:
        """Return the operands to quantize: with zeros for padding, and the keys smoothed."""
        padding = _padding(self._key_segments(host, self.ring.rank, k.shape[2]), k.device)
        k = _zeroed(k, padding)
        if self.smooth_keys:  # softmax ignores what all the scores of a query share
            total = self.ring.sum(k.sum(2, keepdim=True, dtype=torch.float64))
            if host.key_segments is None:
                total /= k.shape[2] * self.ring.size
            else:
                counts = (host.key_segments >= 0).sum(1).clamp_(min=1)
                total /= masks.upload(counts, k.device).view(-1, 1, 1, 1)
            k = _zeroed(k - total.float(), padding)
        return [_zeroed(q, _padding(host.query_segments, q.device)), k, _zeroed(v, padding)]

    def _key_segments(self, host: HostInputs, rank: int, length: int) -> Tensor | None:
        if host.key_segments is None or self.ring.size == 1:
            return host.key_segments
        return at_positions(host.key_segments, self.ring.pieces(rank, length, self.layout))

    def _ring_backward(
        self, steps: Iterator[_Step], given: Sequence[Tensor], data: Sequence[Tensor]
    ) -> list[Tensor]:
        """Return dQ, dK and dV. The last two follow their block in float32, and then go home."""
        dq = torch.zeros_like(data[0], dtype=torch.float32)
        sizes = [x.numel() for x in data[1:]]

        def halves(sums: Tensor) -> list[Tensor]:
            return [flat.view(x.shape) for flat, x in zip(sums.split(sizes), data[1:])]

        arrival = None
        for step in steps:
            found = [(call, call.backward(*given)) for call in step]
            sums = arrival() if arrival else dq.new_zeros(sum(sizes))
            for call, parts in found:
                call.queries.add(dq, parts[0])
                for total, part in zip(halves(sums), parts[1:]):
                    call.keys.add(total, part)
            arrival = self.ring.send_recv(sums, tag=1)
        assert arrival is not None
        return [dq, *halves(arrival())]

    def _quantize(
        self, tensors: Sequence[Tensor], format: str, amaxes: Tensor | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the FP8 data and the inverse scale of each, by its amax over the ring."""
        if amaxes is None and self.ring.size > 1:
            amaxes = collectives.all_reduce_max(self.amaxes(*tensors), [self.ring.group])
        method = CastConfig(format, TENSOR, self.margin, self.power_of_two)
        for number, x in enumerate(tensors):
            if amaxes is None:
                whole = cast(x, method)
                yield whole.codes, whole.scale_inv
            else:
                scales = cast(amaxes[number], method)  # one number with that amax gets that scale
                given = CastConfig(format, TENSOR, 0, False, scales.scale)
                yield cast(x, given).codes, scales.scale_inv

    def _inner_dtype(self, data: Sequence[Tensor]) -> torch.dtype:
        device, dims = data[0].device, (data[0].shape[3], data[2].shape[3])
        allowed = self.dtype != torch.float32 and backends.allows_bfloat16(device)
        fused = allowed and flash.can_fuse(device, torch.bfloat16, *dims)
        return torch.bfloat16 if fused else torch.float32

    def _steps(
        self, data: Sequence[Tensor], scales_inv: Tensor, format: str, host: HostInputs
    ) -> Iterator[_Step]:
        """Yield the calls on each rank's K and V, as they arrive."""
        inner, (q, k, v) = self._inner_dtype(data), data
        queries = decode(q, format, TENSOR, scales_inv[0], inner)
        asking = masks.Side.of(self.query_pieces(q.shape[2], k.shape[2]), host.query_segments)
        reach = masks.Reach.of(self.causal, self.window)
        dropout = None if host.seed is None else Dropout(self.dropout, int(host.seed))

        def step(owner: int, *block: Tensor) -> _Step:
            pieces = self.ring.pieces(owner, k.shape[2], self.layout)
            offered = masks.Side.of(pieces, self._key_segments(host, owner, k.shape[2]))
            if groups := masks.plan(len(q), asking, offered, reach):
                rest = [decode(x, format, TENSOR, s, inner) for x, s in zip(block, scales_inv[1:])]
                for spans in groups:
                    yield from calls_for(spans, [queries, *rest], self.scale, dropout)

        if self.ring.size == 1:
            yield step(0, k, v)
            return
        sent = torch.cat([k.view(-1), k.new_zeros(-k.numel() % _ALIGNMENT), v.view(-1)])
        for owner, flat in self.ring.rotate(sent):
            yield step(owner, flat[: k.numel()].view(k.shape), flat[-v.numel() :].view(v.shape))


def _own_backward(calls: _Step, given: Sequence[Tensor], data: Sequence[Tensor]) -> list[Tensor]:
    """Return dQ, dK and dV of one rank, where no token is in two calls."""
    zeros = functools.cache(lambda: [given[0].new_zeros(x.shape) for x in data])
    for call in calls:
        parts = call.backward(*given)
        if [part.shape for part in parts] == [x.shape for x in data]:
            return parts
        for selection, total, part in zip((call.queries, call.keys, call.keys), zeros(), parts):
            selection.put(total, part)
    return zeros()


def _merged(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and log-sum-exp over the keys of both. It writes over `out`."""
    lead = (part_lse - lse)[..., None]  # each share for itself: 1 - share would cancel
    return out.mul_((-lead).sigmoid()).addcmul_(part, lead.sigmoid()), lse.logaddexp(part_lse)


def _padding(segments: Tensor | None, device: torch.device) -> Tensor | None:
    """Return a mask of the padding for (batch, heads, length, dim), or None if there is none."""
    if segments is None or not (is_padding := segments < 0).any():
        return None
    return masks.upload(is_padding, device)[:, None, :, None]


def _zeroed(x: Tensor, padding: Tensor | None) -> Tensor:
    return x if padding is None else torch.where(padding, x.new_zeros(()), x)


def _as_result(x: Tensor, dtype: torch.dtype, scales_inv: Tensor) -> Tensor:
    """Return `x` dense, and as NaN if an operand was not finite: torch's kernels may hide that."""
    one_or_nan = scales_inv.amax().mul_(0).add_(1)
    if x.dtype == dtype and x.is_contiguous() and x._base is None:
        return x.mul_(one_or_nan)
    return torch.mul(x, one_or_nan, out=x.new_empty(x.shape, dtype=dtype))
