"""FP8 data with its scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8ext._native.compat import is_compiling, version_of
from fp8ext._native.library import ops
from fp8ext._quant.formats import format_number, torch_dtype
from fp8ext._quant.granularity import Granularity, block_of, granularity_of


class _Transpose:
    """A matrix's transposed FP8 data, and what tells whether it still matches."""

    def __init__(self, data_t: Tensor, data: Tensor) -> None:
        self.data_t = data_t
        self.versions = version_of(data), version_of(data_t)
        self.is_exposed = False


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
        self._data = codes
        self.scale = scale
        self.scale_inv = scale_inv
        self.format = format
        self.amax = amax
        self._block = block_of(granularity)
        # Other code has had the data. It can then write to it unseen, as through `.data` or NumPy.
        self._is_exposed = True
        self._transpose: _Transpose | None = None
        self._source: _Transpose | None = None  # that has this data, in a result of `transposed`

    @property
    def codes(self) -> Tensor:
        self._expose()
        return self._data

    @codes.setter
    def codes(self, data: Tensor) -> None:
        self._data, self._is_exposed, self._transpose, self._source = data, True, None, None

    @property
    def granularity(self) -> Granularity:
        return granularity_of(self._block)

    @property
    def shape(self) -> torch.Size:
        return self._data.shape

    @property
    def device(self) -> torch.device:
        return self._data.device

    def dequantize(self, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return `float32(code) * scale_inv`, rounded once more for a 16-bit `dtype`."""
        return decode(self._data, self.format, self._block, self.scale_inv, dtype)

    def transposed(self) -> QuantizedTensor:
        """Return the transposed matrix, with contiguous FP8 data.

        The bytes are moved, never cast again. They are kept for the next call, which moves them
        anew if the `codes` of either side have been read, and so may have been written to.
        """
        scale, scale_inv = self.scale.t(), self.scale_inv.t()
        amax = None if self.amax is None else self.amax.t()
        shared = granularity_of((self._block[1], self._block[0]))
        data_t = self._transposed_data()
        other = QuantizedTensor(
            data_t, scale, scale_inv, self.format, amax=amax, granularity=shared
        )
        other._source = None if is_compiling() else self._transpose
        return other

    def as_float8(self) -> Tensor:
        """Return the FP8 data as torch's float8 dtype, without a copy. Needs PyTorch 2.1."""
        return self.codes.view(torch_dtype(self.format))

    def _expose(self) -> None:
        self._is_exposed = True
        if self._source is not None:
            self._source.is_exposed = True

    def _transposed_data(self) -> Tensor:
        kept = self._kept_transpose()
        if kept is None:
            data_t: Tensor = ops.transpose(self._data)
            self._keep_transpose(data_t)
            return data_t
        if self._is_exposed or kept.is_exposed:
            ops.transpose_into(self._data, kept.data_t)
        return kept.data_t

    def _keep_transpose(self, data_t: Tensor) -> None:
        if is_compiling():
            return  # a compiled graph does not count writes
        if self._transpose is not None and self._transpose.data_t is data_t:
            self._transpose.versions = version_of(self._data), version_of(data_t)
        else:
            self._transpose = _Transpose(data_t, self._data)

    def _kept_transpose(self) -> _Transpose | None:
        """Return the transpose to reuse. After a write that torch has seen, it is the caller's."""
        kept = None if is_compiling() else self._transpose
        if kept is None or kept.versions != (version_of(self._data), version_of(kept.data_t)):
            return None
        return kept

    def __getstate__(self) -> dict[str, Any]:
        names = "codes", "scale", "scale_inv", "format", "amax", "_block"
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in state.keys() - {"_transpose"}:  # which format 1 saved
            setattr(self, name, state[name])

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
