"""Reaches the weights that accelerate's `device_map` has offloaded to the CPU or a disk."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn


def offloading_hook(module: nn.Module) -> Any:
    """Return accelerate's hook that brings in the module's weights for each call, or None."""
    hook = vars(module).get("_hf_hook")
    hooks = getattr(hook, "hooks", [hook])
    return next((hook for hook in hooks if getattr(hook, "offload", False)), None)


@contextlib.contextmanager
def onloaded(layer: Any, names: Sequence[str] = ("weight",)) -> Iterator[None]:
    """Give the layer its offloaded weights, and then offload those that it has to the CPU."""
    hook = offloading_hook(layer)
    if hook is None:
        yield
        return
    parameters, buffers, device = layer._parameters, layer._buffers, hook.execution_device
    scale_keys = [f"{name}_scale_inv" for name in names]
    for name in names:
        stored = hook.weights_map[name].to(device, parameters[name].dtype)
        parameters[name] = nn.Parameter(stored, requires_grad=False)
    for key in buffers.keys() & scale_keys if hook.offload_buffers else ():
        buffers[key] = hook.weights_map[key].to(device)
    yield
    own = {key: buffers[key].cpu() for key in buffers.keys() & scale_keys}
    for name in names:
        own[name] = parameters[name].detach().cpu()
        parameters[name] = nn.Parameter(own[name].to("meta"), requires_grad=False)
    hook.weights_map = collections.ChainMap(own, hook.weights_map)
