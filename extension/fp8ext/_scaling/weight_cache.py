"""A quantized weight, kept from one micro-batch to the next."""

from __future__ import annotations

import torch

from fp8ext._native.compat import version_of
from fp8ext._native.library import is_capturing
from fp8ext._quant.casts import CastConfig, cast, cast_into
from fp8ext._quant.granularity import Block
from fp8ext._quant.tensor import QuantizedTensor


class _Entry:
    def __init__(self, device: torch.device) -> None:
        self.q: QuantizedTensor | None = None
        self.valid = False
        self.flag = torch.zeros((), dtype=torch.float32, device=device)  # `valid`, for the device


class WeightCache:
    """Holds a weight's FP8 form for each block shape that its GEMMs need.

    The host decides what to cast again, until a CUDA graph has captured the layer. From then on,
    replays can end a step unseen by the host. So every cast is launched, and a flag on the device
    turns those that are not needed into no-ops.
    """

    def __init__(self, blocks: set[Block], device: torch.device) -> None:
        self.casts = 0  # that the host has launched
        self.captured = False
        self._entries = {block: _Entry(device) for block in blocks}
        self._source: object = None
        self._held: torch.Tensor | None = None  # so that no other weight can get its address

    @property
    def flags(self) -> list[torch.Tensor]:
        return [entry.flag for entry in self._entries.values()]

    def get(self, weight: torch.Tensor, config: CastConfig, *, transposed: bool) -> QuantizedTensor:
        """Return the quantized weight. With `transposed`, a GEMM may ask for its transpose."""
        source = (weight.data_ptr(), version_of(weight), weight.dtype, weight.stride())
        if source != self._source:
            self.invalidate()
            self._source, self._held = source, weight.detach()
        self.captured |= is_capturing(weight.device)
        entry = self._entries[config.block]
        if entry.q is not None and entry.valid and not self.captured:
            return entry.q
        config = config._replace(skip=entry.flag if self.captured else None)
        # A graph must write the transpose from the start, as another graph may come to read it.
        transposed &= self.captured
        with torch.inference_mode(False), torch.no_grad():
            if entry.q is None or entry.q.shape != weight.shape:
                entry.q = cast(weight, config, transpose=transposed)
            else:
                cast_into(entry.q, weight, config, transpose=transposed)
            if self.captured:
                entry.flag.fill_(1)
        entry.valid = True
        self.casts += 1
        return entry.q

    def invalidate(self) -> None:
        for entry in self._entries.values():
            entry.valid = False
            if self.captured:
                entry.flag.zero_()
