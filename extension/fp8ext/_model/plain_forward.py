"""Tells whether a subclass's own `forward` is just that of `nn.Linear`, as Falcon's is.

It goes by the operations, and not by their results on a sample: an adapter that starts at zero, a
clamp or a dropout in eval mode would pass such a test.
"""

from __future__ import annotations

import inspect
import operator
import types
from typing import Any

import torch
from torch import fx, nn

# All the globals and attributes that such a function may name, besides its class.
_NAMES = {"weight", "bias", "super", "forward", "torch", "nn", "functional", "F", "linear"}
_NAMES |= {"matmul", "add", "T", "mT", "t", "transpose"}
_TRANSPOSES = {("T",), ("mT",), (), (0, 1), (1, 0), (-1, -2), (-2, -1)}


def has_plain_forward(layer: nn.Module) -> bool:
    """Return whether `forward` is `x @ weight.T + bias` in any mode, and does nothing else."""
    overrides = type(layer).__mro__[: type(layer).__mro__.index(nn.Linear)]
    if not all(_is_simple(kind) for kind in overrides if "forward" in vars(kind)):
        return False
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    x, weight, bias = (fx.Proxy(graph.placeholder(n), tracer) for n in ("x", "weight", "bias"))
    has_bias = layer.bias is not None
    members = {"__class__": type(layer), "__slots__": (), "weight": weight}
    stand_in = type("StandIn", (), {**members, "bias": bias if has_bias else None})()
    try:
        result: Any = type(layer).forward(stand_in, x)
        terms: dict[Any, str] = {}
        for node in graph.nodes:
            terms[node] = _term(node, terms)
        return "other" not in terms.values() and terms[result.node] == ("y" if has_bias else "xw")
    except Exception:  # it is the user's code, given what it was not written for
        return False


def _is_simple(kind: type) -> bool:
    """Return whether its `forward` takes only the input, and can read no switch."""
    function = vars(kind)["forward"]
    if not isinstance(function, types.FunctionType):
        return False
    code = function.__code__
    takes_more = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if takes_more or code.co_kwonlyargcount or code.co_argcount != 2:
        return False
    return {*code.co_names, *code.co_freevars} <= {*_NAMES, "__class__", kind.__name__}


def _term(node: fx.Node, terms: dict[Any, str]) -> str:
    """Return what a node computes: an input's name, "wt", "xw", "y" or "other"."""
    if node.op == "placeholder":
        return str(node.target)
    target = node.target
    given: tuple[Any, ...] = tuple(terms.get(x, x) for x in (*node.args, *node.kwargs.values()))
    if target is nn.functional.linear and node.kwargs.keys() <= {"bias"}:
        results = {(): "xw", (None,): "xw", ("bias",): "y"}
        return results.get(given[2:], "other") if given[:2] == ("x", "weight") else "other"
    if node.kwargs:
        return "other"
    if target in (getattr, "t", torch.t, "transpose", torch.transpose):
        return "wt" if given[0] == "weight" and given[1:] in _TRANSPOSES else "other"
    if target in (operator.matmul, torch.matmul, "matmul") and given == ("x", "wt"):
        return "xw"
    is_sum = target in (operator.add, operator.iadd, torch.add, "add")
    return "y" if is_sum and given in (("xw", "bias"), ("bias", "xw")) else "other"
