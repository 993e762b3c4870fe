"""Which queries see which keys, worked out on the host as spans that hold no masked block."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Optional

import torch
from torch import Tensor

UNLIMITED = 1 << 40  # as a distance between tokens
Runs = tuple[tuple[int, int], ...]  # a row of segments, as each run's segment and length
Band = tuple[int, int]  # flash attention's window to the left and right; -1 is no limit
_Rows = Optional[tuple[Runs, ...]]


class Reach(NamedTuple):
    """How many positions before and after its own a query sees."""

    behind: int
    ahead: int

    @staticmethod
    def of(causal: bool, window: int | None) -> Reach:
        behind = UNLIMITED if window is None else min(window - 1, UNLIMITED)
        return Reach(behind, 0 if causal else behind)


class Tokens(NamedTuple):
    """Ascending indices into a rank's tensor, and their positions in the whole sequence.

    Each is a range, unless it has gaps.
    """

    indices: Sequence[int]
    positions: Sequence[int]

    def within(self, first: int, last: int) -> Tokens:
        kept = between(self.positions, first, last)
        return Tokens(_compact(self.indices[kept]), _compact(self.positions[kept]))


class Span(NamedTuple):
    """The queries and keys of one segment in some rows of the batch. Each sees or is seen."""

    rows: range
    queries: Tokens
    keys: Tokens
    reach: Reach

    @property
    def origin(self) -> tuple[int, int, int]:
        """Return its first row, query and key, which no other span on any rank has."""
        return self.rows.start, self.queries.positions[0], self.keys.positions[0]

    @property
    def is_full(self) -> bool:
        return not (self._hides_behind or self._hides_ahead)

    @property
    def is_triangle(self) -> bool:
        """Return whether it is a square in which exactly the later keys are hidden."""
        is_square = self.queries.positions == self.keys.positions
        return is_square and self.reach.ahead == 0 and not self._hides_behind

    @property
    def band(self) -> Band | None:
        """Return its mask as a window that counts from the last query and key, if it is one."""
        queries, keys, (behind, ahead) = self.queries.positions, self.keys.positions, self.reach
        is_suffix = _compact(keys[-len(queries) :]) == queries
        if is_suffix and (isinstance(keys, range) or not self._hides_behind):
            left, right = (side if side < 1 << 30 else -1 for side in self.reach)
            return left, right
        if self.is_full:
            return -1, -1
        # With more queries than keys, flash attention takes a wide window for none, and back.
        if isinstance(queries, range) and isinstance(keys, range) and len(queries) <= len(keys):
            shift = queries[-1] - keys[-1]
            left = behind - shift if self._hides_behind else -1
            return left, ahead + shift if self._hides_ahead else -1
        return None

    @property
    def _hides_behind(self) -> bool:
        return self.queries.positions[-1] - self.keys.positions[0] > self.reach.behind

    @property
    def _hides_ahead(self) -> bool:
        return self.keys.positions[-1] - self.queries.positions[0] > self.reach.ahead


class Side(NamedTuple):
    """A rank's queries or keys: the positions of its pieces, and its segments if there are any."""

    pieces: tuple[range, ...]
    runs: _Rows

    @staticmethod
    def of(pieces: tuple[range, ...], segments: Tensor | None) -> Side:
        if segments is None:
            return Side(pieces, None)
        found = (row.unique_consecutive(return_counts=True) for row in segments)
        return Side(pieces, tuple(tuple(zip(ids.tolist(), n.tolist())) for ids, n in found))


@functools.lru_cache(maxsize=32)  # every layer asks again, in both passes
def plan(batch: int, queries: Side, keys: Side, reach: Reach) -> tuple[tuple[Span, ...], ...]:
    """Return all that is visible, in groups. No two spans of a group share a query or a key."""
    # A gap between pieces would keep such a mask from being a band.
    is_split = reach.behind < UNLIMITED or (reach.ahead == 0 and _length(queries) != _length(keys))
    pairs = itertools.product(_extents(queries, is_split), _extents(keys, is_split))
    groups = (tuple(_spans(batch, queries, keys, reach, *pair)) for pair in pairs)
    return tuple(filter(None, groups))


def between(positions: Sequence[int], first: int, last: int) -> slice:
    return slice(bisect.bisect_left(positions, first), bisect.bisect_right(positions, last))


def as_tensor(numbers: Sequence[int], device: torch.device) -> Tensor:
    if isinstance(numbers, range):
        return torch.arange(numbers.start, numbers.stop, device=device)
    return upload(torch.tensor(numbers, device="cpu"), device)


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device`, without waiting for it."""
    return x if device.type == "cpu" else x.pin_memory().to(device, non_blocking=True)


def _length(side: Side) -> int:
    return sum(map(len, side.pieces))


def _extents(side: Side, is_split: bool) -> list[range]:
    """Return the positions of each piece, or those from the first to the last."""
    return list(side.pieces) if is_split else [range(side.pieces[0][0], side.pieces[-1].stop)]


def _spans(
    batch: int, queries: Side, keys: Side, reach: Reach, asking: range, offered: range
) -> Iterator[Span]:
    rows = zip(*(side.runs or [((0, _length(side)),)] * batch for side in (queries, keys)))
    top = 0
    for (query_runs, key_runs), alike in itertools.groupby(rows):
        own = range(top, top + len(list(alike)))
        top = own.stop
        by_segment = _tokens_by_segment(keys.pieces, key_runs, offered)
        for segment, seeing in _tokens_by_segment(queries.pieces, query_runs, asking).items():
            if segment not in by_segment:
                continue
            seen = by_segment[segment]
            seen = seen.within(
                seeing.positions[0] - reach.behind, seeing.positions[-1] + reach.ahead
            )
            if seen.indices:
                first, last = seen.positions[0] - reach.ahead, seen.positions[-1] + reach.behind
                yield Span(own, seeing.within(first, last), seen, reach)


def _tokens_by_segment(pieces: Sequence[range], runs: Runs, extent: range) -> dict[int, Tokens]:
    """Return the tokens of each segment that lie in the pieces within `extent`, without padding."""
    found: dict[int, list[tuple[range, range]]] = {}
    stop = 0
    for segment, length in runs:
        start, stop, base = stop, stop + length, 0
        for piece in pieces:
            positions = piece[max(start - base, 0) : max(stop - base, 0)]
            if segment >= 0 and positions and piece.start in extent:
                first = max(start, base)
                indices = range(first, first + len(positions))
                found.setdefault(segment, []).append((indices, positions))
            base += len(piece)
    return {segment: Tokens(*map(_joined, zip(*parts))) for segment, parts in found.items()}


def _joined(parts: Sequence[range]) -> Sequence[int]:
    return parts[0] if len(parts) == 1 else _compact(tuple(itertools.chain(*parts)))


def _compact(numbers: Sequence[int]) -> Sequence[int]:
    if numbers and numbers[-1] - numbers[0] + 1 == len(numbers):
        return range(numbers[0], numbers[-1] + 1)
    return numbers
