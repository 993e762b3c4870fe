"""`python -m fp8ext`: checks known casts on every path, and names the back ends in use.

This is the sanity check of the EasyBuild recipes, so it needs nothing but torch.
"""

from __future__ import annotations

import math
import sys

import torch

import fp8ext
from fp8ext._native.cast_paths import HOST_PATHS, why_unavailable

# A value that all three input types hold, and its FP8 bytes in E4M3 and E5M2 at scale 1.
KNOWN = [
    (0.0, 0x00, 0x00),
    (-0.0, 0x80, 0x80),
    (1.0, 0x38, 0x3C),
    (1.0625, 0x38, 0x3C),  # E4M3 ties round to even: down here, up next
    (1.1875, 0x3A, 0x3D),
    (-1.375, 0xBB, 0xBE),
    (2.0**-9, 0x01, 0x18),  # the smallest subnormals
    (2.0**-16, 0x00, 0x01),
    (448.0, 0x7E, 0x5F),
    (61440.0, 0x7E, 0x7B),  # saturation
    (-math.inf, 0xFE, 0xFB),
    (math.nan, 0x7F, 0x7F),
]
FINITE = 10  # how many of them are


def wrong_casts(device: str) -> list[str]:
    wrong = []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for column, format in enumerate(("e4m3", "e5m2"), start=1):
            # Long enough for the vector loops, and also without NaN, which takes a way of its own.
            for cases in (KNOWN[:FINITE] * 1000, KNOWN * 1000):
                x = torch.tensor([case[0] for case in cases]).to(dtype).to(device)
                data = fp8ext.quantize(x, format, scale=1.0).codes.cpu().tolist()
                wrong += [
                    f"{dtype} {case[0]} to {format} gave {code:#04x}, not {case[column]:#04x}"
                    for case, code in zip(cases, data)
                    if code != case[column]
                ]
    return list(dict.fromkeys(wrong))


def known_gemm(device: str, dtype: torch.dtype) -> tuple[str, bool]:
    """Return the back end, and whether it gets a GEMM right in which nothing needs rounding."""
    layer = fp8ext.Linear(32, 16, bias=False, recipe=fp8ext.Recipe(power_of_two=True))
    x = (torch.arange(48 * 32) % 5 - 2).view(48, 32).float()
    with torch.no_grad():
        layer.weight.copy_((torch.arange(16 * 32) % 3 - 1).view(16, 32))
        wanted = x @ layer.weight.t()
        found = layer.to(device, dtype)(x.to(device, dtype))
    return fp8ext.stats(layer).layers[0].backend, torch.equal(found.float().cpu(), wanted)


def main() -> int:
    print(f"fp8ext {fp8ext.__version__} on PyTorch {torch.__version__}")
    failed, devices = False, []
    for path, device in HOST_PATHS.items():
        reason = why_unavailable(path)
        if reason:
            print(f"{device:4} {path:8}  not checked: {reason}")
            continue
        devices.append(device)
        in_use = ", in use" if fp8ext.cast_path(device) == path else ""
        with fp8ext.force_cast_path(path):
            wrong = wrong_casts(device)
        print(f"{device:4} {path:8}  {'WRONG BYTES' if wrong else 'ok'}{in_use}")
        for line in wrong:
            print(f"    {line}")
        failed |= bool(wrong)
    for device in dict.fromkeys(devices):
        for dtype in (torch.float32, torch.bfloat16):
            backend, right = known_gemm(device, dtype)
            print(f"{device:4} GEMM of {dtype} through {backend}  {'ok' if right else 'WRONG'}")
            failed |= not right
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
