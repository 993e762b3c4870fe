"""Stops Hugging Face's `save_pretrained` from writing FP8 data that would load back as values.

The guard is on their base classes: a layer cannot know which models it is, or will be, a part of.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from fp8ext._native import compat
from fp8ext._native.threads import once

_SAVERS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "huggingface_hub.hub_mixin": "ModelHubMixin",
}


@once
def guard_savers(layer_type: type[nn.Module]) -> None:
    """Refuse to save a model that has such a layer, also in libraries that are imported later."""
    unguarded = dict(_SAVERS)

    def guard_imported(*_: object) -> None:
        for module in list(unguarded):
            saver = getattr(sys.modules.get(module), _SAVERS[module], None)
            if saver is not None and unguarded.pop(module, ""):
                saver.save_pretrained = _guarded(saver.save_pretrained, layer_type)

    guard_imported()
    compat.on_module_registration(guard_imported)


def _guarded(save: Callable[..., Any], layer_type: type[nn.Module]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        for name, module in self.named_modules() if isinstance(self, nn.Module) else ():
            if isinstance(module, layer_type):
                raise RuntimeError(
                    f"{name} has FP8 weights, which save_pretrained would write as plain bytes. "
                    "Call fp8ext.save_pretrained(model, folder), or fp8ext.revert(model) first."
                )
        return save(self, *args, **kwargs)

    return save_pretrained
