"""Small models and loops for the training tests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

import fp8ext
from fp8ext.testing.inputs import mixed_values


class Conv1D(nn.Module):
    """A mock of transformers' Conv1D, so that the suite needs no transformers."""

    __module__ = "transformers.pytorch_utils"

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) * 0.1)
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self.weight + self.bias


def batch(
    shape: Sequence[int], device: str = "cpu", seed: int = 0, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Values below 1 in magnitude, with the same bits on every release."""
    return (mixed_values(shape, torch.float32, seed=seed) / 64).to(device, dtype)


def plain_mlp(device: str = "cpu") -> nn.Sequential:
    model = nn.Sequential(nn.Linear(32, 48), nn.ReLU(inplace=True), nn.Linear(48, 32))
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter.copy_(batch(parameter.shape, seed=seed))
    return model.to(device)


def mlp(scaling: str = "current", device: str = "cpu", **options: Any) -> nn.Sequential:
    return fp8ext.convert(plain_mlp(device), fp8ext.Recipe(scaling, **options))


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    steps: range,
    *,
    run: Callable[[torch.Tensor], torch.Tensor] | None = None,
    micro_batches: int = 1,
) -> list[float]:
    """The losses, on inputs whose size changes from step to step."""
    device, losses = str(next(model.parameters()).device), []
    for step in steps:
        optimizer.zero_grad()
        for part in range(micro_batches):
            x = batch([24, 32], device, 10 * step + part) * (1 + step * 7 % 5 + part)
            loss = (run or model)(x.requires_grad_()).square().mean()
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
    return losses


def assert_same_state(a: nn.Module, b: nn.Module) -> None:
    first, second = a.state_dict(), b.state_dict()
    if list(first) != list(second):
        raise AssertionError(f"the keys differ: {list(first)} and {list(second)}")
    if differing := [key for key in first if not torch.equal(first[key], second[key])]:
        raise AssertionError(f"{differing} differ")
