"""Restates a mask of transformers as the options of `attention`.

transformers gives a mask as a function of indices, which models combine freely. So it is evaluated,
a strip of queries at a time, and the options must reproduce every element.
"""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import torch
from torch import Tensor

from fp8ext._native import compat

ADVICE = 'Use model.set_attn_implementation("eager").'
_NO_TENSOR = 'This model computes with its attention mask, which is no tensor under "fp8ext".'
_STRIP_ELEMENTS = 1 << 26


class AttentionMask:
    """What a model passes to its attention layers in place of a tensor.

    Being none, it cannot be added to scores, or edited, without an error.
    """

    ndim = 4  # `generate` and the models ask, to tell a prepared mask from one of padding

    def __init__(
        self,
        shape: tuple[int, int, int],
        causal: bool,
        window: int | None = None,
        segments: Tensor | None = None,
    ) -> None:
        self.batch, self.queries, self.keys = shape
        self.causal, self.window = causal, window
        self.segments = segments  # of the keys, on the CPU
        self.is_supported = True
        self.is_cross = False  # the queries may be other tokens than the keys
        self.filled = self.keys  # slots of a static cache
        self.rotation: Tensor | None = None  # moves those to the end, as `segments` has them

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NO_TENSOR} It asked for .{name}. {ADVICE}")

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(f"{_NO_TENSOR} {ADVICE}")

    __getitem__ = __setitem__ = __add__ = __radd__ = __rsub__ = __and__ = __invert__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{_NO_TENSOR} {ADVICE}")


@compat.outside_compile
def make_mask(attention_mask: Any = None, **given: Any) -> AttentionMask:
    """Serve as the mask function of transformers' AttentionMaskInterface."""
    if isinstance(attention_mask, AttentionMask):  # which `generate` has made for a static cache
        return attention_mask
    if "q_length" not in given:
        raise RuntimeError('"fp8ext" attention needs a newer transformers, such as 5.17')
    if attention_mask is not None and attention_mask.dim() != 2:
        raise ValueError(
            f'"fp8ext" attention takes a mask of (batch, tokens), not {tuple(attention_mask.shape)}'
        )
    library = sys.modules["transformers.masking_utils"]
    shape = batch, queries, keys = given["batch_size"], given["q_length"], given["kv_length"]
    offsets = given.get("q_offset", 0), given.get("kv_offset", 0)
    function = given.setdefault("mask_function", library.causal_mask_function)
    filled = int(offsets[0]) - int(offsets[1]) + queries
    if function is library.bidirectional_mask_function:
        mask = AttentionMask(shape, causal=False)
    elif function is library.causal_mask_function and queries <= filled <= keys:
        mask = AttentionMask(shape, causal=True)
    elif found := _matching(shape, filled, *_visible_ranges(library, given)):
        mask = found
    else:
        mask = AttentionMask(shape, causal=False)
        mask.is_supported = False  # no error yet: models also make masks that no layer uses
        return mask
    mask.is_cross = not mask.causal and mask.window is None and mask.segments is None
    filled = keys if mask.is_cross else filled

    segments = mask.segments
    if segments is None:
        segments = torch.zeros(batch, filled, dtype=torch.int64, device="cpu")
    if attention_mask is not None:
        is_token = attention_mask[:, int(offsets[1]) :][:, :filled].bool().cpu()
        segments.masked_fill_(
            ~torch.nn.functional.pad(is_token, (0, filled - is_token.shape[1])), -1
        )
    if filled < keys:
        segments = torch.nn.functional.pad(segments, (keys - filled, 0), value=-1)
        mask.filled, mask.rotation = (
            filled,
            torch.arange(keys, device=given["device"]).roll(-filled),
        )
    mask.segments = segments if segments.any() else None
    return mask


def _visible_ranges(library: Any, given: dict[str, Any]) -> Tensor:
    """Return the first and the last key that each query sees, and how many, apart from padding."""
    queries, keys, strips = given["q_length"], given["kv_length"], []
    height = max(_STRIP_ELEMENTS // (given["batch_size"] * keys), 1)
    given = {**given, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    for top in range(0, queries, height):
        rows = {"q_length": min(height, queries - top), "q_offset": given.get("q_offset", 0) + top}
        seen = library.sdpa_mask(**{**given, **rows})[:, 0].to(torch.uint8)
        found = seen.argmax(2), keys - 1 - seen.flip(2).argmax(2), seen.sum(2, dtype=torch.int32)
        strips.append(torch.stack(found))
    return torch.cat(strips, 2).cpu()


def _matching(
    shape: tuple[int, int, int], filled: int, first: Tensor, last: Tensor, count: Tensor
) -> AttentionMask | None:
    """Return the mask in which the queries see exactly those keys, if there is one."""
    batch, queries, keys = shape
    if (count != last - first + 1).any():
        return None
    if not first.any() and (last == keys - 1).all() and not (queries == 1 and filled == keys):
        return AttentionMask(shape, causal=False)
    if not queries <= filled <= keys:
        return None
    own = torch.arange(filled - queries, filled, device="cpu").expand(batch, -1)
    causal = torch.equal(last, own)
    is_start = torch.nn.functional.pad(first[:, 1:] == own[:, 1:], (1, 0))
    segments = is_start.cumsum(1)
    # The cached keys belong to the first query's segment, as far back as it sees.
    cached = (torch.arange(filled - queries, device="cpu") >= first[:, :1]).long() - 1
    segments = torch.cat([cached, segments], 1)
    asking = segments[:, filled - queries :].contiguous()
    start = torch.searchsorted(segments, asking)
    end = own if causal else torch.searchsorted(segments, asking, right=True) - 1
    reach = int(torch.maximum(own - first, last - own).max())
    for window in (None, reach + 1):
        limit = keys if window is None else reach
        lowest, highest = start.maximum(own - limit), end.minimum(own + limit)
        if torch.equal(first, lowest) and torch.equal(last, highest):
            return AttentionMask(shape, causal, window, segments)
    return None
