"""Reads and adjusts the hooks of torch's parallel styles, which would gather in high precision.

A hook that is not recognized stays as it is. The results are then the same, for more bytes.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fp8ext._distributed import dtensors
from fp8ext._distributed.fsdp import is_sharded
from fp8ext._native import compat

_ORIGINAL = "_fp8_original_hook"  # on the hook that has taken its place


def scatter_dim_of(layer: nn.Module) -> int | None:
    """Return the dimension along which `RowwiseParallel` reduce-scatters the layer's output."""
    for hook in layer._forward_hooks.values():
        layouts = compat.style_layouts(hook, "RowwiseParallel._prepare_output_fn")
        if layouts and len(layouts) == 1 and type(layouts[0]).__name__ == "Shard":
            return int(layouts[0].dim)
    return None


def defer_own_gather(layer: nn.Module) -> None:
    """Have `ColwiseParallel` hand the layer its input as it comes, for the layer to gather."""
    for key, hook in layer._forward_pre_hooks.items():
        if layouts := compat.style_layouts(hook, "ColwiseParallel._prepare_input_fn"):
            _replace(layer, key, _wrapping_hook(compat.closure_of(hook)["device_mesh"], layouts))


def defer_gathers(module: nn.Module) -> None:
    """Have `PrepareModuleInput` defer the gather of the module's sequence-sharded inputs."""
    styles = sys.modules.get(compat.PARALLEL_STYLES)
    for key, hook in module._forward_pre_hooks.items() if styles else ():
        known = compat.closure_of(hook)
        style: Any = known.get("self")
        if type(style) is not getattr(styles, "PrepareModuleInput", None):
            continue
        if not style.use_local_output and not hasattr(hook, _ORIGINAL):
            deferring, carrier = copy.copy(style), nn.Module()
            deferring._prepare_input_arg = functools.partial(_prepared, style)
            deferring._apply(carrier, known["device_mesh"])
            _replace(module, key, *carrier._forward_pre_hooks.values())


def restore_hooks(module: nn.Module) -> None:
    hooks = module._forward_pre_hooks
    for key, hook in hooks.items():
        hooks[key] = getattr(hook, "__dict__", {}).get(_ORIGINAL, hook)


def _replace(module: nn.Module, key: int, hook: Any) -> None:
    setattr(hook, _ORIGINAL, module._forward_pre_hooks[key])
    module._forward_pre_hooks[key] = hook


def _wrapping_hook(mesh: Any, layouts: Any) -> Callable[..., Tensor]:
    from torch.distributed.tensor import DTensor

    def as_dtensor(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        x = inputs[0]
        return x if is_sharded(x) else DTensor.from_local(x, mesh, layouts, run_check=False)

    return as_dtensor


def _prepared(style: Any, x: Any, mesh: Any, layout: Any, wanted: Any) -> Any:
    if layout is None or wanted is None or not (layout.is_shard() and wanted.is_replicate()):
        return style._prepare_input_arg(x, mesh, layout, wanted)
    return dtensors.replicate_lazily(style._prepare_input_arg(x, mesh, layout, layout))
