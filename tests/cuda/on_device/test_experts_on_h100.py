"""What experts cost on an H100, by the simulation's counters, and that stored ones open."""

from pathlib import Path

import pytest
import torch

import fp8ext
import simulated_gpu
from fp8ext._native.compat import RELEASE
from fp8ext.testing.experts import MockExperts, routed


def counts_of(counts, scaling="current", weights=None):
    """Of the second forward and backward pass."""
    module = MockExperts(len(counts), 128, 128).to("cuda", torch.bfloat16)
    fp8ext.convert(module, fp8ext.Recipe(scaling), weights=weights)
    x, *routing = routed(counts, 128, "cuda", torch.bfloat16)
    leaves = [p for p in (x.requires_grad_(), *module.parameters()) if p.requires_grad]
    for _ in range(2):
        with simulated_gpu.idle(), simulated_gpu.counting() as counted:
            torch.autograd.grad(module(x, *routing), leaves, x)
    return counted


@pytest.mark.parametrize("scaling", ["current", "delayed", "rowwise", "blockwise"])
def test_only_the_gemms_grow_with_the_number_of_experts(scaling):
    few, many = (counts_of([*[3] * experts, 0], scaling) for experts in (2, 24))
    assert (few.gemms, many.gemms) == (6 * 2, 6 * 24)
    assert few.launches == many.launches == 8 * (2 if scaling == "blockwise" else 3)
    assert few.torch_ops == many.torch_ops
    assert (few.waits, many.waits, many.heuristics) == (1, 1, 0)


def test_fp8_weights_wait_once_and_touch_only_the_experts_with_tokens():
    few, many = (counts_of([1, 1, *[0] * idle], weights="fp8") for idle in (1, 24))
    assert (few.launches, few.waits) == (many.launches, many.waits) == (2 * 4, 1)


def test_pickled_experts_of_format_1_open_whole():
    options = {"weights_only": False} if RELEASE >= (1, 13) else {}
    saved = torch.load(Path(__file__).parents[2] / "samples/experts-1.pt", **options)
    for model, output, state in zip(saved["models"], saved["outputs"], saved["states"]):
        assert list(model.state_dict()) == list(state)
        assert all(map(torch.equal, model.state_dict().values(), state.values()))
        model.load_state_dict(state)
        assert torch.allclose(model.cuda()(saved["input"].cuda()).cpu(), output, atol=1e-3)
