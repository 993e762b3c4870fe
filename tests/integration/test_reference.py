"""The suite's reference, held against two oracles that others wrote."""

import ctypes
import math
import runpy
from types import SimpleNamespace

import gfloat
import numpy as np
import pytest
from gfloat import formats

from support import ROOT

reference = SimpleNamespace(**runpy.run_path(str(ROOT / "extension/fp8ext/testing/reference.py")))
GFLOAT = {"e4m3": formats.format_info_ocp_e4m3, "e5m2": formats.format_info_ocp_e5m2}


@pytest.fixture(scope="module")
def values():
    """Every float16, every bfloat16, and the float32 on each side of every bfloat16."""
    patterns = np.arange(65536, dtype=np.uint32)
    wide = np.concatenate([patterns << 16, (patterns << 16) + 1, (patterns << 16) - 1])
    with np.errstate(invalid="ignore"):
        halves = patterns.astype(np.uint16).view(np.float16).astype(np.float64)
        both = np.concatenate([halves, wide.view(np.float32).astype(np.float64)])
    return both[~np.isnan(both)]


def same(a, b):
    return list(map(repr, map(float, a))) == list(map(repr, map(float, b)))


@pytest.mark.parametrize("format", GFLOAT)
def test_against_gfloat(values, format):
    info = GFLOAT[format]
    codes = gfloat.encode_ndarray(info, gfloat.round_ndarray(info, values, sat=True))
    assert [reference.encode(value, format) for value in values.tolist()] == codes.tolist()
    decoded = [gfloat.decode_float(info, code).fval for code in range(256)]
    assert same([reference.decode(code, format) for code in range(256)], decoded)


@pytest.mark.parametrize(
    ("dtype", "info"),
    [("bfloat16", formats.format_info_bfloat16), ("float16", formats.format_info_binary16)],
)
def test_rounding_of_outputs_against_gfloat(values, dtype, info):
    ties = (np.arange(0x7F80, dtype=np.uint32) << 16 | 0x8000).view(np.float32)
    inputs = np.concatenate([values, ties.astype(np.float64)])
    found = [reference.round_to(value, dtype) for value in inputs.tolist()]
    assert same(found, gfloat.round_ndarray(info, inputs))


def test_scales_against_numpy_s_float32(values):
    for largest in values[np.isfinite(values) & (values >= 0)][::7]:
        scale = np.float32(448) / max(np.float32(largest), np.float32(2**-40))
        assert reference.scales(float(largest), "e4m3") == (scale, np.float32(1) / scale)


@pytest.fixture(scope="module")
def nvidia(newest, tmp_path_factory):
    library = tmp_path_factory.mktemp("nvidia") / "nvidia_fp8.so"
    includes = '$(printf -- "-I%s " "$CUDA_HOME"/include "$CUDA_HOME"/targets/*/include)'
    newest.shell(f"g++ -O1 -shared -fPIC {includes} {ROOT}/tests/cuda/nvidia_fp8.cpp -o {library}")
    functions = ctypes.CDLL(str(library))
    functions.encode.argtypes = [ctypes.c_float, ctypes.c_int]
    functions.decode.restype = ctypes.c_float
    return functions


@pytest.mark.parametrize("format", GFLOAT)
def test_against_nvidia_s_host_functions(values, nvidia, format):
    inputs, e5m2 = [*values.tolist(), math.nan, -math.nan], format == "e5m2"
    assert [reference.encode(x, format) for x in inputs] == [nvidia.encode(x, e5m2) for x in inputs]
    decoded = [nvidia.decode(code, e5m2) for code in range(256)]
    assert same([reference.decode(code, format) for code in range(256)], decoded)
