"""Sorts tokens by expert, runs both projections on them, and adds up each token's results."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8ext._experts import interface
from fp8ext._linear.converted import Converted, check_input
from fp8ext._native import compat
from fp8ext._native.library import is_capturing
from fp8ext._native.transforms import ReverseModeFunction


class Groups(NamedTuple):
    """The rows of each expert. The index one past the last expert stands for none."""

    experts: Tensor  # of each row, in ascending order
    bounds: Tensor  # where the rows of each index start, and where the last ones end
    host_bounds: Tensor | None  # None while a CUDA graph is being captured

    def checked_host_bounds(self, what: str) -> Tensor:
        if self.host_bounds is None:
            raise RuntimeError(
                f"a CUDA graph cannot capture {what}: the host must read how many tokens each has. "
                "Leave them out with convert's filter."
            )
        return self.host_bounds


class Experts(Converted):
    """The base of the mixins for experts."""

    def _fp8_checked_weight(self) -> tuple[Tensor, int]:
        """Return the first projection's weight or FP8 data, and its input features."""
        raise NotImplementedError

    def _fp8_project(self, name: str, x: Tensor, groups: Groups) -> Tensor:
        """Return each row of `x` through its expert's matrix and bias."""
        raise NotImplementedError

    def forward(self, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        weight, features = self._fp8_checked_weight()
        check_input(hidden_states, weight, features)
        run: Any = self._fp8_routed if interface.is_routed(self) else self._fp8_unrouted
        out: Tensor = run(weight.shape[0], hidden_states, *args, **kwargs)
        return out

    def _fp8_unrouted(self, count: int, x: Tensor) -> Tensor:
        """Give each of `count` experts an equal run of the rows, as Llama 4 does."""
        x = x.reshape(-1, x.shape[-1])
        rows, rest = len(x) // count, len(x) % count
        if rest:
            raise ValueError(f"{len(x)} rows cannot be shared equally by {count} experts")
        if x.is_meta:
            return torch.empty_like(x)
        module: Any = self
        bounds = (torch.arange(count + 2, device=on).clamp(max=count) for on in (x.device, "cpu"))
        experts = torch.arange(count, device=x.device)[:, None].expand(count, rows).reshape(-1)
        groups = Groups(experts, *(starts * rows for starts in bounds))
        gate, up = self._fp8_project(interface.GATE_UP, x, groups).chunk(2, dim=-1)
        return self._fp8_project(interface.DOWN, up * module.act_fn(gate), groups)

    def _fp8_routed(
        self, count: int, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        _check_routing(hidden_states, top_k_index, top_k_weights)
        if hidden_states.is_meta:
            return torch.empty_like(hidden_states)
        module: Any = self
        tokens, top_k = top_k_index.shape
        chosen = top_k_index.reshape(-1).long()
        experts, order = torch.sort(chosen, stable=True)
        bounds = torch.searchsorted(experts, torch.arange(count + 2, device=experts.device))
        places = order.scatter(0, order, torch.arange(tokens * top_k, device=order.device))
        sources = torch.div(order, max(top_k, 1), rounding_mode="floor")
        x = _gather(hidden_states, sources, places.view(tokens, top_k))
        can_wait = compat.is_compiling() or not is_capturing(x.device)
        groups = Groups(experts, bounds, bounds.cpu() if can_wait else None)

        first, second = interface.weight_names(self)
        x = self._fp8_project(first, x, groups)
        x = module._apply_gate(x) if interface.has_gate(self) else module.act_fn(x)
        x = _gather(self._fp8_project(second, x, groups), places, order[:, None])
        if getattr(self, "has_post_expert_norm", False):
            x = module._apply_post_expert_norm(x, chosen.clamp(max=count - 1))
            x = x.masked_fill((chosen == count)[:, None], 0)
        weighted = x.view(tokens, top_k, x.shape[1]) * top_k_weights[:, :, None]
        return weighted.sum(1).to(hidden_states.dtype)


def _check_routing(x: Tensor, index: Tensor, weights: Tensor) -> None:
    if x.dim() != 2 or index.dim() != 2 or index.shape != weights.shape or len(index) != len(x):
        raise ValueError(
            "experts take tokens x features, and indices and weights of tokens x top k, not "
            f"{tuple(x.shape)}, {tuple(index.shape)} and {tuple(weights.shape)}"
        )
    if index.is_floating_point():
        raise TypeError(f"the experts' indices must be integers, not {index.dtype}")
    if index.device != x.device:
        raise ValueError(f"the input is on {x.device}, but the indices are on {index.device}")


def _gather(x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
    """Return the rows `sources` of `x`. Each row of `places` says where that row of `x` goes."""
    if x.requires_grad and not (compat.is_compiling() or compat.is_transformed()):
        rows: Tensor = _Gather.apply(x, sources, places)
        return rows
    return x.index_select(0, sources)


class _Gather(ReverseModeFunction):
    """Its backward pass gathers too. torch's would add atomically, in any order and in 16 bits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (places,) = ctx.saved_tensors
        rows = grad.index_select(0, places.view(-1))
        if places.shape[1] != 1:
            rows = rows.view(*places.shape, grad.shape[1]).sum(1, dtype=grad.dtype)
        return rows, None, None
