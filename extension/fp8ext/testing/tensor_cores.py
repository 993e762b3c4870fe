"""How far the sums of FP8 tensor cores can be from the exact ones.

A core adds a group of products to its running sum s. With E the largest power of two among s and
the products, it cuts each term toward zero to a multiple of the unit 2**-13 E, adds exactly, and
cuts the sum to 14 bits (Khattak and Mikaitis, arXiv 2512.07004). So in each group:

- a product p loses p mod unit. That is nothing for most, since a product has only 8 bits, and it
  never shrinks as the unit grows. So an upper bound on |s| bounds the loss;
- s loses less than a unit, and only to a larger product, since it has 14 bits already;
- the new sum loses less than 2**-13 of its own power of two.

A positive term can only lower the result, and a negative one only raise it, so the two sides are
kept apart. The bound on s is the largest sum over any run of groups that ends here. It therefore
holds wherever a GEMM splits K, or moves its sums to float32 more often than it must.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_UNIT = 2.0**-13
_MOST_PRODUCTS = 2**22  # that are held at a time

# Without fast accumulation, cuBLASLt is taken to move its sums to float32 at least this often.
PROMOTION_INTERVAL = 128


class Operand(NamedTuple):
    """A quantized matrix whose rows a GEMM contracts."""

    unscaled: Tensor  # the FP8 values, in float64
    scales: Tensor  # one for each of them
    format: str

    @property
    def values(self) -> Tensor:
        return self.unscaled * self.scales


def group_size(device: torch.device) -> int:
    """Return how many products one instruction adds. The H100's bound holds for later cards."""
    return 16 if torch.cuda.get_device_capability(device) == (8, 9) else 32


def error_bounds(a: Operand, b: Operand, group: int, *, fast: bool) -> tuple[Tensor, Tensor]:
    """Return how far each element of `a @ b.T` can be below its exact value, and how far above."""
    height = max(_MOST_PRODUCTS // (group * max(len(b.unscaled), 1)), 1)
    parts = [
        _bounds(Operand(unscaled, scales, a.format), b, group, fast)
        for unscaled, scales in zip(a.unscaled.split(height), a.scales.split(height))
    ]
    below, above = torch.cat(parts, 1)
    return below, above


def _bounds(a: Operand, b: Operand, group: int, fast: bool) -> Tensor:
    # Along the first axis of these is what goes for positive terms, and then for negative ones.
    bounds = a.unscaled.new_zeros(2, len(a.unscaled), len(b.unscaled))
    reach = torch.zeros_like(bounds)  # of the running sum
    for k in range(0, a.unscaled.shape[1], group):
        if not fast and k % PROMOTION_INTERVAL == 0:
            reach.zero_()
        x, y = a.unscaled[:, k : k + group], b.unscaled[:, k : k + group]
        top = (_exponents(x, a.format)[:, None] * _exponents(y, b.format)).amax(2).double()
        unit = _UNIT * torch.maximum(top, _power_of_two(reach.amax(0)))
        # float32 holds the products, and these quotients, exactly.
        cuts = (x.float()[:, None] * y.float()).div_(unit.float()[..., None]).frac_()
        lost = torch.stack([cuts.clamp(min=0).sum(2), -cuts.clamp_(max=0).sum(2)]) * unit
        of_old_sum = torch.minimum(reach, _UNIT * top)
        exact = x @ y.t()
        reach = (reach + torch.stack([exact, -exact]) + lost.flip(0)).clamp_(min=0)
        of_new_sum = _UNIT * _power_of_two(reach)
        bounds += (lost + of_old_sum + of_new_sum) * a.scales[:, k, None] * b.scales[:, k]
    return bounds


def _power_of_two(x: Tensor) -> Tensor:
    """Return the largest power of two up to `x`, which is float64 and not negative; 0 for 0."""
    return (x.contiguous().view(torch.int64) & 0x7FF << 52).view(torch.float64)


def _exponents(x: Tensor, format: str) -> Tensor:
    """Return the exponents as powers of two. A subnormal has that of the smallest normal."""
    return _power_of_two(x.abs()).clamp_(min=2.0 ** (-6 if format == "e4m3" else -14)).float()
