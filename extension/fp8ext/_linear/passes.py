"""A training layer's forward and backward pass, each of which is one call of the binding."""

from __future__ import annotations

import functools
import itertools
import secrets
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8ext._distributed.state import DistributedScalingState
from fp8ext._gemm import backends
from fp8ext._gemm.flops import count_gemms
from fp8ext._linear import steps
from fp8ext._linear.shared_cast import SharedCast, casts_of
from fp8ext._native import compat
from fp8ext._native.library import ops
from fp8ext._native.threads import once
from fp8ext._quant.formats import format_number
from fp8ext._quant.recipe import Recipe, Role

_FORWARD_PASS, _BACKWARD_PASS = map(compat.direct, (ops.forward_pass, ops.backward_pass))

NO_SECOND_DERIVATIVE = (
    "an FP8 layer has no second derivative, so create_graph=True cannot pass through it. Leave the "
    "layer out with convert's filter."
)

# A graph that was exported from another process must not find a layer of this one.
_handles = itertools.count(secrets.randbits(62))
_by_handle: weakref.WeakValueDictionary[int, LinearPasses] = weakref.WeakValueDictionary()


class SavedInput(NamedTuple):
    """What the backward pass needs of a layer's input."""

    data: Tensor | None  # FP8, flat
    scale_inv: Tensor | None
    transposed: bool  # as tensor cores read it


class Plan(NamedTuple):
    """How a layer's passes run on one device in one type."""

    settings: Tensor  # for the binding. Equal ones are the same object.
    cublaslt: bool


def plan_for(
    recipe: Recipe, in_axis: int, device: torch.device, dtype: torch.dtype, delayed: bool
) -> Plan:
    """Return the plan. Unless it is `delayed`, no scale comes from a history."""
    choice = backends.choose(device, dtype, recipe)
    settings = _layer_settings(
        in_axis=in_axis,
        scaling="current" if recipe.scaling == "delayed" and not delayed else recipe.scaling,
        gradient_format=format_number(recipe.format_of(Role.GRADIENT)),
        margin=recipe.margin,
        power_of_two=recipe.power_of_two,
        fast_accumulation=recipe.fast_accumulation,
        **choice._asdict(),
    )
    return Plan(settings, choice.cublaslt)


_layer_settings = functools.cache(lambda **fields: ops.layer_settings(**fields))


class LinearPasses:
    """Runs a layer's GEMMs on plain matrices without gradients: tokens x features, or the weight.

    A weight of uint8 is the FP8 data that FSDP2 has gathered.
    """

    def __init__(self, recipe: Recipe, in_axis: int) -> None:
        self.scaling = DistributedScalingState(recipe, in_axis)
        self.backend: str | None = None  # of the last forward pass
        self._plans: dict[object, Plan] = {}
        number = next(_handles)
        _by_handle[number] = self
        with torch.inference_mode(False):
            # A tensor, so that torch.compile takes it as an input, and one graph serves all layers.
            self.handle = torch.tensor(number, device="cpu")
        if self.scaling.is_stateful:
            steps.watch_optimizers()
            _watch_adapters()

    @staticmethod
    def from_handle(handle: Tensor) -> LinearPasses:
        passes = _by_handle.get(int(handle))
        if passes is None:
            raise RuntimeError("the FP8 layer that this graph was made with is not in this process")
        return passes

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.scaling
        state.follow_merges()
        saved = state.history, state.adapter and state.adapter(), state.merged_adapters
        membership = state.group, state.index, state.all_gather
        return LinearPasses, (state.recipe, state.in_axis), (*saved, *membership)

    def __setstate__(self, saved: Any) -> None:
        history, adapter, self.scaling.merged_adapters, group, index, all_gather = saved
        self.scaling.adapter = None if adapter is None else weakref.ref(adapter)
        self.load_history(history)
        if group is not None:
            self.scaling.join(group, index, all_gather)

    def load_history(self, saved: object | None) -> None:
        if self.scaling.load(saved):
            steps.mark_run(self.scaling)

    def forward_plan(
        self, weight: Tensor, dtype: torch.dtype, record_amax: bool, training: bool
    ) -> tuple[Plan, bool]:
        """Return the plan of a forward pass, and whether its scales come from the history.

        Outside `training` they do not: no step would correct one that is off.
        """
        state = self.scaling
        delayed = (
            state.history is not None and state.history_applies(weight, record_amax) and training
        )
        return self._prepare(weight, dtype, delayed), delayed

    def backward_plan(self, weight: Tensor, dtype: torch.dtype, training: bool) -> Plan:
        if self.scaling.group:
            self.scaling.group.ran_backward = True
        return self._prepare(weight, dtype, training)

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        source: Tensor,
        is_hooked: bool,
        dtype: torch.dtype,
        record_amax: bool,
        keep_input: bool,
        training: bool,
    ) -> tuple[Tensor, SavedInput, SharedCast | None]:
        """Return the output, what `backward` needs of the input, and the cast for others to share.

        `source` is the tensor that the layer was given, of which `x` is the matrix. If the layer
        `is_hooked`, it takes no cast from a norm or activation: a hook may have written unseen.
        """
        plan, delayed = self.forward_plan(weight, dtype, record_amax, training)
        options = weight, bias, plan, delayed, dtype, record_amax, keep_input
        if not record_amax:
            return self.multiply(x, (), None, *options)[0], SavedInput(None, None, False), None
        key, earlier = self.cast_key(plan.settings), casts_of(source, id(self))
        if earlier and (consumer := earlier[0].consumer) is not None and not earlier[0].users:
            if is_hooked:
                earlier = []
            else:
                consumer.passes, consumer.settings = weakref.ref(self), plan.settings
                consumer.keep_input = keep_input
        tensors: list[Tensor] = []
        for cast in earlier:
            if cast.key == key and cast.is_kept >= keep_input and (tensors := cast.tensors[:]):
                break
        out, made, found = self.multiply(
            x, tensors, cast.fingerprint if tensors else None, *options
        )
        if made:
            cast, tensors = SharedCast(source, made, key, keep_input, found), made[:]
            if earlier and earlier[0].fingerprint == found:
                cast.values = earlier[0].values
        cast.users.append(id(self))
        self.scaling.input_lineage = hash((key[1], cast.values))
        data, scale_inv = tensors[-2:] if keep_input else (None, None)
        return out, SavedInput(data, scale_inv, plan.cublaslt), cast

    def cast_key(self, settings: Tensor) -> tuple[int, Hashable]:
        """Return what is equal in layers that would cast an input to the same bytes."""
        return id(settings), self.scaling.checked_input_lineage()

    def multiply(
        self,
        x: Tensor,
        cast: Sequence[Tensor],
        fingerprint: int | None,
        weight: Tensor,
        bias: Tensor | None,
        plan: Plan,
        delayed: bool,
        *options: Any,
    ) -> tuple[Tensor, list[Tensor], int]:
        """Run the binding's forward pass, whose `options` are dtype, record_amax and keep_input."""
        state, (settings, cublaslt) = self.scaling, plan
        operands = self._weight(weight, state.in_axis, cublaslt, delayed, options[1])
        out, made, found, backend = _FORWARD_PASS(
            x, cast, fingerprint, *operands, bias, state.history, state.stats, settings, *options
        )
        self.backend = backends.checked_name(backend, cublaslt) or self.backend
        count_gemms(1, x, weight)
        return out, made, found

    def backward(
        self,
        grad: Tensor,
        saved: SavedInput,
        weight: Tensor,
        dtypes: Sequence[torch.dtype],
        wanted: Sequence[bool],
        training: bool,
    ) -> Sequence[Tensor | None]:
        """Return the `wanted` gradients of input, weight and bias. `dtypes` has the first two's."""
        state = self.scaling
        settings, cublaslt = self.backward_plan(weight, grad.dtype, training)
        axis = 1 - state.in_axis
        operands = (
            self._weight(weight, axis, cublaslt, training) if wanted[0] else (weight, None, None)
        )
        *gradients, backend = _BACKWARD_PASS(
            grad, *saved, *operands, state.history, state.stats, settings, *dtypes, *wanted[:3]
        )
        backends.checked_name(backend, cublaslt)
        count_gemms(wanted[0] + wanted[1], grad, weight)
        return tuple(gradients)

    def _prepare(self, weight: Tensor, dtype: torch.dtype, delayed: bool) -> Plan:
        """Bring the state up to date, and return the plan."""
        state = self.scaling
        state.move_to(weight.device)
        if state.is_stateful:
            steps.mark_run(state, weight)
            state.follow_merges()
        key = state.device, dtype, delayed, backends.switches()
        if (plan := self._plans.get(key)) is None:
            plan = plan_for(state.recipe, state.in_axis, state.device, dtype, delayed)
            self._plans[key] = plan
        return plan

    def _weight(
        self, weight: Tensor, axis: int, cublaslt: bool, delayed: bool, record: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the weight for the binding to quantize, or its FP8 data, transpose and scales."""
        state, data_t = self.scaling, None
        if weight.dtype == torch.uint8:
            data, q = weight, state.shard.scales if state.shard else None
            assert q is not None
            weight = q.scale  # any number will do: only the amax is recorded
        elif state.cache is None:
            return weight, None, None
        else:
            configs = state.weight_configs if delayed else state.current_configs
            # Tensor cores read the transpose in the GEMM that contracts the rows.
            transposed = cublaslt and configs[axis].block == configs[0].block
            verify = axis == state.in_axis or configs[0].block != configs[1].block
            q = state.cache.get(weight, configs[axis], transposed=transposed, verify=verify)
            data, data_t = q._data, q._transposed_data() if transposed and axis == 0 else None
        if record and state.pending:
            state.record_weight_amax(weight, q)
        return data, data_t, q.scale_inv


def link_adapter(parent: torch.nn.Module, name: str, child: object) -> None:
    """Let an FP8 layer notice the merges of `parent`, if that is a PEFT layer around it."""
    own: dict[str, LinearPasses]
    own = getattr(child, "_fp8_passes", dict)() if name == "base_layer" else {}
    for passes in own.values():
        passes.scaling.adapter = weakref.ref(parent)


@once
def _watch_adapters() -> None:
    compat.on_module_registration(link_adapter)
