"""FP8 data with its scales."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8ext._native.compat import is_compiling, version_of
from fp8ext._native.library import ops
from fp8ext._quant.formats import format_number, torch_dtype
from fp8ext._quant.granularity import Granularity, block_of, granularity_of


class QuantizedTensor:
    """An FP8 tensor with its scales, as `quantize` returns it.

    Attributes:
        codes: The FP8 bytes as uint8, in the shape of the input.
        scale: What the input was multiplied by: float32 on the same device, with one number for
            the tensor or for each row, column or block.
        scale_inv: `1 / scale`, or NaN if the cast had no usable scale.
        format: "e4m3" or "e5m2".
        amax: The largest magnitude under each scale, if it is known.
        granularity: What shares a scale, as `quantize` takes it.
    """

    def __init__(
        self,
        codes: Tensor,
        scale: Tensor,
        scale_inv: Tensor,
        format: str,
        *,
        amax: Tensor | None = None,
        granularity: Granularity = "tensor",
    ) -> None:
        format_number(format)
        self.codes = codes
        self.scale = scale
        self.scale_inv = scale_inv
        self.format = format
        self.amax = amax
        self._block = block_of(granularity)
        # The transposed FP8 data, with the tensor that it was made from and both versions.
        self._transpose: tuple[Tensor, Tensor, tuple[int, int]] | None = None

    @property
    def granularity(self) -> Granularity:
        return granularity_of(self._block)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def dequantize(self, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return `float32(code) * scale_inv`, rounded once more for a 16-bit `dtype`."""
        return decode(self.codes, self.format, self._block, self.scale_inv, dtype)

    def transposed(self) -> QuantizedTensor:
        """Return the transposed matrix, with contiguous FP8 data.

        The bytes are moved, never cast again, and are kept until either side is written to.
        """
        data_t = self._cached_transpose()
        if data_t is None:
            data_t = ops.transpose(self.codes)
            self._cache_transpose(data_t)
        other = self._transposed_with(data_t)
        if self.codes.is_contiguous():
            other._cache_transpose(self.codes)
        return other

    def as_float8(self) -> Tensor:
        """Return the FP8 data as torch's float8 dtype, without a copy. Needs PyTorch 2.1."""
        return self.codes.view(torch_dtype(self.format))

    def _transposed_with(self, data_t: Tensor) -> QuantizedTensor:
        """Return the transposed matrix around `data_t`. Its scales are views of these."""
        scale, scale_inv = self.scale.t(), self.scale_inv.t()
        amax = None if self.amax is None else self.amax.t()
        shared = granularity_of((self._block[1], self._block[0]))
        return QuantizedTensor(data_t, scale, scale_inv, self.format, amax=amax, granularity=shared)

    def _cache_transpose(self, data_t: Tensor) -> None:
        if is_compiling():
            return  # a compiled graph does not count writes, so a cache could go stale
        self._transpose = (data_t, self.codes, (version_of(self.codes), version_of(data_t)))

    def _cached_transpose(self) -> Tensor | None:
        if is_compiling() or self._transpose is None:
            return None
        data_t, data, versions = self._transpose
        is_fresh = data is self.codes and versions == (version_of(data), version_of(data_t))
        return data_t if is_fresh else None

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor({self.format}, shape={tuple(self.shape)}, "
            f"granularity={self.granularity!r}, device={self.device})"
        )


def decode(
    data: Tensor, format: str, block: Sequence[int], scale_inv: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return the values that FP8 `data` stands for."""
    values: Tensor = ops.dequantize(data, format_number(format), block, scale_inv, dtype)
    return values
