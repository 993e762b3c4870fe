"""A quantized weight, kept for as long as the weight's bytes stay the same."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from fp8ext._native import compat
from fp8ext._native.library import is_capturing, ops
from fp8ext._quant.casts import CastConfig, cast, cast_into
from fp8ext._quant.tensor import QuantizedTensor

_UPDATE_CHECKSUMS = compat.direct(ops.update_checksums)


class _Entry:
    def __init__(self, device: torch.device) -> None:
        self.q: QuantizedTensor | None = None
        self.layout: tuple[torch.Size, torch.dtype] | None = None  # of the weight
        self.address = 0  # of the weight that was verified last
        self.checksums = torch.empty(0, dtype=torch.int64, device=device)
        self.is_fresh = torch.zeros((), dtype=torch.float32, device=device)

    def clear(self) -> None:
        if self.layout is not None:
            self.q = self.layout = None
            self.is_fresh.zero_()


class WeightCache:
    """Holds a weight's FP8 form for each way in which its GEMMs need it cast.

    A version counter misses writes through `.data`, by fused optimizers and by CUDA graphs, so the
    weight's checksums tell whether it has changed. The host never waits for a GPU's answer: every
    cast is launched, and a flag on the device turns those that are not needed into no-ops.
    """

    def __init__(self, configs: Iterable[CastConfig], device: torch.device) -> None:
        self._entries = {(config.block, config.delayed): _Entry(device) for config in configs}
        self._is_captured = False  # a CUDA graph has the entries' addresses

    @property
    def flags(self) -> list[torch.Tensor]:
        """The tensors that `invalidate` writes to."""
        return [entry.is_fresh for (_, delayed), entry in self._entries.items() if delayed]

    def get(
        self, weight: torch.Tensor, config: CastConfig, *, transposed: bool, verify: bool
    ) -> QuantizedTensor:
        """Return the quantized weight.

        Args:
            transposed: A GEMM may ask for its transpose. That is then written from the start, so
                that one flag covers both, in every CUDA graph.
            verify: False in a backward pass whose forward pass got the same entry.
        """
        entry = self._entries[config.block, config.delayed]
        self._is_captured |= is_capturing(weight.device)
        address, entry.address = entry.address, weight.data_ptr()
        if entry.q is not None and not verify and address == entry.address:
            return entry.q
        if entry.layout != (weight.shape, weight.dtype):
            self._prepare(entry, weight, config)
        _UPDATE_CHECKSUMS(weight, entry.checksums, entry.is_fresh)
        if entry.q is not None and not weight.is_cuda and entry.is_fresh.item():
            return entry.q
        with torch.inference_mode(False), torch.no_grad():
            if entry.q is None:
                entry.q = cast(weight, config, transpose=transposed)
            else:
                config = config._replace(skip=entry.is_fresh)
                cast_into(entry.q, weight, config, transpose=transposed)
            entry.is_fresh.fill_(1)
        return entry.q

    def _prepare(self, entry: _Entry, weight: torch.Tensor, config: CastConfig) -> None:
        """Fit `entry` to the weight, and free those of the other mode: training, or eval."""
        for (_, delayed), other in self._entries.items():
            if other is entry or (delayed != config.delayed and not self._is_captured):
                other.clear()
        count = ops.checksum_count(weight.numel() * weight.element_size())
        with torch.inference_mode(False):
            entry.checksums = torch.empty(count, dtype=torch.int64, device=weight.device)
        entry.layout = weight.shape, weight.dtype

    def invalidate(self) -> None:
        """Drop what was cast with a delayed scale, which is about to change."""
        for flag in self.flags:
            flag.zero_()
