"""What an attention kernel is given."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from fp8ext._attention.dropout import Dropout
from fp8ext._attention.masks import Span


class Block(NamedTuple):
    """The operands of one span.

    Queries are (N, G, rows, dim) and keys and values (N, 1, keys, dim): N stands for the batch and
    the key heads, and G for the query heads that share one.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    span: Span
    scale: float
    dropout: Dropout | None
