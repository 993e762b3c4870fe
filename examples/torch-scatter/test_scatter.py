"""torch-scatter's compiled operators against plain torch."""

import pytest
import torch
import torch_scatter

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])

SIZES = [3, 1, 4, 2]
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax}


def distinct_values(device):
    """Whole numbers, so that sums are exact in any order, and no two tie for an extreme."""
    values = (torch.arange(50, device=device) * 37 % 50 - 20).double()
    return values.reshape(sum(SIZES), 5).requires_grad_()


def assert_reduces(out, source, reduce):
    expected = torch.stack([REDUCTIONS[reduce](part, 0) for part in source.split(SIZES)])
    torch.testing.assert_close(out, expected)
    weights = torch.arange(20, device=out.device).double().reshape(4, 5)
    gradients = [torch.autograd.grad(one, source, weights) for one in (out, expected)]
    torch.testing.assert_close(*gradients)


def groups(device):
    return torch.repeat_interleave(torch.tensor(SIZES, device=device))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_scatter_in_any_order(device, reduce):
    source, order = distinct_values(device), torch.arange(10, device=device) * 3 % 10
    out = torch_scatter.scatter(source[order], groups(device)[order], dim=0, reduce=reduce)
    assert_reduces(out, source, reduce)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_segment_coo(device, reduce):
    source = distinct_values(device)
    assert_reduces(torch_scatter.segment_coo(source, groups(device), reduce=reduce), source, reduce)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_segment_csr(device, reduce):
    source, starts = distinct_values(device), torch.tensor([0, *SIZES], device=device).cumsum(0)
    assert_reduces(torch_scatter.segment_csr(source, starts, reduce=reduce), source, reduce)
