"""The two passes of one projection of all experts, each of which is one call of the binding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8ext._distributed.state import DistributedScalingState
from fp8ext._gemm import backends
from fp8ext._gemm.flops import count_gemms
from fp8ext._linear.passes import LinearPasses, SavedInput
from fp8ext._native import compat
from fp8ext._native.library import ops
from fp8ext._quant.recipe import Recipe

_FORWARD, _BACKWARD = map(compat.direct, (ops.experts_forward, ops.experts_backward))


class ExpertsPasses(LinearPasses):
    """Runs the GEMMs of tokens that are sorted by expert. `in_axis` is of an expert's matrix.

    `bounds` are those of `Groups`, on the device and on the host.
    """

    def __init__(self, recipe: Recipe, in_axis: int, experts: int) -> None:
        super().__init__(recipe, in_axis)
        self.experts = experts
        self.scaling = DistributedScalingState(recipe, in_axis, experts)

    def __reduce__(self) -> tuple[Any, ...]:
        _, arguments, state = super().__reduce__()
        return ExpertsPasses, (*arguments, self.experts), state

    def grouped_forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        bounds: Sequence[Tensor],
        dtype: torch.dtype,
        record_amax: bool,
        keep_input: bool,
        training: bool,
    ) -> tuple[Tensor, SavedInput]:
        """Return the output, and what the backward pass needs of the input."""
        (settings, cublaslt), _ = self.forward_plan(weight, dtype, record_amax, training)
        state = self.scaling.history, self.scaling.stats, settings
        out, data, scale_inv, backend = _FORWARD(
            x, weight, bias, *bounds, *state, dtype, record_amax, keep_input
        )
        self.backend = backends.checked_name(backend, cublaslt) or self.backend
        count_gemms(1, x, weight)
        return out, SavedInput(data, scale_inv, cublaslt)

    def grouped_backward(
        self,
        grad: Tensor,
        saved: SavedInput,
        weight: Tensor,
        bounds: Sequence[Tensor],
        dtypes: Sequence[torch.dtype],
        wanted: Sequence[bool],
        training: bool,
    ) -> Sequence[Tensor | None]:
        """Return the `wanted` gradients of input, weight and bias. `dtypes` has the first two's."""
        settings, cublaslt = self.backward_plan(weight, grad.dtype, training)
        state = self.scaling.history, self.scaling.stats, settings
        *gradients, backend = _BACKWARD(grad, *saved, weight, *bounds, *state, *dtypes, *wanted[:3])
        backends.checked_name(backend, cublaslt)
        count_gemms(wanted[0] + wanted[1], grad, weight)
        return tuple(gradients)
