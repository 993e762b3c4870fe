"""The check of 64-bit indexing, for whoever has the memory."""

from __future__ import annotations

import torch

import fp8ext

SHAPE = (2**16 + 3, 2**15 + 1)  # a little over 2**31 elements, in odd sizes
BYTES_NEEDED = 13 * 2**30


def assert_marker_survives(zeros: torch.Tensor) -> None:
    """Put markers into the last row of `zeros`, bfloat16 of SHAPE, and check that they arrive."""
    zeros[-1, -1], zeros[-1, 0] = -7.0, 3.5
    assert fp8ext.amax(zeros).item() == 7.0

    def check(data: torch.Tensor, first: tuple[int, int]) -> None:
        assert (data[-1, -1].item(), data[first].item()) == (0xFE, 0x76)
        assert torch.stack([part.count_nonzero() for part in data.split(4096)]).sum() == 2

    q = fp8ext.quantize(zeros, "e4m3", transpose=True)
    check(q.transposed().codes, (0, -1))
    check(q.codes, (-1, 0))
    del q
    q = fp8ext.quantize(zeros, "e4m3", scale=64.0)
    check(q.codes, (-1, 0))
    assert q.dequantize(dtype=torch.bfloat16)[-1, [0, 1, -1]].tolist() == [3.5, 0.0, -7.0]
    check(q.transposed().codes, (0, -1))
