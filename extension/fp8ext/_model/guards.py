"""Stops the methods of PEFT and transformers that would silently take FP8 data for values."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

from torch import nn

from fp8ext._linear.weight_only import WeightOnlyLayer
from fp8ext._model.selection import LayerSite, has_dora
from fp8ext._native import compat


def refuse_merge(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "an adapter cannot be merged into FP8 weights. Call fp8ext.revert(model), merge, and "
        "convert again."
    )


def refuse_save(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "transformers would write these FP8 weights as plain bytes. Call "
        "fp8ext.save_pretrained(model, folder), or fp8ext.revert(model) first."
    )


def refuse_dora(adapter: nn.Module, _: object) -> None:
    if has_dora(adapter) and isinstance(adapter.base_layer, WeightOnlyLayer):
        raise RuntimeError(
            "DoRA needs the weight's values, and this layer has only FP8 data. Use plain LoRA, "
            "or add the adapter before fp8ext.convert, which then leaves its layers alone."
        )


def _guard_adapter(parent: nn.Module, name: str, child: object) -> None:
    if name == "base_layer" and isinstance(child, WeightOnlyLayer) and "merge" not in vars(parent):
        vars(parent)["merge"] = refuse_merge
        parent.register_forward_pre_hook(refuse_dora)


@functools.cache
def _watch_adapters() -> None:
    compat.on_module_registration(_guard_adapter)


def guard(site: LayerSite) -> None:
    """Make the modules around a weight-only layer refuse what would misread its weight."""
    _watch_adapters()
    if site.ancestors:
        _guard_adapter(site.ancestors[-1], site.name.rpartition(".")[2], site.layer)
    for ancestor in site.ancestors:
        if hasattr(type(ancestor), "base_model_prefix"):  # and not PEFT's, which saves adapters
            vars(ancestor)["save_pretrained"] = refuse_save


def release(module: nn.Module) -> None:
    """Undo `guard` for one module."""
    for name, refusal in (("merge", refuse_merge), ("save_pretrained", refuse_save)):
        if vars(module).get(name) is refusal:
            del vars(module)[name]
    for key in [key for key, hook in module._forward_pre_hooks.items() if hook is refuse_dora]:
        del module._forward_pre_hooks[key]
