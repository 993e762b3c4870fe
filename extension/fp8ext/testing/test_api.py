"""The Python interface: caching, views, and errors that name their cause."""

import copy
import math

import pytest
import torch

import fp8ext
from fp8ext._native.cast_paths import CAST_PATHS, FORCED, HOST_PATHS, why_unavailable
from fp8ext.testing import assert_quantize_matches, mixed_values


@pytest.fixture
def x():
    return mixed_values([20, 30], torch.float32)


def test_the_transpose_is_made_once_while_nothing_can_change_it(x, monkeypatch):
    q, wanted = fp8ext.quantize(x, transpose=True), fp8ext.quantize(-x).dequantize().t()
    for name in ("transpose", "transpose_into"):
        monkeypatch.setattr(torch.ops.fp8ext, name, None)
    assert torch.equal(q.transposed().dequantize(), -wanted)
    assert torch.equal(fp8ext.quantize(-x, out=q).transposed().dequantize(), wanted)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("transpose", [False, True])
def test_the_transpose_is_never_stale(device_type, x, mode, transpose):
    x = x.to(device_type)
    for write in [
        lambda q: q.codes.zero_(),
        lambda q: q.codes.data[3].zero_(),
        lambda q: setattr(q.codes, "data", q.codes.flip(0)),
        lambda q: setattr(q, "codes", q.codes.flip(0)),
        lambda q: q.transposed().codes.data.zero_(),
        lambda q: fp8ext.quantize(-x.t(), out=q.transposed()),
        lambda q: copy.copy(q).codes.data.zero_(),
    ]:
        with mode():
            q = fp8ext.quantize(x, transpose=transpose)
            if not transpose:
                q.transposed()
            write(q)
            assert torch.equal(q.transposed().codes, q.codes.t())
            assert q.transposed().codes is q.transposed().codes


def test_the_result_does_not_alias_a_given_scale(x):
    scale = torch.tensor([2.0])
    q = assert_quantize_matches(x, "e4m3", scale=scale)
    scale.fill_(5)
    assert q.scale.item() == 2


def test_parameters_and_inference_mode(x):
    assert not assert_quantize_matches(torch.nn.Parameter(x), "e4m3").scale.requires_grad
    with torch.inference_mode():
        assert_quantize_matches(x * 2, "e4m3", transpose=True)


def test_a_copy_is_whole(x):
    q = fp8ext.quantize(x, "e5m2", transpose=True)
    assert torch.equal(fp8ext.dequantize(copy.deepcopy(q).transposed()), q.dequantize().t())


def test_view_as_float8(x, format):
    q = fp8ext.quantize(x, format, scale=1.0)
    if hasattr(torch, "float8_e5m2"):
        assert q.as_float8().data_ptr() == q.codes.data_ptr()
        assert torch.equal(q.as_float8().float(), q.dequantize())
    else:
        with pytest.raises(RuntimeError, match="has no float8 dtypes"):
            q.as_float8()


BAD_OPTIONS = [
    ({"format": "e3m4"}, ValueError, "'e4m3' or 'e5m2'"),
    ({"granularity": "plane"}, ValueError, "granularity"),
    ({"margin": -1}, ValueError, "margin must be from 0"),
    ({"margin": 0.5}, TypeError, "margin must be an integer"),
    ({"scale": 2.0, "margin": 1}, ValueError, "computed scale"),
    ({"scale": "2"}, TypeError, "float or a tensor"),
    ({"scale": torch.ones(2)}, ValueError, "one element"),
    ({"scale": torch.ones((), dtype=torch.float64)}, TypeError, "float32"),
    *(({"scale": s}, ValueError, "positive") for s in (0.0, -1.0, math.inf, math.nan, 1e-45, 1e39)),
]


@pytest.mark.parametrize(("options", "error", "message"), BAD_OPTIONS)
def test_bad_options(x, options, error, message):
    with pytest.raises(error, match=message):
        fp8ext.quantize(x, **options)


def test_bad_tensors(x):
    for bad, error, message in [
        (x.double(), TypeError, "float32, float16 or bfloat16"),
        (x.tolist(), TypeError, "torch.Tensor"),
        (x.to_sparse(), ValueError, "dense"),
        (x.to("meta"), ValueError, "CPU or CUDA"),
        (x.flatten(), ValueError, "2 dimensions"),
    ]:
        with pytest.raises(error, match=message):
            fp8ext.quantize(bad, transpose=True)
    with pytest.raises(TypeError, match="float32, float16 or bfloat16"):
        fp8ext.quantize(x).dequantize(dtype=torch.int32)


def test_a_path_is_forced_or_refused():
    before = fp8ext.cast_path()
    for path, device in CAST_PATHS.items():
        if why_unavailable(path):
            with pytest.raises(RuntimeError, match="cannot run here"), fp8ext.force_cast_path(path):
                pass
        else:
            with fp8ext.force_cast_path(path):
                assert fp8ext.cast_path(device) == path
    assert fp8ext.cast_path() == before


def test_the_fastest_path_is_taken_and_none_escapes_the_suite():
    usable = [path for path, on in CAST_PATHS.items() if on == "cpu" and not why_unavailable(path)]
    assert fp8ext.cast_path() == FORCED.get("cpu", usable[-1])
    assert set(usable) <= set(HOST_PATHS)
