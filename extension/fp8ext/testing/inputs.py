"""Test inputs. They come from integer arithmetic, so they are the same bits on every release."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import torch

from fp8ext.testing import reference

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
FORMATS = ("e4m3", "e5m2")


def integer_type(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.float32 else torch.int16


def from_bits(bits: Sequence[int] | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a CPU tensor whose elements have these unsigned bit patterns."""
    half = 2 ** (torch.finfo(dtype).bits - 1)
    signed: torch.Tensor = (torch.as_tensor(bits, dtype=torch.int64) + half) % (2 * half) - half
    return signed.to(integer_type(dtype)).view(dtype)


def mixed_values(shape: Sequence[int], dtype: torch.dtype, *, seed: int = 0) -> torch.Tensor:
    """Return finite values of both signs over 16 binades, unordered; at most 4093 distinct."""
    position = torch.arange(math.prod(shape), dtype=torch.int64) + 7919 * seed
    pick = (position % 1000003) ** 2 % 999983 % 4093
    noise = (pick + 1) * 2654435761 % 2**32
    layouts = {torch.float32: (117, 23), torch.float16: (5, 10), torch.bfloat16: (117, 7)}
    exponent, mantissa_bits = layouts[dtype]
    magnitude = exponent * 2**mantissa_bits + noise % (16 * 2**mantissa_bits)
    sign = (noise >= 2**31) * 2 ** (torch.finfo(dtype).bits - 1)
    return from_bits(sign + magnitude, dtype).reshape(tuple(shape))


def float32_boundaries(format: str, scale: float = 1.0) -> torch.Tensor:
    """Return each FP8 value and midpoint over `scale`, and its neighbours, in both signs."""
    values = reference.VALUES[format]
    beyond = [*values[1:], 2 * values[-1] - values[-2]]
    points = [*values, beyond[-1], *((low + high) / 2 for low, high in zip(values, beyond))]
    centres = [struct.unpack("<I", struct.pack("<f", point / scale))[0] for point in points]
    bits = [centre + step for centre in centres for step in range(-3, 4) if centre + step >= 0]
    return from_bits([*bits, *(pattern + 2**31 for pattern in bits)], torch.float32)
