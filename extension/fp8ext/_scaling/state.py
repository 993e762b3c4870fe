"""The state that a layer's quantization reads and writes from pass to pass, on one rank."""

from __future__ import annotations

import array
import collections
import itertools
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from fp8ext._native.compat import CPU, version_of
from fp8ext._native.library import ops
from fp8ext._quant.casts import CastConfig, cast
from fp8ext._quant.formats import format_number
from fp8ext._quant.recipe import Recipe, Role
from fp8ext._quant.tensor import QuantizedTensor
from fp8ext._scaling import amax_history
from fp8ext._scaling.weight_cache import WeightCache

_unknown_lineages = itertools.count(-2, -1)
_STATISTICS = 4  # amax, smallest scale, saturated share, flushed share


class ScalingState:
    """A layer's amax history, its cached FP8 weight, and the statistics of its last casts.

    With `experts`, the history and the statistics have one more dimension in front. Their weights
    are not cached.
    """

    def __init__(self, recipe: Recipe, in_axis: int, experts: int | None = None) -> None:
        self.recipe = recipe
        self.in_axis = in_axis  # the weight's axis of input features
        self.stack = () if experts is None else (experts,)
        self._caches = recipe.cache_weights and not self.stack
        self.is_stateful = recipe.scaling == "delayed" or self._caches
        self.cache: WeightCache | None = None
        self.is_fsdp_managed = False  # the weight is FSDP's memory, which comes and goes
        self.adapter: weakref.ref[torch.nn.Module] | None = None  # a PEFT layer around this one
        self.merged_adapters: tuple[str, ...] = ()
        # The version of the weight that the history describes; None for whichever comes next.
        self._known_version: int | None = None
        self._has_recorded_amax = False  # since it was made or copied
        # What tells whose optimizer ends the step: the threads that have run the layer in this
        # step, those that have captured it, and the id of its weight.
        self.threads: set[int] = set()
        self.capturing_threads: set[int] = set()
        self.weight_id = 0
        with torch.inference_mode(False):
            is_delayed = recipe.scaling == "delayed"
            self.history = amax_history.new(recipe, self.stack) if is_delayed else None
        # Layers with the same lineage have the same history of inputs, which tells the host that
        # their scales are equal. It is what the history began as, or a hash of all since.
        self.input_lineage: Hashable = recipe.history
        self._history_version = 0 if self.history is None else self.history._version
        self._allocate(CPU)

    def move_to(self, device: torch.device) -> None:
        """Move the state to `device`, unless that is the meta device, which would lose it."""
        if device != self.device and device.type in ("cpu", "cuda"):
            self._allocate(device)

    def _allocate(self, device: torch.device) -> None:
        self.device = device
        self.pending: Sequence[torch.Tensor] = ()  # each role's amax in this step
        weight_scale = None
        with torch.inference_mode(False):
            shape = *self.stack, len(Role), _STATISTICS
            self.stats = torch.zeros(shape, dtype=torch.float32, device=device)
            if self.history is not None:
                self.checked_input_lineage()
                self.history = self.history.to(device)
                self._history_version = self.history._version
                self.uncounted_history = self.history.data
                weight_scale = self.history[..., Role.WEIGHT, amax_history.SCALE]
                self.pending = self.uncounted_history[..., amax_history.PENDING].unbind(-1)
        # How to cast the weight for a GEMM along each axis: by the history, if any, and without.
        self.weight_configs, self.current_configs = (
            [CastConfig.for_weight(self.recipe, axis, scale) for axis in (0, 1)]
            for scale in (weight_scale, None)
        )
        if self._caches and not self.is_fsdp_managed:
            with torch.inference_mode(False):
                self.cache = WeightCache([*self.weight_configs, *self.current_configs], device)

    def mark_fsdp_managed(self) -> None:
        """Turn the weight cache off: it would hold the whole weight that FSDP has sharded."""
        self.is_fsdp_managed, self.cache = True, None

    def weight_version(self, weight: torch.Tensor) -> int:
        return 0 if self.is_fsdp_managed else version_of(weight)

    def bind_history_to(self, weight: torch.Tensor) -> None:
        """Record that the history describes `weight` as it is now."""
        self._known_version = self.weight_version(weight)

    def history_applies(self, weight: torch.Tensor, record_amax: bool) -> bool:
        """Return whether this forward pass may take its scales from the history.

        A weight that changes without ever recording, as in an averaged copy, outgrows its history.
        """
        version = self.weight_version(weight)
        if record_amax or self._known_version is None:
            self._known_version = version
        self._has_recorded_amax |= record_amax
        return self._known_version == version

    def load(self, saved: object | None) -> bool:
        """Take a saved history, or for None start anew. Return whether a step is under way."""
        if self.history is None:
            return False
        restored = amax_history.restored(saved, self.recipe, self.stack)
        self.history.copy_(restored)  # in place, since a CUDA graph keeps its addresses
        self._history_version = self.history._version
        if not self.stack:  # experts share no cast
            self.input_lineage = array.array("f", restored[Role.INPUT].tolist()).tobytes()
        return bool(restored[..., amax_history.PENDING].any())

    def end_input_lineage(self) -> None:
        """Record that the history of inputs may now be like no other."""
        self.input_lineage = next(_unknown_lineages)

    def checked_input_lineage(self) -> Hashable:
        """Return `input_lineage`, which a write to `fp8_state` ends.

        fp8ext's own writes go to `uncounted_history`, the same memory with another version counter.
        """
        if self.history is None:
            return None
        if self._history_version != self.history._version:
            self._history_version = self.history._version
            self.end_input_lineage()
        return self.input_lineage

    def invalidate(self) -> None:
        """Drop what was derived from the delayed scale, or from the weight's amax."""
        if self.cache:
            self.cache.invalidate()

    def end_step(self) -> None:
        """End the step for all but the history, which `advance_histories` updates."""
        self.invalidate()
        if not isinstance(self.input_lineage, tuple):  # a second end changes nothing
            self.input_lineage = (self.input_lineage,)
        if self._has_recorded_amax:
            self._known_version = None  # a step may change the weight

    def follow_merges(self) -> None:
        """Forget the weight's history if PEFT has merged, which it does by `.data`."""
        if self.adapter is None:
            return
        adapter = self.adapter()
        unloaded = self.merged_adapters or ("unloaded",)
        merged = unloaded if adapter is None else tuple(getattr(adapter, "merged_adapters", ()))
        if merged != self.merged_adapters:
            self.merged_adapters = merged
            self.invalidate()
            if self.history is not None:
                self.uncounted_history[..., Role.WEIGHT, amax_history.CURSOR :] = 0

    def record_weight_amax(self, weight: torch.Tensor, q: QuantizedTensor) -> None:
        _observe(weight, q, self.pending[Role.WEIGHT], None)

    def sample_weight(self, weight: torch.Tensor, *, training: bool, first: int = 0) -> None:
        """Quantize `weight` as a pass would now, only to update its row of `stats`.

        Of experts, it may have only some, from the `first` on.
        """
        self.move_to(weight.device)
        self.follow_merges()
        weight = weight.detach().contiguous()
        config = (self.weight_configs if training else self.current_configs)[self.in_axis]
        matrices: Iterable[tuple[Any, torch.Tensor]]
        matrices = enumerate(weight, first) if self.stack else [(..., weight)]
        for index, matrix in matrices:
            own = config if config.scale is None else config._replace(scale=config.scale[index])
            _observe(matrix, cast(matrix, own), None, self.stats[index][Role.WEIGHT])


def _observe(x: torch.Tensor, q: QuantizedTensor, *outputs: torch.Tensor | None) -> None:
    ops.observe(x, format_number(q.format), q._block, q.scale, q.amax, *outputs)


def advance_histories(states: Iterable[ScalingState]) -> None:
    """Move the step's amaxes into the histories and update the scales, by one kernel a device."""
    by_device = collections.defaultdict(list)
    for state in states:
        if state.history is not None:
            by_device[state.device].append((state.uncounted_history, state.recipe))
    for histories in by_device.values():
        amax_history.advance(histories)
