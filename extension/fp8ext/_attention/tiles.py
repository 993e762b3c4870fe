"""Attention under any mask in float32, a tile of queries at a time, on the keys that it sees."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8ext._attention import masks
from fp8ext._attention.block import Block

_TILE_ROWS = {"cpu": 128, "cuda": 1024}
_TILE_SCORES = {"cpu": 1 << 19, "cuda": 1 << 26}  # unless the rows of one head have more


class _Tile(NamedTuple):
    heads: slice
    rows: slice
    keys: slice
    scores: Tensor  # (heads, G x rows, keys)
    dropout: Tensor | None  # a factor for each


def forward(block: Block) -> tuple[Tensor, Tensor]:
    block = _in_float32(block)
    out = block.q.new_empty((*block.q.shape[:3], block.v.shape[3]))
    lse = block.q.new_empty(block.q.shape[:3])
    for heads, rows, keys, scores, dropout in _tiles(block):
        peak = scores.amax(2, keepdim=True)
        total = scores.sub_(peak).exp_().sum(2, keepdim=True)
        if dropout is not None:
            scores.mul_(dropout)
        tile = out[heads, :, rows]
        tile.copy_(torch.bmm(scores, block.v[heads, 0, keys]).div_(total).view(tile.shape))
        lse[heads, :, rows] = total.log_().add_(peak).view(tile.shape[:3])
    return out, lse


def backward(block: Block, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    block, grad, out = _in_float32(block), grad.float(), out.float()
    dq, dk, dv = (x.new_zeros(x.shape) for x in block[:3])
    for heads, rows, keys, scores, dropout in _tiles(block):
        q, do, o, total = (x[heads, :, rows].flatten(1, 2) for x in (block.q, grad, out, lse))
        k, v = block.k[heads, 0, keys], block.v[heads, 0, keys]
        p = scores.sub_(total.unsqueeze(2)).exp_()
        ds = torch.bmm(do, v.transpose(1, 2))
        if dropout is not None:
            ds.mul_(dropout)
        ds.sub_((do * o).sum(2, keepdim=True)).mul_(p)
        if dropout is not None:
            p.mul_(dropout)
        tile = dq[heads, :, rows]
        tile.add_(torch.bmm(ds, k).view(tile.shape), alpha=block.scale)
        dk[heads, 0, keys].add_(torch.bmm(ds.transpose(1, 2), q), alpha=block.scale)
        dv[heads, 0, keys].add_(torch.bmm(p.transpose(1, 2), do))
        del ds  # or it would still be held while the next tile's is made
    return dq, dk, dv


def _in_float32(block: Block) -> Block:
    return block._replace(q=block.q.float(), k=block.k.float(), v=block.v.float())


def _tiles(block: Block) -> Iterator[_Tile]:
    count, shared, length, _ = block.q.shape
    span, device, (behind, ahead) = block.span, block.q.device, block.span.reach
    height = min(max(_TILE_ROWS[device.type] // shared, 16), length)
    most_keys = min(block.k.shape[2], height + behind + ahead)
    heads_per_tile = max(_TILE_SCORES[device.type] // (shared * height * most_keys), 1)
    asking, offered = (masks.as_tensor(x.positions, device) for x in (span.queries, span.keys))
    first_head = span.rows.start * (count // len(span.rows)) * shared
    head_numbers = torch.arange(first_head, first_head + count * shared, device=device)
    for top in range(0, length, height):
        rows = slice(top, top + height)
        own = span.queries.positions[rows]
        keys = masks.between(span.keys.positions, own[0] - behind, own[-1] + ahead)
        by_all = masks.between(span.keys.positions, own[-1] - behind, own[0] + ahead)
        early, late = slice(keys.start, by_all.start), slice(by_all.stop, keys.stop)
        edges = []  # keys that only some of the queries see
        if early.stop > early.start:
            edges.append((early, offered[early] < asking[rows, None] - behind))
        if late.stop > late.start:
            edges.append((late, offered[late] > asking[rows, None] + ahead))
        for first in range(0, count, heads_per_tile):
            heads = slice(first, first + heads_per_tile)
            q = (block.q[heads, :, rows] * block.scale).flatten(1, 2)
            scores = torch.bmm(q, block.k[heads, 0, keys].transpose(1, 2))
            for edge, hidden in edges:
                by_row = scores.view(len(scores), shared, len(own), -1)
                part = by_row[..., edge.start - keys.start : edge.stop - keys.start]
                part.masked_fill_(hidden, -math.inf)
            dropout = None
            if block.dropout:
                numbers = head_numbers.view(count, shared)[heads].flatten()
                dropout = block.dropout.factors(numbers, asking[rows], offered[keys])
                dropout = dropout.view(scores.shape)
            yield _Tile(heads, rows, keys, scores, dropout)
