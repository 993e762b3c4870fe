"""The amax history of delayed scaling: a layer's `fp8_state`, one float32 tensor.

That of experts has one more dimension in front, and is such a history for each.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fp8ext._native.library import ops
from fp8ext._quant.formats import format_number
from fp8ext._quant.recipe import Recipe, Role

FORMAT = 1
_ROUNDING = 0.1  # by which a mean of checkpoints may be off, even if it was summed in bfloat16
# The columns of a role's row, as in fp8kernels.h. A scale of 0 means that there is none yet.
VERSION, CURSOR, SCALE, PENDING, RING = range(5)


def new(recipe: Recipe, stack: Sequence[int] = ()) -> torch.Tensor:
    state = torch.zeros(*stack, len(Role), RING + recipe.history, dtype=torch.float32, device="cpu")
    state[..., VERSION] = FORMAT
    return state


def advance(histories: Sequence[tuple[torch.Tensor, Recipe]]) -> None:
    """End the step for `histories`, which are on one device, with one kernel."""
    settings = []
    for _, recipe in histories:
        gradient_format = format_number(recipe.format_of(Role.GRADIENT))
        settings += [gradient_format, recipe.margin, int(recipe.power_of_two)]
    ops.update_histories([history for history, _ in histories], settings)


def restored(saved: object, recipe: Recipe, stack: Sequence[int] = ()) -> torch.Tensor:
    """Return a saved history fitted to the length and margin of `recipe`; for None, a new one."""
    if saved is not None and not isinstance(saved, torch.Tensor):
        raise ValueError(f"expected a tensor, not {type(saved).__name__}")
    state = new(recipe, stack)
    if saved is None or saved.is_meta:
        return state
    saved = saved.detach().to("cpu", torch.float32)
    version = saved.flatten()[0].item() if saved.numel() else FORMAT
    if not abs(version - FORMAT) < _ROUNDING:
        raise ValueError(
            f"it has format {version:g}, and this fp8ext reads {FORMAT}. Upgrade fp8ext."
        )
    if saved.shape[:-1] != state.shape[:-1] or saved.shape[-1] <= RING:
        rows = ", ".join(map(str, state.shape[:-1]))
        raise ValueError(f"its shape is {tuple(saved.shape)}, not ({rows}, {RING} + history)")
    saved = saved.index_fill(-1, torch.tensor([SCALE], device="cpu"), 0)  # it is worked out again
    if not bool((saved.isfinite() & (saved >= 0)).all()):
        raise ValueError("it holds a negative number, an infinity or a NaN")
    saved[..., VERSION] = FORMAT
    saved[..., CURSOR] = saved[..., CURSOR].round() % (saved.shape[-1] - RING)
    if saved.shape == state.shape:
        state.copy_(saved)
    else:
        for row, old in zip(state.flatten(0, -2), saved.flatten(0, -2)):
            newest = old[RING:].roll(-int(old[CURSOR]))[-recipe.history :]
            row[-len(newest) :] = newest
    state[..., PENDING] = 0
    advance([(state, recipe)])  # with nothing pending, this only sets the scales
    state[..., PENDING] = saved[..., PENDING]
    return state
