"""Finds cuBLASLt, and says what it can do on a device."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from fp8ext._native.library import ops

_NAME = "libcublasLt.so"


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def has_fp8_cores(device: torch.device) -> bool:
    return capability(device) >= (8, 9)


def candidates() -> Iterator[str]:
    """Yield paths to try, torch's own first. Wheels keep it where the loader does not look."""
    if chosen := os.environ.get("FP8EXT_CUBLASLT"):
        yield chosen
        return
    yield from re.findall(rf"/\S*/{re.escape(_NAME)}\S*", Path("/proc/self/maps").read_text())[:1]
    folders = [(folder, "nvidia/*/lib") for folder in sys.path if folder]
    if home := os.environ.get("CUDA_HOME"):
        folders += [(home, "lib64"), (home, "targets/*/lib")]
    for folder, pattern in folders:
        yield from map(str, sorted(Path(folder).glob(f"{pattern}/{_NAME}.*"), reverse=True))
    yield from (f"{_NAME}.{major}" for major in (13, 12, 11))


@functools.cache
def _version() -> int | str:
    """Return the version of the first library that loads, or why none does."""
    refusals = []
    for path in candidates():
        answer: str = ops.load_cublaslt(path)
        if answer.isdigit():
            return int(answer)
        refusals.append(f"{path}: {answer}")
    return f"there is no usable cuBLASLt ({refusals[0]}). Name one in FP8EXT_CUBLASLT"


def why_unavailable(device: torch.device) -> str | None:
    if not has_fp8_cores(device):
        return f"{device} has no FP8 tensor cores"
    version = _version()
    if isinstance(version, str):
        return version
    if capability(device) == (8, 9) and version < 120100:
        return "FP8 on capability 8.9 needs the cuBLASLt of CUDA 12.1"
    return None


def why_no_scale_modes(device: torch.device) -> str | None:
    """Return why a cuBLASLt that runs on `device` cannot apply row and block scales there."""
    if capability(device) != (9, 0):
        major, minor = capability(device)
        return f"cuBLASLt has them only on capability 9.0, and this GPU has {major}.{minor}"
    return "they need the cuBLASLt of CUDA 12.9" if int(_version()) < 120900 else None
