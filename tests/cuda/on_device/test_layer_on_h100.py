"""What a layer costs and computes on an H100, as far as only the simulated one can tell."""

import pytest
import torch

import fp8ext
import simulated_gpu
from fp8ext.testing import assert_layer_matches
from fp8ext.testing.test_accumulation import problem


@pytest.mark.parametrize(
    ("scaling", "launches", "torch_ops"),
    [("current", 14, 1), ("delayed", 15, 1), ("rowwise", 13, 2), ("blockwise", 11, 5)],
)
def test_a_pass_never_waits_and_asks_for_no_heuristic_twice(scaling, launches, torch_ops):
    layer = fp8ext.Linear(512, 512, recipe=fp8ext.Recipe(scaling)).to("cuda", torch.bfloat16)
    x, grad = (torch.ones(128, 512, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    for _ in range(2):
        with simulated_gpu.counting() as counts:
            torch.autograd.grad(layer(x.requires_grad_()), [x, *layer.parameters()], grad)
    assert (counts.gemms, counts.heuristics, counts.waits) == (3, 0, 0)
    assert (counts.launches, counts.torch_ops) == (launches, torch_ops)


def test_plans_for_ever_new_shapes_stay_right():
    layer = fp8ext.Linear(16, 16, False, "cuda")
    x = torch.ones(16 * 4200, 16, device="cuda")
    with torch.no_grad():
        first = layer(x[:16])
        with simulated_gpu.idle():
            for tokens in range(32, len(x), 16):
                layer(x[:tokens])
        with simulated_gpu.counting() as counts:
            assert torch.equal(layer(x[:16]), first)
    assert counts.heuristics == 1  # so the plans had been dropped


@pytest.mark.parametrize(("k", "least", "most"), [(4096, 0.04, 0.1), (16384, 0.15, 0.3)])
def test_fast_accumulation_loses_what_an_h100_does_and_the_bound_is_close(k, least, most):
    recipe = fp8ext.Recipe(fast_accumulation=True)
    layer, x, grad = problem("cuda", recipe, "positive", inputs=k)
    a, b = (fp8ext.quantize(operand).dequantize().double() for operand in (x, layer.weight))
    exact = (a @ b.t()).float()
    assert least < (1 - layer(x) / exact).mean() < most
    layer.register_forward_hook(lambda _, __, out: out + (out - exact) / 2)
    with pytest.raises(AssertionError, match="the output is off"):
        assert_layer_matches(layer, x, grad)


def test_a_cached_weight_is_read_once_and_not_written():
    recipe = fp8ext.Recipe(cache_weights=True)
    layer = fp8ext.Linear(512, 512, False, "cuda", torch.bfloat16, recipe=recipe)
    x = torch.ones(16, 512, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for _ in range(2):
        with simulated_gpu.counting() as counts:
            torch.autograd.grad(layer(x), x, torch.ones_like(x))
    size = 2 * layer.weight.numel()
    assert counts.waits == 0
    assert size < counts.bytes_read < 2 * size
    assert counts.bytes_written < size / 4
