"""Shows torch's FlopCounterMode the GEMMs that run within the binding, where it cannot see them."""

from __future__ import annotations

import torch

from fp8ext._native import compat


def count_gemms(count: int, x: torch.Tensor, weight: torch.Tensor) -> None:
    """Count that many GEMMs of the tokens of `x` with `weight`, or with one of its experts.

    Registering formulas would import the counter's module, and Triton with it, in every process.
    """
    if compat.is_counting_flops():
        tokens = x.new_empty((count * x.shape[:-1].numel(), weight.shape[-2]), device="meta")
        torch.mm(tokens, x.new_empty(weight.shape[-2:], device="meta"))
