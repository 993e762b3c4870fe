"""Streams, devices and size: what only a GPU can show."""

import pytest
import torch

import fp8ext
from fp8ext.testing import assert_dequantize_matches, assert_quantize_matches, large, mixed_values
from fp8ext.testing.models import assert_same_state, mlp, sgd, train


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


def test_a_tensor_on_another_gpu(x):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    current = torch.cuda.current_device()
    other = x.to(f"cuda:{(current + 1) % torch.cuda.device_count()}")
    assert_dequantize_matches(assert_quantize_matches(other, "e4m3", transpose=True), x.dtype)
    assert torch.cuda.current_device() == current


def trained(scaling, device):
    model = mlp(scaling, device, cache_weights=True)
    train(model, sgd(model), range(2))
    return model


def test_a_layer_trains_on_any_stream(gpu, scaling):
    with torch.cuda.stream(torch.cuda.Stream()):
        model = trained(scaling, gpu)
    torch.cuda.synchronize()
    assert_same_state(model, trained(scaling, gpu))


def test_a_layer_trains_on_another_gpu(gpu, scaling):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    current = torch.cuda.current_device()
    model = trained(scaling, f"cuda:{(current + 1) % torch.cuda.device_count()}")
    assert torch.cuda.current_device() == current
    assert_same_state(model.to(gpu), trained(scaling, gpu))


def test_mixed_devices_are_named(x):
    with pytest.raises(ValueError, match="scale is on cpu, but the tensor is on cuda"):
        fp8ext.quantize(x, scale=torch.tensor(2.0))


def test_a_bad_scale_on_the_device_shows_as_nan(x):
    assert fp8ext.quantize(x, scale=torch.zeros((), device=x.device)).dequantize().isnan().all()


def test_more_work_than_blocks(gpu):
    """The CPU's kernels stand in for the reference, which takes minutes at this size."""
    x = mixed_values([9001 * 82], torch.bfloat16).repeat(100).view(9001, 8200)

    def results(x):
        both, given = fp8ext.quantize(x, transpose=True), fp8ext.quantize(x, "e5m2", scale=9.0)
        values = given.dequantize(dtype=torch.bfloat16)
        return both.transposed().codes, both.codes, both.scale, given.codes, given.amax, values

    assert all(torch.equal(a.cpu(), b) for a, b in zip(results(x.to(gpu)), results(x)))


def test_more_than_2_to_the_31_elements(gpu):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < large.BYTES_NEEDED:
        pytest.skip(f"needs {large.BYTES_NEEDED // 2**30} GiB of free GPU memory")
    large.assert_marker_survives(torch.zeros(large.SHAPE, dtype=torch.bfloat16, device=gpu))
