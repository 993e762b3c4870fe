"""One layer's FP8 work: its three products, and the state that its casts read and write."""

from __future__ import annotations

import functools
import itertools
import secrets
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from fp8ext import _compat, _gemm, _history, _step
from fp8ext._blocks import granularity_of
from fp8ext._cast import Method, cast
from fp8ext._formats import format_number
from fp8ext._fsdp import Shard
from fp8ext._gemm import Operand, Options
from fp8ext._library import ops
from fp8ext._ranks import Group
from fp8ext._recipe import Recipe, Role
from fp8ext._team import Team
from fp8ext._tensor import QuantizedTensor
from fp8ext._weight_cache import WeightCache, version_of

_FORWARD_PASS, _BACKWARD_PASS = map(_compat.direct, (ops.forward_pass, ops.backward_pass))
SURVEY_SIZE = 4  # amax, smallest scale, saturated share, flushed share

# A graph that was exported from another process must not find a layer of this one.
_numbers = itertools.count(secrets.randbits(62))
_engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()


class Engine:
    """All matrices here are plain ones without gradients: tokens x features, or the weight.

    A weight of uint8 is the codes that FSDP2 has gathered.
    """

    def __init__(self, recipe: Recipe, in_axis: int) -> None:
        self.recipe = recipe
        self.in_axis = in_axis  # the weight's axis of input features
        self.is_stateful = recipe.scaling == "delayed" or recipe.cache_weights
        gradient = format_number(recipe.format_of(Role.GRADIENT))
        sides = [n for role in Role for axis in (0, 1) for n in recipe.block_of(role, axis)]
        plan = (in_axis, gradient, recipe.margin, int(recipe.power_of_two), *sides)
        self.backend: str | None = None  # of the last forward pass
        self.adapter: weakref.ref[torch.nn.Module] | None = None  # a PEFT layer around this one
        self._merged: tuple[str, ...] = ()
        # The version of the weight that the history describes; None for whichever comes next.
        self.known_version: int | None = None
        self.has_learnt = False  # since it was made or copied
        self.state: torch.Tensor | None = None
        self.cache: WeightCache | None = None
        self.team: Team | None = None
        self.place = 0  # in the team
        self.all_gather = False  # in FP8, once FSDP2 shards the weight
        self.shard: Shard | None = None
        self.is_borrowed = False  # the weight is FSDP's memory, which comes and goes
        self.is_shared = False  # the ranks' states have been made equal
        number = next(_numbers)
        _engines[number] = self
        with torch.inference_mode(False):
            # A tensor, so that torch.compile takes it as an input, and one graph serves all layers.
            self.handle = torch.tensor(number, device="cpu")
            self._plan = torch.tensor(plan, device="cpu")
            if recipe.scaling == "delayed":
                self.state = _history.new_state(recipe)
        self._settle(torch.device("cpu"))
        if self.is_stateful:
            _step.watch_optimizers()
            _watch_adapters()

    @staticmethod
    def of(handle: torch.Tensor) -> Engine:
        engine = _engines.get(int(handle))
        if engine is None:
            raise RuntimeError("the FP8 layer that this graph was made with is not in this process")
        return engine

    def __reduce__(self) -> tuple[Any, ...]:
        self.follow_merges()
        saved = {
            "state": self.state,
            "adapter": self.adapter and self.adapter(),
            "merged": self._merged,
            "team": (self.team, self.place, self.all_gather),
        }
        return Engine, (self.recipe, self.in_axis), saved

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.adapter = None if saved["adapter"] is None else weakref.ref(saved["adapter"])
        self._merged = saved["merged"]
        if saved["state"] is not None:
            self.load(saved["state"])
        team, place, all_gather = saved.get("team", (None, 0, False))
        if team is not None:
            self.join(team, place, all_gather=all_gather)

    def join(self, team: Team, place: int, *, all_gather: bool) -> None:
        team.add(self, place)
        self.all_gather, self.is_shared = all_gather, False
        if self.groups:
            _step.note_team(team)

    @property
    def groups(self) -> tuple[Group, ...]:
        """Those with which the layer ends its steps: mostly one, and none if it does so alone."""
        if self.team is None or not (self.state is not None or (self.shard and self.all_gather)):
            return ()
        if self.team.group is not None:
            return (self.team.group,)
        return self.shard.groups if self.shard else ()

    def borrow(self) -> None:
        """Neither the address nor the version of such a weight tells whether it has changed."""
        self.is_borrowed, self.cache = True, None

    def adopt_shard(self, parameter: Any) -> None:
        if self.shard is None:
            self.borrow()
            self.shard = Shard(parameter, all_gather=self.all_gather)
            if self.team is not None:
                self.team.agree(self.shard.groups, parameter.device)
                if self.groups:
                    _step.note_team(self.team)
        elif parameter.device_mesh == self.shard.mesh:  # and not one for after the forward pass
            self.shard.adopt(parameter)

    def version_of(self, weight: torch.Tensor) -> int:
        if self.shard:
            return version_of(self.shard.parameter)
        return 0 if self.is_borrowed else version_of(weight)

    def know(self, weight: torch.Tensor) -> None:
        """The history describes `weight` as it is now."""
        self.known_version = self.version_of(weight)
        if self.shard:
            self.shard.known_version = self.known_version

    def weight_method(self, *, stored: bool) -> Method:
        return (self._methods if stored else self._current)[Role.WEIGHT][self.in_axis]

    def move_to(self, device: torch.device) -> None:
        """On the meta device nothing could be kept, so the state stays where it is."""
        if device != self.device and device.type in ("cpu", "cuda"):
            self._settle(device)

    def _settle(self, device: torch.device) -> None:
        self.device = device
        with torch.inference_mode(False):
            self.surveys = torch.zeros(len(Role), SURVEY_SIZE, dtype=torch.float32, device=device)
            self._surveys = self.surveys.unbind()
            scales: Sequence[torch.Tensor | None] = [None] * len(Role)
            self.pending: Sequence[torch.Tensor] = ()  # each role's amax in this step
            if self.state is not None:
                self.state = self.state.to(device)
                scales = self.state[:, _history.SCALE].unbind()
                self.pending = self.state[:, _history.PENDING].unbind()
            # For each role, the cast for a product along each axis.
            self._methods = [
                [_method(self.recipe, role, axis, scales[role]) for axis in (0, 1)] for role in Role
            ]
            self._current = [
                [_method(self.recipe, role, axis, None) for axis in (0, 1)] for role in Role
            ]
            if self.recipe.cache_weights and not self.is_borrowed:
                self.cache = WeightCache({one.block for one in self._methods[Role.WEIGHT]}, device)

    def load(self, saved: object | None) -> None:
        """Takes a saved state, or with None starts anew. A CUDA graph keeps its addresses."""
        if self.state is not None:
            new = (
                _history.new_state(self.recipe)
                if saved is None
                else _history.restored(saved, self.recipe)
            )
            self.state.copy_(new)
            if self.shard:  # all ranks load, but perhaps only one has the history
                self.is_shared = self.shard.has_common_history = False
            if new[:, _history.PENDING].any():
                _step.note_run(self)  # it was saved within a step

    def invalidate(self) -> None:
        if self.cache:
            self.cache.invalidate()
        if self.shard:
            self.shard.invalidate()

    def end_step(self) -> None:
        """All but the history, which advances together with those of other layers."""
        self.invalidate()
        if self.has_learnt:
            self.known_version = None  # a step may move the weight
        if self.shard:
            self.shard.known_version = None
        if self.team:
            self.team.has_learnt, self.team.has_stepped = False, True

    def forward(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        learn: bool,
        keep_input: bool,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The output, and the flat codes and inverse scales that `backward` needs of the input.

        With `learn`, the amaxes count for delayed scaling.
        """
        self._begin(weight)
        version = self.version_of(weight)
        if learn or self.known_version is None:
            self.known_version = version
        self.has_learnt |= learn
        # A weight that moves without ever learning, as in an averaged copy, outgrows its history.
        stored, device = self.known_version == version, self.device
        methods = self._methods if stored else self._current
        if _gemm.always_decodes(device):
            out, codes, scale_inv, number = _FORWARD_PASS(
                x,
                *self._for_the_binding(weight, self.in_axis, learn, methods),
                bias,
                self.state if stored else None,
                self.surveys,
                self._plan,
                dtype,
                _gemm.is_narrow(device, dtype, self.recipe),
                learn,
                keep_input,
            )
            self.backend = _gemm.DECODED[number] or self.backend
            return out, codes, scale_inv
        axes = (1, 0) if keep_input else (1,)
        inputs = self._cast(x.contiguous(), Role.INPUT, axes, learn, methods[Role.INPUT])
        w = self._weight(weight, self.in_axis, learn, methods[Role.WEIGHT])
        options = Options(dtype, self.recipe, fast=True)
        out, backend = _gemm.product(inputs[0], w, bias, dtype, options)
        self.backend = backend or self.backend
        if not keep_input:
            return out, x.new_empty(0, dtype=torch.uint8), x.new_empty(0, dtype=torch.float32)
        return out, inputs[1].q.codes.view(-1), inputs[1].q.scale_inv.reshape(-1)

    def backward(
        self,
        grad: torch.Tensor,
        codes: torch.Tensor,
        scale_inv: torch.Tensor,
        weight: torch.Tensor,
        x_dtype: torch.dtype,
        weight_dtype: torch.dtype,
        wanted: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:
        """The gradients of input, weight and bias, as far as they are `wanted`."""
        self._begin(weight)
        if self.team:
            self.team.has_learnt = True
        if _gemm.always_decodes(self.device):
            axis, methods = 1 - self.in_axis, self._methods
            found: Sequence[torch.Tensor | None] = _BACKWARD_PASS(
                grad,
                codes,
                scale_inv,
                *(
                    self._for_the_binding(weight, axis, False, methods)
                    if wanted[0]
                    else (weight, None)
                ),
                self.state,
                self.surveys,
                self._plan,
                x_dtype,
                weight_dtype,
                _gemm.is_narrow(self.device, grad.dtype, self.recipe),
                wanted[0] + 2 * wanted[1] + 4 * wanted[2],
            )
            return found
        grad = grad.contiguous()
        axes = [axis for axis, is_wanted in zip((1, 0), wanted) if is_wanted]
        along = dict(
            zip(axes, self._cast(grad, Role.GRADIENT, axes, True, self._methods[Role.GRADIENT]))
        )
        options = Options(grad.dtype, self.recipe)
        gradients: list[torch.Tensor | None] = [None] * 3
        if wanted[0]:
            # Cast again rather than saved, which would cost a byte for each parameter.
            w = self._weight(weight, 1 - self.in_axis, False, self._methods[Role.WEIGHT])
            gradients[0] = _gemm.product(along[1], w, None, x_dtype, options)[0]
        if wanted[1]:
            x = self._kept_input(codes, scale_inv, len(grad), weight.shape[self.in_axis])
            a, b = (along[0], x) if self.in_axis else (x, along[0])
            gradients[1] = _gemm.product(a, b, None, weight_dtype, options)[0]
        if wanted[2]:
            gradients[2] = torch.sum(grad, 0, dtype=weight_dtype)
        return gradients

    def survey_weight(self, weight: torch.Tensor) -> None:
        self.move_to(weight.device)
        self.follow_merges()
        weight = weight.detach().contiguous()
        method = self._methods[Role.WEIGHT][self.in_axis]
        self._observe(weight, method, cast(weight, method), None, self._surveys[Role.WEIGHT])

    def _begin(self, weight: torch.Tensor) -> None:
        self.move_to(weight.device)
        if self.is_stateful:
            _step.note_run(self)
            self.follow_merges()

    def follow_merges(self) -> None:
        """PEFT merges through `.data`, into a weight that neither cache nor history knows."""
        if self.adapter is None:
            return
        adapter = self.adapter()
        unloaded = self._merged or ("unloaded",)
        merged = unloaded if adapter is None else tuple(getattr(adapter, "merged_adapters", ()))
        if merged != self._merged:
            self._merged = merged
            self.invalidate()
            if self.state is not None:
                self.state[Role.WEIGHT, _history.CURSOR :] = 0

    def _cast(
        self,
        x: torch.Tensor,
        role: Role,
        axes: Sequence[int],
        learn: bool,
        methods: Sequence[Method],
    ) -> list[Operand]:
        """An operand for a product along each of `axes`. Those with equal blocks share one cast."""
        operands: list[Operand] = []
        shared = bool(axes) and methods[0].block == methods[1].block
        for group in [axes] if shared else [[axis] for axis in axes]:
            transpose = 0 in group and _gemm.prefers_transposed(x.device)
            plain = 1 in group or not transpose
            method = methods[group[0]]
            q = cast(x, method, transpose=transpose, codes=plain)
            if not operands:
                survey = None if role == Role.WEIGHT else self._surveys[role]
                pending = self.pending[role] if learn and self.pending else None
                self._observe(x, method, q, pending, survey, transposed=not plain)
            for axis in group:
                if axis == 0 and transpose:
                    operands.append(Operand(q.transposed() if plain else q, 1))
                else:
                    operands.append(Operand(q, axis))
        return operands

    def _weight(
        self, weight: torch.Tensor, axis: int, learn: bool, methods: Sequence[Method]
    ) -> Operand:
        method = methods[axis]
        if weight.dtype == torch.uint8:
            scales = self.shard.scales if self.shard else None
            assert scales is not None
            q = QuantizedTensor(weight, scales.scale, scales.scale_inv, "e4m3", amax=scales.amax)
            weight = scales.scale  # any number will do: without a survey, only the amax is read
        elif self.cache is None:
            return self._cast(weight, Role.WEIGHT, [axis], learn, methods)[0]
        else:
            shared = methods[0].block == methods[1].block
            transposed = shared and _gemm.prefers_transposed(weight.device)
            q = self.cache.get(weight, method, transposed=transposed)
        if learn and self.pending:
            self._observe(weight, method, q, self.pending[Role.WEIGHT], None)
        return Operand(q, axis)

    def _for_the_binding(
        self, weight: torch.Tensor, axis: int, learn: bool, methods: Sequence[Sequence[Method]]
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The weight as it is, or its codes and inverse scales if it has been cast already."""
        if self.cache is None and weight.dtype != torch.uint8:
            return weight, None
        q = self._weight(weight, axis, learn, methods[Role.WEIGHT]).q
        return q.codes, q.scale_inv

    def _kept_input(
        self, codes: torch.Tensor, scale_inv: torch.Tensor, tokens: int, features: int
    ) -> Operand:
        """The second operand that `_cast` gave `forward`, from its flat parts."""
        block = self.recipe.block_of(Role.INPUT, 0)
        shape, scale_shape = (tokens, features), (scale_inv.numel() // max(features, 1), features)
        transposed = _gemm.prefers_transposed(codes.device)
        if transposed:
            block, shape, scale_shape = (block[1], block[0]), shape[::-1], scale_shape[::-1]
        scale_inv = scale_inv.view(scale_shape if any(block) else ())
        # Products read only the inverse scale.
        q = QuantizedTensor(
            codes.view(shape), scale_inv, scale_inv, "e4m3", granularity=granularity_of(block)
        )
        return Operand(q, int(transposed))

    @staticmethod
    def _observe(
        x: torch.Tensor,
        method: Method,
        q: QuantizedTensor,
        pending: torch.Tensor | None,
        survey: torch.Tensor | None,
        *,
        transposed: bool = False,
    ) -> None:
        if q.amax is not None and (pending is not None or survey is not None):
            scale, amax = (q.scale.t(), q.amax.t()) if transposed else (q.scale, q.amax)
            ops.observe(x, format_number(q.format), method.block, scale, amax, pending, survey)


def _method(recipe: Recipe, role: Role, axis: int, scale: torch.Tensor | None) -> Method:
    block, format = recipe.block_of(role, axis), recipe.format_of(role)
    return Method(format, block, recipe.margin, recipe.power_of_two, scale, scale is not None)


def note_adapter(parent: torch.nn.Module, name: str, child: object) -> None:
    engine = getattr(child, "_fp8", None)
    if name == "base_layer" and engine is not None:
        engine.adapter = weakref.ref(parent)


@functools.cache
def _watch_adapters() -> None:
    _compat.after_every_adoption(note_adapter)
