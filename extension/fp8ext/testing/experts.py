"""A mock of transformers' experts, and the loop over layers that they must equal."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8ext._experts import interface
from fp8ext.testing.models import Conv1D

LAYOUTS: dict[str, dict[str, bool]] = {
    "plain": {},
    "interleaved": {"is_transposed": True, "has_bias": True, "is_concatenated": False},
    "ungated": {"has_gate": False, "has_bias": True},
}
_Project = Callable[[int, int, Tensor], Tensor]  # of a projection's number, an expert and tokens


def _dispatch(self: Any, *args: Tensor) -> Any:
    return self.eager(*args)


def loop(module: Any, project: _Project, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Return the result of `module`, with one call of `project` for each matrix that has tokens."""
    chosen, top_k = index.flatten(), index.shape[1]
    counts = torch.bincount(chosen, minlength=module.num_experts + 1).tolist()
    order = torch.sort(chosen, stable=True)[1]
    *groups, unrouted = x.repeat_interleave(top_k, 0).index_select(0, order).split(counts)
    activate = module._apply_gate if module.has_gate else module.act_fn
    results = [
        project(1, expert, activate(project(0, expert, rows)))
        for expert, rows in enumerate(groups)
        if len(rows)
    ]
    zeros = torch.zeros_like(unrouted, dtype=results[0].dtype if results else x.dtype)
    rows = torch.cat([*results, zeros]).index_select(0, order.argsort())
    return (rows.view(*index.shape, x.shape[1]) * weights[:, :, None]).sum(1).to(x.dtype)


class MockExperts(nn.Module):
    """Has what transformers' `use_experts_implementation` gives a class."""

    has_gate, has_bias, is_transposed, is_concatenated = True, False, False, True
    forward = types.FunctionType(_dispatch.__code__, {"__name__": "transformers.integrations.moe"})

    def __init__(
        self, experts: int, hidden: int, inner: int, layout: str = "plain", device: Any = None
    ) -> None:
        super().__init__()
        vars(self).update(LAYOUTS[layout], num_experts=experts)
        self.act_fn = nn.ReLU()  # exact, wherever in a vector an element is
        sides = (inner * (1 + self.has_gate), hidden), (hidden, inner)
        for name, (outputs, inputs) in zip(interface.weight_names(self), sides):
            sizes = 2.0 ** torch.linspace(-1, 1, experts, device=device) * inputs**-0.5
            weight = torch.randn(experts, outputs, inputs, device=device).mul_(sizes[:, None, None])
            weight = weight.transpose(1, 2).contiguous() if self.is_transposed else weight
            self.register_parameter(name, nn.Parameter(weight))
            if self.has_bias:
                self.register_parameter(
                    f"{name}_bias", nn.Parameter(torch.randn(experts, outputs, device=device))
                )

    def _apply_gate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1) if self.is_concatenated else (x[:, ::2], x[:, 1::2])
        product: Tensor = self.act_fn(gate) * up
        return product

    def eager(self, *inputs: Tensor) -> Tensor:
        names = interface.weight_names(self)
        weights = [getattr(self, name).unbind() for name in names]

        def project(number: int, expert: int, x: Tensor) -> Tensor:
            weight, bias = weights[number][expert], interface.bias_of(self, names[number])
            weight = weight.t() if self.is_transposed else weight
            return nn.functional.linear(x, weight, None if bias is None else bias[expert])

        return loop(self, project, *inputs)


class LayerLoop(nn.Module):
    """The same experts as a linear layer for each matrix: `layers[projection][expert]`."""

    def __init__(self, experts: MockExperts) -> None:
        super().__init__()
        self.experts = [experts]  # no child
        self.layers: Any = nn.ModuleList()
        for name in interface.weight_names(experts):
            weights, biases = getattr(experts, name), interface.bias_of(experts, name)
            self.layers.append(layers := nn.ModuleList())
            for number, weight in enumerate(weights):
                layer: Any = Conv1D(1, 1) if experts.is_transposed else nn.Linear(1, 1)
                layer.weight = nn.Parameter(weight.detach().clone(), weights.requires_grad)
                layer.bias = None if biases is None else nn.Parameter(biases[number].data.clone())
                layers.append(layer)

    def forward(self, *inputs: Tensor) -> Tensor:
        layers = list(self.layers)
        return loop(self.experts[0], lambda number, expert, x: layers[number][expert](x), *inputs)


class Mixture(nn.Module):
    """A router and its experts, with a residual connection."""

    def __init__(self, layout: str = "plain", experts: int = 4, hidden: int = 32) -> None:
        super().__init__()
        self.gate = nn.Linear(hidden, experts, bias=False)
        self.experts = MockExperts(experts, hidden, 16, layout)

    def forward(self, x: Tensor) -> Tensor:
        weights, index = self.gate(x).softmax(-1).topk(2)
        out: Tensor = x + self.experts(x, index, weights)
        return out


def routed(
    counts: Sequence[int], hidden: int, device: Any = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor, Tensor]:
    """Return tokens, and two choices for each, that give the experts `counts` rows."""
    chosen = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    index = chosen[torch.randperm(len(chosen))].view(-1, 2)
    x, weights = torch.randn(len(index), hidden), torch.rand(index.shape)
    return x.to(device, dtype), index.to(device), weights.to(device, dtype)
