"""Attention's two passes, on plain tensors. One rank is a ring of one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from fp8ext._attention import flash
from fp8ext._attention.ring import Ring, Span
from fp8ext._distributed import collectives
from fp8ext._gemm import backends
from fp8ext._quant.casts import CastConfig, amax, cast
from fp8ext._quant.granularity import TENSOR
from fp8ext._quant.tensor import decode

_Step = tuple[Optional[flash.Block], Optional[Span]]  # of the ring; None where all is masked
_OPERAND_FORMAT = "e4m3"
_ALIGNMENT = 16  # of V's FP8 data in the block that goes round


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
    ring: Ring = Ring.of(None)
    layout: str = "contiguous"

    @staticmethod
    def amaxes(*tensors: Tensor) -> Tensor:
        return torch.stack([amax(x) for x in tensors])

    @_without_autocast
    def forward(self, q: Tensor, k: Tensor, v: Tensor, amaxes: Tensor | None) -> list[Tensor]:
        """Return the output, its log-sum-exp, the inverse scales, and Q, K and V in FP8.

        `amaxes` has those of the whole sequence, where the operands are slices of it.
        """
        quantized = [
            self._quantize(x, _OPERAND_FORMAT, None if amaxes is None else amaxes[number])
            for number, x in enumerate((q, k, v))
        ]
        data, inverses = zip(*quantized)
        scales_inv = torch.stack(inverses)
        shape = (*q.shape[:3], v.shape[3])
        if not (q.numel() and k.numel()):
            nothing = q.new_zeros(shape[:3], dtype=torch.float32)
            return [q.new_zeros(shape, dtype=self.dtype), nothing, scales_inv, *data]
        blocks = self._decoded_blocks(data, scales_inv, _OPERAND_FORMAT)
        out, lse = Tensor(), Tensor()
        for step, (block, span) in enumerate(blocks):
            if block is None or span is None:
                continue
            part, part_lse = flash.forward(block)
            if step == 0:
                out, lse = part if self.ring.size == 1 else part.float(), part_lse
                continue
            so_far = lse[:, :, span.queries]
            lead = (part_lse - so_far)[..., None]  # each share for itself: 1 - share would cancel
            out[:, :, span.queries].mul_((-lead).sigmoid()).addcmul_(part, lead.sigmoid())
            so_far.copy_(torch.logaddexp(so_far, part_lse))
        out = _as_result(out, shape, self.dtype, scales_inv)
        return [out, lse.reshape(shape[:3]).contiguous(), scales_inv, *data]

    @_without_autocast
    def backward(
        self, grad: Tensor, saved: Sequence[Tensor], dtypes: Sequence[torch.dtype]
    ) -> list[Tensor]:
        out, lse, scales_inv, *data = saved
        if not (data[0].numel() and data[1].numel()):
            return [x.new_zeros(x.shape, dtype=dtype) for x, dtype in zip(data, dtypes)]
        whole_amax = None
        if self.ring.size > 1:
            whole_amax = collectives.all_reduce_max(self.amaxes(grad), [self.ring.group])[0]
        grad_data, grad_scale_inv = self._quantize(grad, self.gradient_format, whole_amax)

        operand_format, gradient_format = self.formats_to_read()
        inner, count = self._inner_dtype(data), math.prod(data[1].shape[:2])
        grad = decode(grad_data, gradient_format, TENSOR, grad_scale_inv, inner)
        given = [_by_key_head(x, count) for x in (grad, out.to(inner), lse)]
        blocks = self._decoded_blocks(data, scales_inv, operand_format)
        if self.ring.size == 1:
            block = next(blocks)[0]
            assert block is not None
            gradients: Sequence[Tensor] = flash.backward(block, *given)
        else:
            gradients = self._ring_backward(blocks, given, data)
        scales_inv = torch.cat([scales_inv, grad_scale_inv[None]])
        return [
            _as_result(gradient, like.shape, dtype, scales_inv)
            for gradient, like, dtype in zip(gradients, data, dtypes)
        ]

    def formats_to_read(self) -> tuple[str, str]:
        """Return the backward pass's formats: of the saved Q, K and V, and of the gradient."""
        return _OPERAND_FORMAT, self.gradient_format

    def _ring_backward(
        self, blocks: Iterator[_Step], given: Sequence[Tensor], data: Sequence[Tensor]
    ) -> list[Tensor]:
        """Return dQ, dK and dV. The last two follow their block in float32, and then go home."""
        count = len(given[0])
        dq = _by_key_head(torch.zeros_like(data[0], dtype=torch.float32), count)
        sizes = [x.numel() for x in data[1:]]
        shapes = [(count, 1, *x.shape[2:]) for x in data[1:]]
        arrival = None
        for block, span in blocks:
            if block and span:
                parts = flash.backward(block, *(x[:, :, span.queries] for x in given))
            sums = arrival() if arrival else dq.new_zeros(sum(sizes))
            if block and span:
                dq[:, :, span.queries] += parts[0]
                for flat, shape, part in zip(sums.split(sizes), shapes, parts[1:]):
                    flat.view(shape)[:, :, span.keys] += part
            arrival = self.ring.send_recv(sums, tag=1)
        assert arrival is not None
        return [dq, *arrival().split(sizes)]

    def _quantize(self, x: Tensor, format: str, whole_amax: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the FP8 data and its inverse scale."""
        method = CastConfig(format, TENSOR, self.margin, self.power_of_two)
        if whole_amax is None:
            whole = cast(x, method)
            return whole.codes, whole.scale_inv
        scales = cast(whole_amax, method)  # one number with the same amax gets the same scale
        return cast(x, CastConfig(format, TENSOR, 0, False, scales.scale)).codes, scales.scale_inv

    def _inner_dtype(self, data: Sequence[Tensor]) -> torch.dtype:
        device, dims = data[0].device, (data[0].shape[3], data[2].shape[3])
        allowed = self.dtype != torch.float32 and backends.allows_bfloat16(device)
        fused = allowed and flash.can_fuse(device, torch.bfloat16, *dims)
        return torch.bfloat16 if fused else torch.float32

    def _decoded_blocks(
        self, data: Sequence[Tensor], scales_inv: Tensor, format: str
    ) -> Iterator[_Step]:
        """Yield the dequantized operands for each rank's K and V, as they arrive."""
        inner, (q, k, v) = self._inner_dtype(data), data
        count, sent = math.prod(k.shape[:2]), k
        queries = _by_key_head(decode(q, format, TENSOR, scales_inv[0], inner), count)
        if self.ring.size > 1:
            sent = torch.cat([k.view(-1), k.new_zeros(-k.numel() % _ALIGNMENT), v.view(-1)])
        blocks = self.ring.rotate(sent, q.shape[2], causal=self.causal, layout=self.layout)
        for step, (flat, span) in enumerate(blocks):
            if span is None:
                yield None, None
                continue
            if step:
                k, v = flat[: k.numel()].view(k.shape), flat[-v.numel() :].view(v.shape)
            keys, values = (
                _by_key_head(decode(x[:, :, span.keys], format, TENSOR, scale_inv, inner), count)
                for x, scale_inv in zip((k, v), scales_inv[1:])
            )
            block = queries[:, :, span.queries], keys, values
            yield flash.Block(*block, span.causal, self.scale), span


def _by_key_head(x: Tensor, count: int) -> Tensor:
    """View (batch, heads, ...) in the layout of `flash`."""
    return x.view(count, -1, *x.shape[2:])


def _as_result(x: Tensor, shape: Sequence[int], dtype: torch.dtype, scales_inv: Tensor) -> Tensor:
    """Copy `x`, as NaN if an operand was not finite: torch's kernels may hide that."""
    out = x.new_empty(shape, dtype=dtype)
    one_or_nan = scales_inv.amax().mul_(0).add_(1)
    torch.mul(x, one_or_nan, out=out.view(x.shape))
    return out
