"""Gives spans to kernels: each by itself, or on a GPU many to one variable-length launch.

A call takes whole tensors of (batch, heads, length, ...). Its results have the layout that its
`queries` and `keys` select.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8ext._attention import flash, masks, tiles
from fp8ext._attention.block import Block
from fp8ext._attention.dropout import Dropout
from fp8ext._attention.masks import Band, Span


class Selection(NamedTuple):
    """Some tokens of a tensor of (batch, heads, length, ...)."""

    rows: slice | Tensor
    tokens: slice | Tensor

    def take(self, x: Tensor) -> Tensor:
        if self._moves_words(x):
            return x.view(torch.int64)[self.rows, :, self.tokens].view(x.dtype)
        return x[self.rows, :, self.tokens]

    def put(self, x: Tensor, values: Tensor) -> None:
        values = values.to(x.dtype)
        if self._moves_words(x):
            x, values = x.view(torch.int64), values.contiguous().view(torch.int64)
        x[self.rows, :, self.tokens] = values

    def add(self, x: Tensor, values: Tensor) -> None:
        x[self.rows, :, self.tokens] += values

    def _moves_words(self, x: Tensor) -> bool:
        """Return whether to index `x` as int64: a GPU's cost for that goes by the element."""
        return isinstance(self.rows, Tensor) and x.dim() == 4 and x.is_contiguous()


class SpanCall:
    """One span, through flash attention if that takes it, else in tiles."""

    def __init__(self, span: Span, operands: Sequence[Tensor], *options: Any) -> None:
        q, k, v = operands
        self.queries, self.keys = (
            Selection(_index(span.rows, q.device), _index(tokens.indices, q.device))
            for tokens in (span.queries, span.keys)
        )
        self._rows, self._count = len(span.rows), len(span.rows) * k.shape[1]
        taken = self.queries.take(q), self.keys.take(k), self.keys.take(v)
        q, k, v = map(self._by_key_head, taken)
        self._block = Block(q, k, v, span, *options)
        self._kernel = flash if flash.takes(self._block) else tiles

    def forward(self) -> list[Tensor]:
        return [self._by_row(x) for x in self._kernel.forward(self._block)]

    def backward(self, grad: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        given = (self._by_key_head(self.queries.take(x)) for x in (grad, out, lse))
        return [self._by_row(x) for x in self._kernel.backward(self._block, *given)]

    def _by_key_head(self, x: Tensor) -> Tensor:
        return x.reshape(self._count, -1, *x.shape[2:])

    def _by_row(self, x: Tensor) -> Tensor:
        return x.reshape(self._rows, -1, *x.shape[2:])


class _Packing(NamedTuple):
    """Sequences with one band, laid end to end."""

    origin: tuple[int, int, int]
    band: Band
    longest: tuple[int, int]
    table: Tensor  # for queries and then keys: each token's row, its index, and the offsets
    sizes: list[int]


class PackedCall:
    """Many spans, through flash attention for sequences of several lengths."""

    def __init__(
        self, packing: _Packing, operands: Sequence[Tensor], scale: float, dropout: Dropout | None
    ) -> None:
        q, k, v = operands
        parts = masks.upload(packing.table, q.device).split(packing.sizes)
        self.queries, self.keys = Selection(*parts[:2]), Selection(*parts[3:5])
        self._operands = self.queries.take(q), self.keys.take(k), self.keys.take(v)
        offsets = parts[2].int(), parts[5].int()
        dropout = dropout and dropout.for_launch(*packing.origin)
        self._kernel = flash.BandKernel(offsets, packing.longest, packing.band, scale, dropout)

    def forward(self) -> list[Tensor]:
        out, lse = self._kernel.forward(*self._operands)
        return [out, lse.t()]

    def backward(self, grad: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        grad, out, lse = map(self.queries.take, (grad, out, lse))
        return list(self._kernel.backward(grad, *self._operands, out, lse.t().contiguous()))


def calls_for(
    spans: tuple[Span, ...], operands: Sequence[Tensor], scale: float, dropout: Dropout | None
) -> Iterator[SpanCall | PackedCall]:
    """Yield calls that cover `spans`, no two of which may share a token."""
    if len(spans) > 1 and flash.can_fuse_bands(operands[0], operands[2]):
        packings, spans = _packed(spans)
        for packing in packings:
            yield PackedCall(packing, operands, scale, dropout)
    for span in spans:
        yield SpanCall(span, operands, scale, dropout)


def _index(numbers: Sequence[int], device: torch.device) -> slice | Tensor:
    if isinstance(numbers, range):
        return slice(numbers.start, numbers.stop)
    return masks.as_tensor(numbers, device)


@functools.lru_cache(maxsize=32)
def _packed(spans: tuple[Span, ...]) -> tuple[list[_Packing], tuple[Span, ...]]:
    """Return the spans that are bands as packings, and the others."""
    by_band: dict[Band | None, list[Span]] = {}
    for span in spans:
        by_band.setdefault(span.band, []).append(span)
    packings = []
    for band, alike in by_band.items():
        singles = [span._replace(rows=range(row, row + 1)) for span in alike for row in span.rows]
        for first in range(0, len(singles), flash.MOST_SEQUENCES):
            if band is not None:
                packings.append(_packing(singles[first : first + flash.MOST_SEQUENCES], band))
    return packings, tuple(by_band.get(None, ()))


def _packing(spans: Sequence[Span], band: Band) -> _Packing:
    cpu, parts, longest = torch.device("cpu"), [], []
    rows = torch.tensor([span.rows.start for span in spans], device=cpu)
    for side in ([span.queries for span in spans], [span.keys for span in spans]):
        lengths = [len(tokens.indices) for tokens in side]
        parts += [
            rows.repeat_interleave(torch.tensor(lengths, device=cpu)),
            torch.cat([masks.as_tensor(tokens.indices, cpu) for tokens in side]),
            torch.tensor([0, *itertools.accumulate(lengths)], device=cpu),
        ]
        longest.append(max(lengths))
    # Told of single queries, flash attention makes queries of their heads, in another layout.
    bounds = max(longest[0], 2), longest[1]
    return _Packing(spans[0].origin, band, bounds, torch.cat(parts), [len(x) for x in parts])
