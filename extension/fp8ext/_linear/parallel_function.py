"""Connects the passes of a tensor-parallel layer to autograd, and to torch.compile.

The compiler traces the autograd function, and meets each pass as an opaque op that runs the code
of eager mode, collectives included.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8ext._distributed import dtensors
from fp8ext._distributed.deferred import DeferredGather, whole_of
from fp8ext._distributed.fsdp import STILL_SHARDED, fp8_data_of, is_sharded
from fp8ext._linear import parallel_passes
from fp8ext._linear.passes import NO_SECOND_DERIVATIVE, LinearPasses
from fp8ext._linear.shared_cast import SharedCast, casts_of
from fp8ext._native import compat
from fp8ext._native.library import ops
from fp8ext._native.threads import once
from fp8ext._native.transforms import ReverseModeFunction
from fp8ext._quant.recipe import BLOCK


class _Call(NamedTuple):
    """The settings of one call, in the types that a compiled graph can hold."""

    dtype: torch.dtype
    record_amax: bool
    keep_input: bool
    training: bool
    scaling: str
    margin: int
    power_of_two: bool
    is_compiled: bool

    @property
    def has_one_scale(self) -> bool:
        return self.scaling in ("current", "delayed")


class _GatheredCast:
    """The cast of a sequence-sharded input, which layers such as q, k and v gather only once."""

    def __init__(self) -> None:
        self.waiting = 0  # layers whose backward pass will read the input
        self.whole: Sequence[Tensor] = ()  # of what they saved, until the last has read it


def linear(
    passes: LinearPasses,
    x: Tensor,
    weight: Any,
    bias: Tensor | None,
    dtype: torch.dtype,
    training: bool,
) -> Tensor:
    """Return the layer's output: a DTensor, or this rank's part if it was given only parts."""
    recipe, split, is_compiled = passes.scaling.recipe, passes.scaling.split, compat.is_compiling()
    assert split is not None
    if not is_compiled and compat.is_transformed():
        raise RuntimeError("a tensor-parallel FP8 layer cannot run under torch.func's transforms")
    record_amax = torch.is_grad_enabled()
    call = dtype, record_amax, record_amax and weight.requires_grad, training
    settings = *call, recipe.scaling, recipe.margin, recipe.power_of_two, is_compiled
    if not is_sharded(weight):  # as transformers passes them for inference
        return _local_linear(passes.handle, settings, x, weight, bias)
    if weight.device_mesh.ndim != split.mesh_ndim:
        raise RuntimeError(STILL_SHARDED)
    # After a reduce-scatter each rank adds the bias to its tokens, so its gradient needs no gather.
    late_bias = None if split.scatter_dim is None else bias
    operands = dtensors.local_operands(x, weight, bias if late_bias is None else None, True)
    out = _local_linear(passes.handle, settings, *operands)
    out = dtensors.distributed_output(out, weight, split.scatter_dim)
    return out if late_bias is None else out + late_bias.to(dtype)


@once
def allow_in_graphs() -> None:
    """Tell Dynamo to leave the functions whole that make DTensors and deferred gathers."""
    wrappers = dtensors.replicate_lazily, dtensors.local_operands, dtensors.distributed_output
    torch.compiler.allow_in_graph([*wrappers, _local_linear])


def _local_linear(
    handle: Tensor, settings: Sequence[Any], x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    out: Tensor = _Linear.apply(x, weight, bias, handle, _Call(*settings))
    return out


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _runs_to_gather(x: Tensor, call: _Call, along_tokens: bool) -> int:
    """Return in how many runs this rank has the tokens of `x`, or 0 if it is not gathered as FP8.

    It is not if it has been gathered already, or if the ranks would share a block of tokens.
    """
    if not isinstance(x, DeferredGather) or x.results.whole is not None:
        return 0
    dim = x.gather_spec.dim
    if along_tokens and call.scaling == "blockwise" and math.prod(x.part.shape[dim:-1]) % BLOCK:
        return 0
    return math.prod(x.shape[:dim])


def _shaped(matrix: Tensor, leading: Sequence[int]) -> Tensor:
    """Return the matrix with its tokens unflattened, as no view: those cannot be written to."""
    shaped: Tensor = torch.ops.aten._unsafe_view.default(matrix, [*leading, matrix.shape[1]])
    return shaped


_Forward = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]


def _share_gather(ctx: Any, x: DeferredGather, run: _Forward) -> Sequence[Tensor]:
    """Run the pass. All ranks must agree on who gathers, so only the settings decide that."""
    casts, call = x.results.casts, ctx.call
    found = casts.get(call._replace(keep_input=True)) or casts.get(call)
    given, ctx.gathered = found or ([], _GatheredCast())
    out, amax, *made = run(_matrix(x.unchanged_part()), given)
    if made:
        casts[call] = made, ctx.gathered
    ctx.gathered.waiting += call.keep_input
    return out, amax, *(given or made)


def _share_cast(ctx: Any, x: Tensor, run: _Forward, passes: LinearPasses) -> Sequence[Tensor]:
    """Run the pass on a replicated input. No collective depends on whether it finds a cast."""
    state, call, fingerprint = passes.scaling, ctx.call, ops.fingerprint(x)
    key, earlier = (call, state.checked_input_lineage()), casts_of(x, id(passes))
    given: list[Tensor] = []
    for cast in earlier:
        if (cast.key, cast.fingerprint) == (key, fingerprint) and (given := cast.tensors[:]):
            break
    out, amax, *made = run(_matrix(x), given)
    if made:
        cast = SharedCast(x, made[:], key, call.keep_input, fingerprint)
        if earlier and earlier[0].fingerprint == fingerprint:
            cast.values = earlier[0].values
    cast.users.append(id(passes))
    ctx.cast, state.input_lineage = cast, hash((key[1], cast.values))
    return out, amax, *(given or made)


def _whole_input(ctx: Any, kept: Sequence[Tensor], handle: Tensor) -> Sequence[Tensor]:
    """Return what the forward pass kept of its input, with the tokens of all ranks."""
    if not ctx.runs or ctx.call.has_one_scale:
        return kept
    gathered, run = ctx.gathered, _gather_op if ctx.call.is_compiled else _gather
    whole: Sequence[Tensor] = gathered.whole or run(
        kept, handle, ctx.runs, ctx.ranks, ctx.call.scaling
    )
    gathered.waiting -= 1
    gathered.whole = whole if gathered.waiting > 0 else ()
    return whole


class _Linear(ReverseModeFunction):
    @staticmethod
    @compat.outside_compile
    def forward(
        ctx: Any, x: Any, weight: Tensor, bias: Tensor | None, handle: Tensor, call: _Call
    ) -> Tensor:
        ctx.call, ctx.leading, ctx.x_dtype, ctx.cast = call, x.shape[:-1], x.dtype, None
        ctx.runs = _runs_to_gather(x, call, call.keep_input)
        ctx.ranks = x.gather_spec.ranks if ctx.runs else 1

        def run(matrix: Tensor, given: Sequence[Tensor]) -> Sequence[Tensor]:
            rest = fp8_data_of(weight), bias, handle, ctx.runs, ctx.ranks, *call[:5]
            forward = _forward_op if call.is_compiled else _forward
            results: Sequence[Tensor] = forward(matrix, given, *rest)
            return results

        passes = None if call.is_compiled else LinearPasses.from_handle(handle)
        if ctx.runs:
            out, amax, *cast = _share_gather(ctx, x, run)
        elif call.record_amax and passes and passes.scaling.split and not passes.scaling.split.axis:
            out, amax, *cast = _share_cast(ctx, compat.arrived(whole_of(x)), run, passes)
        else:
            out, amax, *cast = run(_matrix(compat.arrived(whole_of(x))), [])
        ctx.save_for_backward(weight, handle, amax, *(cast[-2:] if call.keep_input else ()))
        return _shaped(out, ctx.leading)

    @staticmethod
    @compat.outside_compile
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # it would silently come out as zero
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        if ctx.cast:
            ctx.cast.tensors.clear()  # from here on, the input may change unseen
        weight, handle, amax, *kept = ctx.saved_tensors
        call, wanted, of_bias = ctx.call, list(ctx.needs_input_grad[:2]), None
        if ctx.needs_input_grad[2]:
            of_bias = _matrix(whole_of(grad)).sum(0, dtype=torch.float32).to(weight.dtype)
        if not any(wanted):
            return None, None, of_bias, None, None
        runs = _runs_to_gather(grad, call, wanted[1])
        ranks = grad.gather_spec.ranks if runs else 1
        grad = _matrix(grad.part if runs else compat.arrived(whole_of(grad)))
        kept = list(_whole_input(ctx, kept, handle)) if wanted[1] else []
        options = runs, ranks, ctx.x_dtype, weight.dtype, wanted, call.training
        run = _backward_op if call.is_compiled else _backward
        of_x, of_weight = run(grad, kept, fp8_data_of(weight), amax, handle, *options)
        of_x = _shaped(of_x, ctx.leading) if wanted[0] else None
        return of_x, of_weight if wanted[1] else None, of_bias, None, None


def _forward(
    x: Tensor,
    given: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    handle: Tensor,
    runs: int,
    _: int,
    *options: Any,
) -> list[Tensor]:
    passes = LinearPasses.from_handle(handle)
    if options[1]:
        passes.scaling.end_input_lineage()
    return parallel_passes.forward(passes, x, weight, bias, given, runs, *options[:4])


def _fake_forward(x: Tensor, given: Sequence[Tensor], weight: Tensor, *rest: Any) -> list[Tensor]:
    *_, runs, ranks, dtype, _, keep_input, _, scaling = rest
    own, features = x.shape
    tokens = own * ranks
    floats = functools.partial(x.new_empty, dtype=torch.float32)
    data = functools.partial(x.new_empty, dtype=torch.uint8)
    results = [x.new_empty((tokens, len(weight)), dtype=dtype), floats(())]
    if given:
        return results
    results += [floats(4), data((tokens, features))]
    is_transposed = keep_input and parallel_passes.keeps_transpose(x.device)
    if scaling in ("current", "delayed"):
        return [
            *results,
            floats(()),
            *([data((features, tokens)), floats(())] if is_transposed else []),
        ]

    def scales(length: int) -> int:
        return (length + BLOCK - 1) // BLOCK if scaling == "blockwise" else 1 if length > 0 else 0

    shape = (features, own) if is_transposed and runs == 0 else (own, features)
    kept = [data(shape), floats((scales(own), features))] if keep_input else []
    return [*results, floats((tokens, scales(features))), *kept]


def _gather(kept: Sequence[Tensor], handle: Tensor, runs: int, *_: object) -> list[Tensor]:
    return parallel_passes.gather_kept_input(LinearPasses.from_handle(handle), kept, runs)


def _fake_gather(kept: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    *_, ranks, scaling = rest
    data, scale_inv = kept
    shape = data.shape[0] * ranks, data.shape[1]
    rows = scale_inv.shape[0] * (ranks if scaling == "blockwise" else 1)
    return [
        data.new_empty(shape[::-1] if parallel_passes.keeps_transpose(data.device) else shape),
        scale_inv.new_empty((rows, shape[1])),
    ]


def _backward(
    grad: Tensor, kept: Sequence[Tensor], weight: Tensor, amax: Tensor, handle: Tensor, *rest: Any
) -> list[Tensor]:
    runs, _, *dtypes, wanted, training = rest
    passes, options = LinearPasses.from_handle(handle), (runs, dtypes, wanted, training)
    gradients = parallel_passes.backward(passes, grad, kept, weight, amax, *options)
    return [grad.new_empty(0) if gradient is None else gradient for gradient in gradients]


def _fake_backward(grad: Tensor, _: object, weight: Tensor, *rest: Any) -> list[Tensor]:
    *_, ranks, x_dtype, weight_dtype, wanted, _ = rest
    gradients = [
        grad.new_empty((grad.shape[0] * ranks, weight.shape[1]), dtype=x_dtype),
        grad.new_empty(weight.shape, dtype=weight_dtype),
    ]
    return [x if needed else grad.new_empty(0) for x, needed in zip(gradients, wanted)]


def _with_own_scales(function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """Copy the scales among the later results. An op's may not lie in other tensors' memory."""

    def call(*args: Any) -> list[Tensor]:
        first, *rest = function(*args)
        return [first, *(x.clone() if x.dtype == torch.float32 else x for x in rest)]

    return call


def _declare(name: str, arguments: str, function: Callable[..., list[Tensor]], fake: Any) -> Any:
    schema, options = f"({arguments}) -> Tensor[]", compat.OUTSIDE_CUDA_GRAPHS
    return compat.custom_op(f"fp8ext::{name}", schema, function, fake, **options)


if not compat.why_no_tensor_parallelism():
    _LAYER = "Tensor handle, SymInt runs, int ranks"
    _forward_op = _declare(
        "parallel_linear",
        f"Tensor x, Tensor[] given, Tensor weight, Tensor? bias, {_LAYER}, ScalarType dtype,"
        " bool record_amax, bool keep_input, bool training, str scaling",
        *(_with_own_scales(_forward), _fake_forward),
    )
    _gather_op = _declare(
        "gather_kept_input",
        f"Tensor[] kept, {_LAYER}, str scaling",
        *(_with_own_scales(_gather), _fake_gather),
    )
    _backward_op = _declare(
        "parallel_linear_backward",
        f"Tensor grad, Tensor[] kept, Tensor weight, Tensor amax, {_LAYER}, ScalarType x_dtype,"
        " ScalarType weight_dtype, bool[] wanted, bool training",
        *(_backward, _fake_backward),
    )
