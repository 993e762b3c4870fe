"""Reaches the weights that accelerate's `device_map` has offloaded to the CPU or a disk."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from fp8ext._linear.weight_only import SCALE_KEY


def offloading_hook(module: nn.Module) -> Any:
    """Return accelerate's hook that brings in the module's weights for each call, or None."""
    hook = vars(module).get("_hf_hook")
    hooks = getattr(hook, "hooks", [hook])
    return next((hook for hook in hooks if getattr(hook, "offload", False)), None)


@contextlib.contextmanager
def onloaded(layer: Any) -> Iterator[None]:
    """Give the layer its offloaded weight, and then offload the one that it has to the CPU."""
    hook = offloading_hook(layer)
    if hook is None:
        yield
        return
    parameters, device = layer._parameters, hook.execution_device
    stored = hook.weights_map["weight"].to(device, parameters["weight"].dtype)
    parameters["weight"] = nn.Parameter(stored, requires_grad=False)
    if SCALE_KEY in layer._buffers and hook.offload_buffers:
        layer._buffers[SCALE_KEY] = hook.weights_map[SCALE_KEY].to(device)
    yield
    own = {"weight": parameters["weight"].detach().cpu()}
    if SCALE_KEY in layer._buffers:
        own[SCALE_KEY] = layer._buffers[SCALE_KEY].cpu()
    hook.weights_map = collections.ChainMap(own, hook.weights_map)
    parameters["weight"] = nn.Parameter(own["weight"].to("meta"), requires_grad=False)
