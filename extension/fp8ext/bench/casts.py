"""The casts, beside the same arithmetic in torch and the casts of other libraries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import fp8ext
from fp8ext.bench import case
from fp8ext.bench.case import COMPILED, COPY, EAGER, TORCHAO, Case, Settings, Side, Target

_BLOCK = 128


def _to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def _scale(amax: Tensor) -> Tensor:
    amax = amax.float()
    return torch.full_like(amax, 448) / amax.clamp(min=2**-40)


def _current(x: Tensor, _: Tensor) -> Sequence[Tensor]:
    scale = _scale(x.abs().max())
    return _to_fp8(x, scale), scale


def _given(x: Tensor, scale: Tensor) -> Sequence[Tensor]:
    return _to_fp8(x, scale), x.abs().max().float()


def _with_transpose(x: Tensor, scale: Tensor) -> Sequence[Tensor]:
    data = _to_fp8(x, scale)
    return data, data.t().contiguous(), x.abs().max().float()


def _rows(x: Tensor, _: Tensor) -> Sequence[Tensor]:
    scale = _scale(x.abs().amax(1, keepdim=True))
    return _to_fp8(x, scale), scale


def _tiles(x: Tensor, _: Tensor) -> Sequence[Tensor]:
    return _rows(x.view(-1, _BLOCK), _)


def _blocks(x: Tensor, _: Tensor) -> Sequence[Tensor]:
    blocks = x.view(len(x) // _BLOCK, _BLOCK, -1, _BLOCK)
    scale = _scale(blocks.abs().amax((1, 3), keepdim=True))
    return _to_fp8(blocks, scale), scale


def _torchao(x: Tensor, axis: int | None) -> Side:
    scaling = case.peer_module("torchao.float8.float8_scaling_utils")
    kind = case.peer_module("torchao.float8.config").ScalingGranularity
    granularity = kind.TENSORWISE if axis is None else kind.AXISWISE
    return Side(
        lambda: scaling.hp_tensor_to_float8_dynamic(
            x, case.float8(), None, scaling_granularity=granularity, axiswise_dim=axis
        )
    )


def _of_te(settings: Settings, x: Tensor, scale: Tensor | None, *, transpose: bool) -> Side:
    te = case.transformer_engine(settings)
    kind = case.peer_module("transformer_engine_torch").DType.kFloat8E4M3
    if scale is None:
        quantizer = te.Float8CurrentScalingQuantizer(kind, x.device)
    else:
        quantizer = te.Float8Quantizer(scale.reshape(1), scale.new_zeros(1), kind)
    quantizer.set_usage(rowwise=True, columnwise=transpose)
    return Side(lambda: quantizer(x))


def _in_torch(function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> dict[str, Any]:
    def side(compiled: bool) -> Side:
        case.float8()
        run = case.compiled(function, inputs[0].device) if compiled else function
        work = functools.partial(run, *inputs)
        return Side(work, is_exact=not (compiled and inputs[0].is_cuda))  # Triton's / is rough

    return {EAGER: lambda: side(False), COMPILED: lambda: side(True)}


def cases(settings: Settings) -> Iterator[Case]:
    size = settings.size or (16384 if settings.on_gpu else 4096)
    x = settings.random(size * settings.times, size)
    q, count, width = fp8ext.quantize(x), x.numel(), x.element_size()
    shape = f"{len(x)} x {size} {case.name_of(x.dtype)}"
    lead = {"avx512": 1.5, "avx2": 6.0}.get(fp8ext.cast_path(x.device))

    def ours(*fields: str, passes: int = 1, **options: Any) -> Side:
        def work() -> list[Tensor]:
            result = fp8ext.quantize(x, **options)
            data_t = result.transposed().codes if "t" in fields else x
            return [data_t if f == "t" else getattr(result, f) for f in fields]

        return Side(work, count * (passes * width + 1 + ("t" in fields)))

    def case_of(name: str, side: Side, peers: Any, against: str, bound: float | None) -> Case:
        if settings.on_gpu:
            against, bound = COPY, 0.9
        targets = [Target(name, "speed", [against], bound)] if bound else []
        return Case(shape, {name: lambda: side}, {**peers, COPY: lambda: case.copy_of(x)}, targets)

    peers = _in_torch(_current, x, q.scale)
    peers[TORCHAO] = lambda: _torchao(x, None)
    peers[case.TRANSFORMER_ENGINE] = lambda: _of_te(settings, x, None, transpose=False)
    yield case_of("cast, current scaling", ours("codes", "scale", passes=2), peers, COMPILED, lead)

    peers = _in_torch(_given, x, q.scale)
    peers[case.TRANSFORMER_ENGINE] = lambda: _of_te(settings, x, q.scale, transpose=False)
    side = ours("codes", "amax", scale=q.scale, out=fp8ext.quantize(x))
    yield case_of("cast, given scale and out", side, peers, COPY, 0.8)

    peers = _in_torch(_with_transpose, x, q.scale)
    peers[case.TRANSFORMER_ENGINE] = lambda: _of_te(settings, x, q.scale, transpose=True)
    side = ours("codes", "t", "amax", scale=q.scale, transpose=True)
    yield case_of("cast with transpose", side, peers, COMPILED, 2)

    peers = {**_in_torch(_rows, x, q.scale), TORCHAO: lambda: _torchao(x, -1)}
    yield case_of("cast by row", ours("codes", "scale", granularity="row"), peers, COMPILED, 2)

    for rows, function in ((1, _tiles), (_BLOCK, _blocks)) if size % _BLOCK == 0 else ():
        side = ours("codes", "scale", granularity=(rows, _BLOCK))
        peers = _in_torch(function, x, q.scale)
        yield case_of(f"cast by {rows} x {_BLOCK}", side, peers, COMPILED, 2)

    def dequantize(data: Tensor, scale_inv: Tensor) -> Sequence[Tensor]:
        return [(data.view(torch.float8_e4m3fn).float() * scale_inv).to(x.dtype)]

    side = Side(lambda: [q.dequantize(dtype=x.dtype)], count * (1 + width))
    yield case_of("dequantize", side, _in_torch(dequantize, q.codes, q.scale_inv), COMPILED, 2)
