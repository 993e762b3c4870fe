"""Reads a module of experts by the contract of transformers' experts interface.

A class that `use_experts_implementation` decorates promises that its layout and `_apply_gate` say
all that it computes. fp8ext keeps to that contract, but does not register in the interface's table:
the table is chosen by a config that all layers share, and that other models may share too.

Llama 4's experts are outside the interface. Their weights are the same, but each gets all tokens.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

GATE_UP, UP, DOWN = WEIGHT_NAMES = "gate_up_proj", "up_proj", "down_proj"
_INTERFACE = "transformers.integrations.moe"
_UNROUTED = "transformers.models.llama4.modeling_llama4", "Llama4TextExperts.forward"


class Projection(NamedTuple):
    """One of a module's two 3-D weights, as transformers lays it out in high precision."""

    name: str
    experts: int
    out_features: int  # of gate and up together, where it has both
    in_features: int
    is_transposed: bool  # experts x inputs x outputs, and not experts x outputs x inputs
    is_interleaved: bool  # the outputs of gate and up alternate, and do not follow each other

    @property
    def parts(self) -> int:
        """2 for gate and up, which are parts 0 and 1, and else 1."""
        return 2 if self.name == GATE_UP else 1

    def outputs_of(self, part: int | None) -> slice:
        """Return the outputs of a part, or for None all."""
        if part is None:
            return slice(0, self.out_features, 1)
        if part not in range(self.parts):
            raise IndexError(f"{self.name} has no part {part}")
        if self.is_interleaved:
            return slice(part, self.out_features, self.parts)
        size = self.out_features // self.parts
        return slice(part * size, (part + 1) * size, 1)


def interface_class(module: nn.Module) -> type[nn.Module] | None:
    """Return the module's class, or the base, whose `forward` is known to be that of experts."""
    for kind in type(module).__mro__:
        forward: Any = vars(kind).get("forward")
        origin = getattr(forward, "__globals__", {}).get("__name__")
        if origin == _INTERFACE:
            return kind
        if origin == _UNROUTED[0] and forward.__qualname__ == _UNROUTED[1]:
            return kind if forward.__code__.co_argcount == 2 else None
    return None


def is_routed(module: nn.Module) -> bool:
    """Return whether the experts go through the interface, which gives them these attributes."""
    return hasattr(module, "is_transposed")


def is_transposed(module: nn.Module) -> bool:
    return bool(getattr(module, "is_transposed", True))


def has_bias(module: nn.Module) -> bool:
    return bool(getattr(module, "has_bias", False))


def has_gate(module: nn.Module) -> bool:
    return bool(getattr(module, "has_gate", True))  # which the first releases of 5 lack


def weight_names(module: nn.Module) -> tuple[str, str]:
    return GATE_UP if has_gate(module) else UP, DOWN


def bias_of(module: Any, name: str) -> Any:
    return getattr(module, f"{name}_bias") if has_bias(module) else None


def projection_of(module: Any, name: str, weight: Tensor) -> Projection:
    experts, *sides = weight.shape
    if is_transposed(module) and weight.is_floating_point():  # FP8 data never is
        sides.reverse()
    is_interleaved = name == GATE_UP and not getattr(module, "is_concatenated", True)
    return Projection(name, experts, sides[0], sides[1], is_transposed(module), is_interleaved)


def projections(module: Any) -> list[Projection]:
    """Return the weights of a module of experts, converted or not."""
    return [projection_of(module, name, module._parameters[name]) for name in weight_names(module)]
