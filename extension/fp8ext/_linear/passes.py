"""One layer's FP8 work: its three products, and the state that its casts read and write."""

from __future__ import annotations

import functools
import itertools
import secrets
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8ext._distributed.collectives import ProcessGroup
from fp8ext._distributed.fsdp import Shard
from fp8ext._distributed.reduction import AmaxReductionGroup
from fp8ext._gemm import backends
from fp8ext._linear import steps
from fp8ext._native import compat
from fp8ext._native.library import ops
from fp8ext._quant.casts import CastConfig, cast
from fp8ext._quant.formats import format_number
from fp8ext._quant.recipe import Recipe, Role
from fp8ext._quant.tensor import QuantizedTensor
from fp8ext._scaling import amax_history
from fp8ext._scaling.weight_cache import WeightCache, version_of

_FORWARD_PASS, _BACKWARD_PASS = map(compat.direct, (ops.forward_pass, ops.backward_pass))
SURVEY_SIZE = 4  # amax, smallest scale, saturated share, flushed share

# A graph that was exported from another process must not find a layer of this one.
_numbers = itertools.count(secrets.randbits(62))
_engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()


class SavedInput(NamedTuple):
    """What the backward pass needs of a layer's input."""

    codes: torch.Tensor  # flat
    scale_inv: torch.Tensor
    transposed: bool  # as tensor cores read it


class Engine:
    """All matrices here are plain ones without gradients: tokens x features, or the weight.

    A weight of uint8 is the codes that FSDP2 has gathered.
    """

    def __init__(self, recipe: Recipe, in_axis: int) -> None:
        self.recipe = recipe
        self.in_axis = in_axis  # the weight's axis of input features
        self.is_stateful = recipe.scaling == "delayed" or recipe.cache_weights
        self.backend: str | None = None  # of the last forward pass
        self.adapter: weakref.ref[torch.nn.Module] | None = None  # a PEFT layer around this one
        self._merged: tuple[str, ...] = ()
        # The version of the weight that the history describes; None for whichever comes next.
        self.known_version: int | None = None
        self.has_recorded = False  # since it was made or copied
        self.state: torch.Tensor | None = None
        self.cache: WeightCache | None = None
        self.team: AmaxReductionGroup | None = None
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
            if recipe.scaling == "delayed":
                self.state = amax_history.new_state(recipe)
        self._settle(torch.device("cpu"))
        if self.is_stateful:
            steps.watch_optimizers()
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

    def join(self, team: AmaxReductionGroup, place: int, *, all_gather: bool) -> None:
        team.add(self, place)
        self.all_gather, self.is_shared = all_gather, False
        if self.groups:
            steps.note_team(team)

    @property
    def groups(self) -> tuple[ProcessGroup, ...]:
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
                    steps.note_team(self.team)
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

    def weight_config(self, *, stored: bool) -> CastConfig:
        return (self._methods if stored else self._current)[Role.WEIGHT][self.in_axis]

    def move_to(self, device: torch.device) -> None:
        """On the meta device nothing could be kept, so the state stays where it is."""
        if device != self.device and device.type in ("cpu", "cuda"):
            self._settle(device)

    def _settle(self, device: torch.device) -> None:
        self.device = device
        self._settings: dict[object, tuple[torch.Tensor, bool]] = {}
        with torch.inference_mode(False):
            self.surveys = torch.zeros(len(Role), SURVEY_SIZE, dtype=torch.float32, device=device)
            scales: Sequence[torch.Tensor | None] = [None] * len(Role)
            self.pending: Sequence[torch.Tensor] = ()  # each role's amax in this step
            if self.state is not None:
                self.state = self.state.to(device)
                scales = self.state[:, amax_history.SCALE].unbind()
                self.pending = self.state[:, amax_history.PENDING].unbind()
            # For each role, the cast for a product along each axis.
            self._methods = [
                [_method(self.recipe, role, axis, scales[role]) for axis in (0, 1)] for role in Role
            ]
            self._current = [
                [_method(self.recipe, role, axis, None) for axis in (0, 1)] for role in Role
            ]
            if self.recipe.cache_weights and not self.is_borrowed:
                self.cache = WeightCache(
                    {config.block for config in self._methods[Role.WEIGHT]}, device
                )

    def load(self, saved: object | None) -> None:
        """Takes a saved state, or with None starts anew. A CUDA graph keeps its addresses."""
        if self.state is not None:
            new = (
                amax_history.new_state(self.recipe)
                if saved is None
                else amax_history.restored(saved, self.recipe)
            )
            self.state.copy_(new)
            if self.shard:  # all ranks load, but perhaps only one has the history
                self.is_shared = self.shard.has_common_history = False
            if new[:, amax_history.PENDING].any():
                steps.note_run(self)  # it was saved within a step

    def invalidate(self) -> None:
        if self.cache:
            self.cache.invalidate()
        if self.shard:
            self.shard.invalidate()

    def end_step(self) -> None:
        """All but the history, which advances together with those of other layers."""
        self.invalidate()
        if self.has_recorded:
            self.known_version = None  # a step may move the weight
        if self.shard:
            self.shard.known_version = None
        if self.team:
            self.team.has_recorded, self.team.has_stepped = False, True

    def forward(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        record_amax: bool,
        keep_input: bool,
    ) -> tuple[torch.Tensor, SavedInput]:
        """The output, and what `backward` needs of the input.

        With `record_amax`, the amaxes count for delayed scaling.
        """
        self._begin(weight)
        version = self.version_of(weight)
        if record_amax or self.known_version is None:
            self.known_version = version
        self.has_recorded |= record_amax
        # A weight that moves without ever learning, as in an averaged copy, outgrows its history.
        stored = self.known_version == version
        settings, cublaslt = self._settings_for(dtype)
        methods = self._methods if stored else self._current
        out, codes, scale_inv, backend = _FORWARD_PASS(
            x,
            *self._weight(weight, self.in_axis, record_amax, methods[Role.WEIGHT], cublaslt),
            bias,
            self.state if stored else None,
            self.surveys,
            settings,
            dtype,
            record_amax,
            keep_input,
        )
        self.backend = _checked_backend(backend, cublaslt) or self.backend
        return out, SavedInput(codes, scale_inv, cublaslt)

    def backward(
        self,
        grad: torch.Tensor,
        saved: SavedInput,
        weight: torch.Tensor,
        x_dtype: torch.dtype,
        weight_dtype: torch.dtype,
        wanted: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:
        """The gradients of input, weight and bias, as far as they are `wanted`."""
        self._begin(weight)
        if self.team:
            self.team.has_recorded = True
        settings, cublaslt = self._settings_for(grad.dtype)
        axis, methods = 1 - self.in_axis, self._methods[Role.WEIGHT]
        of_x, of_weight, of_bias, backend = _BACKWARD_PASS(
            grad,
            *saved,
            *(
                self._weight(weight, axis, False, methods, cublaslt)
                if wanted[0]
                else (weight, None, None)
            ),
            self.state,
            self.surveys,
            settings,
            x_dtype,
            weight_dtype,
            *wanted[:3],
        )
        _checked_backend(backend, cublaslt)
        return of_x, of_weight, of_bias

    def survey_weight(self, weight: torch.Tensor) -> None:
        self.move_to(weight.device)
        self.follow_merges()
        weight = weight.detach().contiguous()
        method = self._methods[Role.WEIGHT][self.in_axis]
        self._observe(weight, method, cast(weight, method), None, self.surveys[Role.WEIGHT])

    def _begin(self, weight: torch.Tensor) -> None:
        self.move_to(weight.device)
        if self.is_stateful:
            steps.note_run(self)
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
                self.state[Role.WEIGHT, amax_history.CURSOR :] = 0

    def _settings_for(self, dtype: torch.dtype) -> tuple[torch.Tensor, bool]:
        """The binding's settings for a pass in `dtype`, and whether they are for cuBLASLt."""
        key = dtype, backends.switches()
        if key not in self._settings:
            choice = backends.choose(self.device, dtype, self.recipe)
            settings = ops.layer_settings(
                in_axis=self.in_axis,
                scaling=self.recipe.scaling,
                gradient_format=format_number(self.recipe.format_of(Role.GRADIENT)),
                margin=self.recipe.margin,
                power_of_two=self.recipe.power_of_two,
                fast_accumulation=self.recipe.fast_accumulation,
                **choice._asdict(),
            )
            self._settings[key] = settings, choice.cublaslt
        return self._settings[key]

    def _weight(
        self,
        weight: torch.Tensor,
        axis: int,
        record_amax: bool,
        methods: Sequence[CastConfig],
        cublaslt: bool,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """The weight for the binding to cast, or its FP8 data, their transpose and scales."""
        method, data_t = methods[axis], None
        if weight.dtype == torch.uint8:
            scales = self.shard.scales if self.shard else None
            assert scales is not None
            q = QuantizedTensor(weight, scales.scale, scales.scale_inv, "e4m3", amax=scales.amax)
            weight = scales.scale  # any number will do: without a survey, only the amax is read
        elif self.cache is None:
            return weight, None, None
        else:
            # Tensor cores read the transpose in the GEMM that contracts the rows.
            transposed = cublaslt and method.block == methods[0].block
            q = self.cache.get(weight, method, transposed=transposed)
            data_t = q.transposed().codes if transposed and axis == 0 else None
        if record_amax and self.pending:
            self._observe(weight, method, q, self.pending[Role.WEIGHT], None)
        return q.codes, data_t, q.scale_inv

    @staticmethod
    def _observe(
        x: torch.Tensor,
        method: CastConfig,
        q: QuantizedTensor,
        pending: torch.Tensor | None,
        survey: torch.Tensor | None,
    ) -> None:
        ops.observe(x, format_number(q.format), method.block, q.scale, q.amax, pending, survey)


def _checked_backend(number: int, chose_cublaslt: bool) -> str | None:
    """The name of the back end that a pass has used, if it had anything to multiply."""
    name = backends.BY_NUMBER[number]
    if chose_cublaslt and name not in (None, "cublaslt"):
        backends.report_fallback("its cuBLASLt has no kernel for the shape and type of a layer")
    return name


def _method(recipe: Recipe, role: Role, axis: int, scale: torch.Tensor | None) -> CastConfig:
    block, format = recipe.block_of(role, axis), recipe.format_of(role)
    return CastConfig(format, block, recipe.margin, recipe.power_of_two, scale, scale is not None)


def note_adapter(parent: torch.nn.Module, name: str, child: object) -> None:
    engine = getattr(child, "_fp8", None)
    if name == "base_layer" and engine is not None:
        engine.adapter = weakref.ref(parent)


@functools.cache
def _watch_adapters() -> None:
    compat.on_module_registration(note_adapter)
