"""A module of experts: both passes in training, and one token through FP8 weights."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

import fp8ext
from fp8ext.bench import case
from fp8ext.bench.case import Case, Settings, Side, Target
from fp8ext.testing.experts import LayerLoop, MockExperts
from fp8ext.testing.memory import saved_bytes

_RECIPES = ("current", "delayed", "rowwise", "blockwise")


class _Sizes(NamedTuple):
    experts: int
    hidden: int
    inner: int
    top_k: int


_ON_GPU = _Sizes(8, 4096, 14336, 2), _Sizes(128, 2048, 768, 8)  # Mixtral-8x7B, Qwen3-30B-A3B


def cases(settings: Settings) -> Iterator[Case]:
    hidden = settings.size or 512
    small = _Sizes(64, hidden, max(hidden // 2, 1), 4)
    for sizes in _ON_GPU if settings.on_gpu and not settings.size else [small]:
        yield from _cases(settings, sizes)


def _cases(settings: Settings, sizes: _Sizes) -> Iterator[Case]:
    plain: Any = MockExperts(*sizes[:3], device=settings.device).to(settings.dtype)
    plain.act_fn = nn.SiLU()

    def converted(loop: bool, scaling: str, weights: str | None = None) -> nn.Module:
        module = LayerLoop(plain) if loop else copy.deepcopy(plain)
        return fp8ext.convert(module, fp8ext.Recipe(scaling), weights=weights)

    def of_transformers() -> nn.Module:
        """Return Mixtral's module, with the grouped GEMM that its model takes by default."""
        mixtral = case.peer_module("transformers.models.mixtral.modeling_mixtral")
        config = mixtral.MixtralConfig(hidden_size=1, intermediate_size=1)
        config._experts_implementation = "grouped_mm"
        module: nn.Module = mixtral.MixtralExperts(config)
        vars(module).update(num_experts=sizes.experts, _parameters=dict(plain._parameters))
        return module

    def sides(run: Callable[[nn.Module], Side], *options: Any) -> tuple[Any, dict[str, Any]]:
        peers = {case.LOOP: lambda: run(converted(True, *options))}
        if settings.on_gpu:
            peers[case.EAGER] = lambda: run(plain)
            peers[case.TRANSFORMERS] = lambda: run(of_transformers())
        else:  # where bfloat16 may take tens of times as long
            peers[case.FLOAT32] = lambda: run(copy.deepcopy(plain).float())
        return lambda: run(converted(False, *options)), peers

    shape = f"{sizes.experts} experts of {sizes.hidden} x {sizes.inner}, top {sizes.top_k}"
    shape += f", {case.name_of(settings.dtype)}"
    tokens = (settings.tokens or (16384 if settings.on_gpu else 512)) * settings.times
    shape += f"; {tokens} tokens, and 1 through FP8 weights"
    training = functools.partial(_passes, inputs=_routed(settings, sizes, tokens))
    for scaling in _RECIPES:
        name, (ours, peers) = f"{sizes.experts} experts, {scaling}", sides(training, scaling)
        targets = [Target(name, "speed", [case.LOOP], 1)]
        yield Case(shape, {name: ours}, peers, targets, "saved for backward")
    decoding = functools.partial(_inference, inputs=_routed(settings, sizes, settings.times))
    name, (ours, peers) = f"{sizes.experts} experts, FP8 weights", sides(decoding, "rowwise", "fp8")
    targets = [Target(name, "speed", [case.LOOP], 1)]
    yield Case(shape, {name: ours}, peers, targets, "weights")


def _routed(settings: Settings, sizes: _Sizes, tokens: int) -> tuple[torch.Tensor, ...]:
    scores = settings.random(tokens, sizes.experts, dtype=torch.float32)
    weights, index = scores.softmax(1).topk(sizes.top_k)
    return settings.random(tokens, sizes.hidden), index, weights.to(settings.dtype)


def _typed_for(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    first = next(module.parameters())
    return x.to(first.dtype if first.is_floating_point() else x.dtype, copy=True)


def _passes(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Side:
    x, weights = (_typed_for(module, inputs[i]).requires_grad_() for i in (0, 2))
    forward, grad = functools.partial(module, x, inputs[1], weights), x.detach().flip(0)
    leaves = [x, weights, *module.parameters()]

    def work() -> object:
        return torch.autograd.grad(forward(), leaves, grad, allow_unused=True)

    work()
    fp8ext.step(module)  # so that delayed scaling has its scales
    return Side(work, memory=saved_bytes(module, forward))


def _inference(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Side:
    x, weights = (_typed_for(module, inputs[i]) for i in (0, 2))

    def work() -> object:
        with torch.inference_mode():
            return module(x, inputs[1], weights)

    return Side(work, memory=case.bytes_of(*module.state_dict().values()))
