"""All that differs between PyTorch releases."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

_library = getattr(torch, "library", None)
CAN_COMPILE = hasattr(_library, "register_fake")  # from 2.4

if CAN_COMPILE:
    is_compiling = torch.compiler.is_compiling
else:

    def is_compiling() -> bool:
        return False


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None where autocast is off."""
    if CAN_COMPILE:
        on = torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if on else None
    if device.type == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` goes into a CUDA graph. Before 1.12, PyTorch does not tell."""
    ask = getattr(torch.cuda, "is_current_stream_capturing", None)
    return device.type == "cuda" and ask is not None and bool(ask())


def onednn_has_bfloat16() -> bool:
    try:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    except (AttributeError, RuntimeError):  # an old release, or one without oneDNN
        return bool(torch.backends.mkldnn.is_available())


def bump_version(x: torch.Tensor) -> None:
    """Tells autograd and the transpose cache of a write that torch has not made."""
    if not x.is_inference():
        x.view(-1)[:0].zero_()  # a view shares the counter


def outside_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    disable = getattr(torch, "_disable_dynamo", None)
    return disable(function) if disable else function


def after_every_optimizer_step(callback: Callable[[], None]) -> None:
    module = importlib.import_module("torch.optim.optimizer")
    if hasattr(module, "register_optimizer_step_post_hook"):  # from 2.0
        module.register_optimizer_step_post_hook(outside_compile(lambda *_: callback()))
        return
    # Older releases have no hook, but run every step() inside a profiler range. Wrapping step()
    # itself would miss each optimizer whose scheduler has already taken hold of it.
    scope: Any = torch.autograd.profiler.record_function
    leave = scope.__exit__

    @functools.wraps(leave)
    def leave_and_call(self: Any, error: Any, *rest: Any) -> Any:
        if error is None and self.name.startswith("Optimizer.step#"):
            callback()
        return leave(self, error, *rest)

    scope.__exit__ = leave_and_call


def after_every_adoption(callback: Callable[[torch.nn.Module, str, Any], None]) -> None:
    """Calls back with parent, name and child when a module gets a child. Not before 2.0."""
    register = getattr(torch.nn.modules.module, "register_module_module_registration_hook", None)
    if register:
        register(callback)
