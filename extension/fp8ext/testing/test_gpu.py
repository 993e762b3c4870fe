"""Streams, devices, graphs and size: what only a real GPU can show."""

import pytest
import torch

import fp8ext
from fp8ext.testing import assert_dequantize_matches, assert_quantize_matches, large, mixed_values


@pytest.fixture
def x(gpu):
    return mixed_values([384, 512], torch.bfloat16).to(gpu)


def test_work_goes_to_the_current_stream(x):
    wanted = fp8ext.quantize(x).dequantize()
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # on any other stream, the cast would see zeros
        late.copy_(x)
        found = fp8ext.quantize(late).dequantize()
    torch.cuda.synchronize()
    assert torch.equal(found, wanted)


def test_a_graph_captures_every_call(x):
    """A capture fails on any synchronisation with the host."""

    def work():
        results = [fp8ext.quantize(x, transpose=True), fp8ext.quantize(x, scale=2.0)]
        return [fp8ext.amax(x), *(q.transposed().dequantize() for q in results)]

    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = work()
    x.mul_(0.25)
    graph.replay()
    assert all(map(torch.equal, captured, work()))


def test_a_tensor_on_another_gpu(x):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    current = torch.cuda.current_device()
    other = x.to(f"cuda:{(current + 1) % torch.cuda.device_count()}")
    assert_dequantize_matches(assert_quantize_matches(other, "e4m3", transpose=True), x.dtype)
    assert torch.cuda.current_device() == current


def test_mixed_devices_are_named(x):
    with pytest.raises(ValueError, match="scale is on cpu, but the tensor is on cuda"):
        fp8ext.quantize(x, scale=torch.tensor(2.0))


def test_a_bad_scale_on_the_device_shows_as_nan(x):
    assert fp8ext.quantize(x, scale=torch.zeros((), device=x.device)).dequantize().isnan().all()


def test_more_work_than_blocks(gpu):
    x = mixed_values([9001, 8200], torch.bfloat16).to(gpu)
    assert_quantize_matches(x, "e4m3", transpose=True)
    assert_dequantize_matches(assert_quantize_matches(x, "e5m2", scale=9.0), torch.bfloat16)


def test_more_than_2_to_the_31_elements(gpu):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < large.BYTES_NEEDED:
        pytest.skip(f"needs {large.BYTES_NEEDED // 2**30} GiB of free GPU memory")
    large.assert_marker_survives(torch.zeros(large.SHAPE, dtype=torch.bfloat16, device=gpu))
