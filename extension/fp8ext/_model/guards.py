"""The guards that pickles of format 1 have on the modules around FP8 weights."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import nn


def refuse_method(*_: Any, **__: Any) -> NoReturn:
    """Stand in for `merge` and `save_pretrained`."""
    raise RuntimeError(
        "this model has FP8 weights. Call fp8ext.revert(model) first, or save it with "
        "fp8ext.save_pretrained(model, folder)."
    )


def allow_forward(*_: Any) -> None:
    """Stand in for the forward hook that refused DoRA."""


def release(module: nn.Module) -> None:
    """Remove the guards from one module."""
    for name in [name for name, value in vars(module).items() if value is refuse_method]:
        del vars(module)[name]
    for key in [key for key, hook in module._forward_pre_hooks.items() if hook is allow_forward]:
        del module._forward_pre_hooks[key]
