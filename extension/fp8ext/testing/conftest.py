"""Fixtures. Only tests that need a GPU have "cuda" in their id: fp8build counts on it."""

import contextlib
import importlib.util

import pytest
import torch

import fp8ext
from fp8ext._attention import flash, tiles
from fp8ext._gemm import backends
from fp8ext._native import compat
from fp8ext._native.cast_paths import CAST_PATHS, FORCED, HOST_PATHS, why_unavailable
from fp8ext.testing.inputs import DTYPES, FORMATS
from fp8ext.testing.ranks import Ranks


@pytest.fixture(autouse=True)
def _subnormals():
    """Turn subnormals on for the reference: torch.compile may have turned them off."""
    torch.set_flush_denormal(False)


def on_path(path, record_property):
    device = CAST_PATHS[path]
    if FORCED.get(device, path) != path:
        pytest.skip(f"FP8EXT_CAST forces {FORCED[device]}")
    reason = why_unavailable(path)
    if reason:
        pytest.skip(f"{device} {path}: {reason}")
    record_property("backend", f"{device}-{path}")
    with fp8ext.force_cast_path(path):
        yield device


@pytest.fixture(params=HOST_PATHS, ids=lambda path: f"{CAST_PATHS[path]}-{path}")
def device(request, record_property):
    """Each kind of device on each of its paths."""
    yield from on_path(request.param, record_property)


@pytest.fixture(params=["integer", "hardware"], ids="cuda-{}".format)
def gpu(request, record_property):
    yield from on_path(request.param, record_property)


@pytest.fixture(params=["cpu", "cuda"])
def device_type(request):
    """Each kind of device, on the paths that it takes by itself."""
    reason = request.param == "cuda" and why_unavailable("integer")
    if reason:
        pytest.skip(f"cuda: {reason}")
    torch.manual_seed(0)
    return request.param


def on_gemm(device, name, record_property):
    if backends.FORCED not in (None, name):
        pytest.skip(f"FP8EXT_GEMM forces {backends.FORCED}")
    reason = device == "cuda" and why_unavailable("integer")
    if not reason and not backends.FORCED:  # a forced one must run
        reason = backends.why_unavailable(name, torch.empty(0, device=device).device)
    if reason:
        pytest.skip(f"{device} {name}: {reason}")
    record_property("backend", f"{device}-gemm-{name}")
    with fp8ext.force_gemm(name):
        yield device


@pytest.fixture(
    params=["cpu-float32", "cpu-bfloat16", "cuda-float32", "cuda-bfloat16", "cuda-cublaslt"]
)
def gemm(request, record_property):
    """Each kind of device with each GEMM back end."""
    yield from on_gemm(*request.param.split("-"), record_property)


@pytest.fixture(params=["cuda-cublaslt"])
def tensor_cores(record_property):
    yield from on_gemm("cuda", "cublaslt", record_property)


@pytest.fixture
def triton(device_type):
    """Skip a test that compiles with Inductor for a GPU, if Triton is missing."""
    if device_type == "cuda" and not importlib.util.find_spec("triton"):
        pytest.skip("cuda: Inductor needs Triton")


@pytest.fixture
def without_tf32():
    matmul = torch.backends.cuda.matmul  # monkeypatch cannot restore its computed attributes
    before, matmul.allow_tf32 = matmul.allow_tf32, False
    yield
    matmul.allow_tf32 = before


@pytest.fixture(params=["fused", "tiled"])
def kernel(request, device_type, monkeypatch, record_property):
    """torch's flash attention where this release has it, and the tiles that stand in for it."""
    if request.param == "tiled":
        monkeypatch.setattr(flash, "can_fuse", lambda *_: False)
        monkeypatch.setitem(tiles._TILE_ROWS, device_type, 32)
        monkeypatch.setitem(tiles._TILE_SCORES, device_type, 3 * 32 * 70)
    elif not compat.has_fused_attention(torch.empty(0, device=device_type).device):
        pytest.skip(f"PyTorch {torch.__version__} has no flash attention here")
    record_property("backend", f"{device_type}-attention-{request.param}")
    return device_type


@pytest.fixture(params=["current", "delayed", "rowwise", "blockwise"])
def scaling(request):
    return request.param


@pytest.fixture(params=FORMATS)
def format(request):
    return request.param


@pytest.fixture(params=DTYPES)
def dtype(request):
    return DTYPES[request.param]


@pytest.fixture(scope="session")
def _pools():
    with contextlib.ExitStack() as stack:
        yield {}, stack


@pytest.fixture
def start_ranks(_pools, record_property):
    """Give processes that all tests share, since each takes seconds to import torch."""
    running, stack = _pools

    def start(size, device):
        reason = Ranks.why_unavailable(size, device)
        if reason or (reason := device == "cuda" and why_unavailable("integer")):
            pytest.skip(f"{device}: {reason}")
        if (size, device) not in running:
            running[size, device] = stack.enter_context(Ranks(size, device))
        record_property("backend", f"{running[size, device].backend}-{size}-ranks")
        return running[size, device]

    return start


def _ranks_fixture(*kinds):
    @pytest.fixture(params=kinds)
    def fixture(request, start_ranks):
        device, size = request.param.split("-")
        return start_ranks(int(size), device)

    return fixture


# On one GPU, a group of one still goes through NCCL, the wrappers and their streams.
ranks = _ranks_fixture("cpu-2", "cpu-4", "cuda-1", "cuda-2", "cuda-4")
several_ranks = _ranks_fixture("cpu-2", "cpu-4", "cuda-2", "cuda-4")
few_ranks = _ranks_fixture("cpu-2", "cuda-1", "cuda-2")
four_ranks = _ranks_fixture("cpu-4", "cuda-4")
