"""The numerical contract in plain Python, by search in a table of each format's values.

It shares no code and no method with the kernels, and uses neither torch nor numpy. A Python float
holds the product of two float32 exactly, and their quotient closely enough that rounding it once
more gives the correctly rounded float32.
"""

from __future__ import annotations

import bisect
import math
import struct
from collections.abc import Iterable

NAN_CODE = 0x7F

# mantissa bits, exponent bias, and the code of the largest finite value
_LAYOUTS = {"e4m3": (3, 7, 0x7E), "e5m2": (2, 15, 0x7B)}


def _magnitudes(mantissa_bits: int, bias: int, last_code: int) -> list[float]:
    steps = 2**mantissa_bits
    fields = (divmod(code, steps) for code in range(last_code + 1))
    return [
        (1 + mantissa / steps) * 2.0 ** (exponent - bias)
        if exponent
        else mantissa / steps * 2.0 ** (1 - bias)
        for exponent, mantissa in fields
    ]


# For each format, the finite values from zero up. A value's index is its code.
VALUES = {name: _magnitudes(*layout) for name, layout in _LAYOUTS.items()}


def decode(code: int, format: str) -> float:
    values, index = VALUES[format], code % 128
    if index < len(values):
        magnitude = values[index]
    else:
        magnitude = math.inf if (format, index) == ("e5m2", 0x7C) else math.nan
    return -magnitude if code >= 128 else magnitude


def encode(value: float, format: str) -> int:
    """Return the nearest code, the even one on a tie, and the largest for anything beyond."""
    if math.isnan(value):
        return NAN_CODE
    values = VALUES[format]
    magnitude = min(abs(value), values[-1])
    code = bisect.bisect_left(values, magnitude)
    if values[code] != magnitude:
        middle = (values[code - 1] + values[code]) / 2
        if magnitude < middle or (magnitude == middle and code % 2):
            code -= 1
    return code + 128 * (math.copysign(1, value) < 0)


def round_to(value: float, dtype: str) -> float:
    """Return `value` rounded to "float32", "float16" or "bfloat16", to nearest even."""
    if not math.isfinite(value):
        return value
    if dtype == "bfloat16":
        spacing = 2.0 ** (max(math.frexp(value)[1], -125) - 8)
        rounded = math.copysign(round(value / spacing) * spacing, value)
        return round_to(rounded, "float32")  # changes only what overflows
    kind = {"float32": "<f", "float16": "<e"}[dtype]
    try:
        return float(struct.unpack(kind, struct.pack(kind, value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def amax(values: Iterable[float]) -> float:
    magnitudes = [abs(value) for value in values]
    return math.nan if any(map(math.isnan, magnitudes)) else max(magnitudes, default=0.0)


def scales(
    largest: float,
    format: str,
    *,
    scale: float | None = None,
    margin: int = 0,
    power_of_two: bool = False,
) -> tuple[float, float]:
    """Return the scale and scale_inv for a tensor whose amax is `largest`."""
    if scale is None:
        if not math.isfinite(largest):
            return 1.0, math.nan
        scale = round_to(VALUES[format][-1] / max(largest, 2.0**-40), "float32") / 2**margin
        if power_of_two:
            scale = 2.0 ** (math.frexp(scale)[1] - 1)
    scale = round_to(scale, "float32")
    return scale, round_to(1 / scale, "float32")


def quantize(value: float, scale: float, format: str) -> int:
    return encode(round_to(value * scale, "float32"), format)


def dequantize(code: int, scale_inv: float, format: str, dtype: str = "float32") -> float:
    return round_to(round_to(decode(code, format) * scale_inv, "float32"), dtype)
