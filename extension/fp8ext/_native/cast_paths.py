"""Chooses the kernels for casts. All give the same bytes, so the choice is only one of speed."""

from __future__ import annotations

import contextlib
import os
import platform
from collections.abc import Iterator

import torch

from fp8ext._native.library import BUILD, ops

# In the order of fp8k_path, each with its kind of device.
CAST_PATHS = dict.fromkeys(["portable", "avx2", "avx512", "neon"], "cpu")
CAST_PATHS |= dict.fromkeys(["integer", "hardware"], "cuda")
_NAMES = list(CAST_PATHS)
_CPU = -1  # the binding's device index for it

_MACHINES = {"avx2": "x86_64", "avx512": "x86_64", "neon": "aarch64"}
# The paths to check here. Those of another family of processors are not even compiled.
HOST_PATHS = {
    path: device
    for path, device in CAST_PATHS.items()
    if _MACHINES.get(path) in (None, platform.machine())
}


def why_unavailable(path: str) -> str | None:
    """Return why `path` cannot run here (on the current GPU, for a CUDA path), or None."""
    if path not in CAST_PATHS:
        raise ValueError(f"unknown cast path {path!r}: choose from {', '.join(CAST_PATHS)}")
    cuda = CAST_PATHS[path] == "cuda"
    if cuda and not BUILD["cuda"]:
        return "fp8ext was built without CUDA"
    if cuda and not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    device = torch.cuda.current_device() if cuda else _CPU
    reason: str = ops.path_error(_NAMES.index(path), device)
    return reason or None


def cast_path(device: torch.device | str = "cpu") -> str:
    """Return the name of the path that casts on `device` take."""
    device = torch.device(device)
    if device.type == "cpu":
        return _NAMES[int(ops.current_path(_CPU))]
    if device.type != "cuda":
        raise ValueError(f"expected a CPU or CUDA device, not {device}")
    reason = why_unavailable("integer")
    if reason:
        raise RuntimeError(f"fp8ext cannot cast on {device}: {reason}")
    index = torch.cuda.current_device() if device.index is None else device.index
    return _NAMES[int(ops.current_path(index))]


@contextlib.contextmanager
def force_cast_path(path: str) -> Iterator[None]:
    """Make all threads use `path` for its kind of device. It is an error if it cannot run."""
    before = _force(path)
    try:
        yield
    finally:
        ops.force_path(CAST_PATHS[path] == "cuda", before)


def _force(path: str) -> int:
    reason = why_unavailable(path)
    if reason:
        raise RuntimeError(f"the cast path {path!r} cannot run here: {reason}")
    before: int = ops.force_path(CAST_PATHS[path] == "cuda", _NAMES.index(path))
    return before


def _force_from_environment() -> dict[str, str]:
    setting = os.environ.get("FP8EXT_CAST", "")
    forced: dict[str, str] = {}
    try:
        for path in setting.lower().replace(",", " ").split():
            _force(path)
            if forced.setdefault(CAST_PATHS[path], path) != path:
                raise ValueError(f"it names two paths for {CAST_PATHS[path]}")
    except (ValueError, RuntimeError) as error:
        raise type(error)(f"FP8EXT_CAST={setting}: {error}") from None
    return forced


# The path that FP8EXT_CAST names for each kind of device.
FORCED = _force_from_environment()
