"""Streams, devices, graphs and size: what only a real GPU can show."""

import pytest
import torch

import fp8ext
from fp8ext import _cublaslt
from fp8ext.testing import assert_dequantize_matches, assert_quantize_matches, large, mixed_values
from fp8ext.testing.models import assert_same_state, batch, mlp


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


@pytest.mark.parametrize("cache_weights", [False, True])
def test_a_whole_step_replays_from_a_graph(gpu, scaling, cache_weights):
    """A capture fails on any synchronisation with the host."""
    if not hasattr(torch.cuda, "is_current_stream_capturing"):
        pytest.skip("cuda: needs PyTorch 1.12")
    x = batch([3, 64, 32], gpu)

    def stepper(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step():
            optimizer.zero_grad(set_to_none=True)
            for part in x:
                model(part).square().mean().backward()
            optimizer.step()

        return step

    eager, captured = (mlp(scaling, gpu, cache_weights=cache_weights) for _ in range(2))
    graph, eager_step = warm_graph(stepper(captured)), stepper(eager)
    eager_step()  # as the warm-up did
    for _ in range(3):
        x.mul_(1.5)
        graph.replay()
        eager_step()
    assert_same_state(eager, captured)
    assert torch.equal(eager(x), captured(x))


def test_a_micro_batch_replays_with_cached_weights(gpu, scaling):
    if not hasattr(torch.cuda, "is_current_stream_capturing"):
        pytest.skip("cuda: needs PyTorch 1.12")
    layer, x = mlp(scaling, gpu, cache_weights=True)[0].requires_grad_(False), batch([64, 32], gpu)
    layer.bias.zero_()
    out = torch.empty(64, 48, device=gpu)
    graph = warm_graph(lambda: out.copy_(layer(x)))
    graph.replay()
    first = out.clone()
    layer.weight.data.mul_(0.5)
    graph.replay()
    assert torch.equal(out, first)  # the cast was a no-op
    fp8ext.invalidate(layer)
    graph.replay()
    assert torch.equal(out, first * 0.5)


def warm_graph(work):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        work()
    return graph


@pytest.mark.parametrize("scaling", ["current", "rowwise", "blockwise"])
def test_cublaslt_agrees_with_scaled_mm(gpu, scaling):
    reason = _cublaslt.why_unavailable(torch.device(gpu, torch.cuda.current_device()))
    if reason or not hasattr(torch.library, "register_fake"):
        pytest.skip(f"cuda: {reason or 'needs PyTorch 2.4'}")
    of_a, of_b = {"current": ["tensor"] * 2, "rowwise": ["row"] * 2}.get(
        scaling, [(1, 128), (128, 128)]
    )
    a = fp8ext.quantize(batch([256, 512], gpu, 1), granularity=of_a, power_of_two=True)
    b = fp8ext.quantize(batch([384, 512], gpu, 2), granularity=of_b, power_of_two=True)
    a_scales = a.scale_inv.t().contiguous().t() if scaling == "blockwise" else a.scale_inv
    try:
        wanted = torch._scaled_mm(
            a.as_float8(),
            b.as_float8().t(),
            scale_a=a_scales,
            scale_b=b.scale_inv.t(),
            out_dtype=torch.bfloat16,
        )
    except (RuntimeError, ValueError, NotImplementedError) as error:
        if scaling == "current":
            raise
        pytest.skip(f"cuda: this torch._scaled_mm has no such scales: {str(error)[:80]}")
    found = _cublaslt.product(a, b, None, torch.bfloat16, False)
    # Each side may round to bfloat16 its own way, and has the short accumulator of products.py.
    magnitude = a.dequantize().abs() @ b.dequantize().abs().t()
    allowed = 2**-7 * wanted.float().abs() + 2 * 48 * 2**-13 * magnitude
    assert ((found.float() - wanted.float()).abs() <= allowed).all()
