"""A scale for each row, column or block, and casts into an earlier result."""

import math

import pytest
import torch

import fp8ext
from fp8ext.testing import assert_dequantize_matches, assert_quantize_matches, digest, mixed_values

GRANULARITIES = ["row", "column", (1, 128), (128, 1), (128, 128), (3, 70)]


@pytest.fixture(params=GRANULARITIES, ids=str)
def granularity(request):
    return request.param


def uneven(shape, dtype):
    """Return rows and columns of different magnitudes, so that a neighbour's scale shows."""
    rows, cols = (2.0 ** (torch.arange(size) * 5 % 7 - 3) for size in shape)
    return (mixed_values(shape, dtype).float() * rows[:, None] * cols).to(dtype)


def test_blocks_of_any_size(device, dtype, granularity, record_property):
    results = []
    for shape, format, options in [
        ((1, 1), "e4m3", {}),
        ((5, 1100), "e5m2", {"margin": 2}),
        ((131, 136), "e4m3", {"power_of_two": True, "transpose": True}),
        ((260, 33), "e4m3", {}),
    ]:
        x = uneven(shape, dtype).to(device)
        q = assert_quantize_matches(x, format, granularity=granularity, **options)
        results += [q, assert_dequantize_matches(q, dtype)]
        assert torch.equal(q.transposed().dequantize(), q.dequantize().t())
    record_property(f"digest:blocks-{granularity}-{dtype}", digest(*results))


def test_zeros_and_overflows_stay_in_their_blocks(device, granularity):
    x = uneven((130, 200), torch.bfloat16)
    x[4], x[:, 7], x[128:, 128:] = 0, 0, 0
    x[9, 150], x[129, 3] = math.nan, -math.inf
    q = assert_quantize_matches(x.to(device), "e4m3", granularity=granularity)
    values = assert_dequantize_matches(q, torch.bfloat16).float().cpu()
    assert int(q.scale_inv.isnan().sum()) == 2
    assert not values[(x == 0) & ~values.isnan()].any()


@pytest.mark.parametrize("block", [(1, 64), (1, 128), (2, 192)], ids=str)
def test_whole_blocks_in_long_rows(device, dtype, block):
    x = uneven((4, 4608), dtype)
    x[0, 70], x[1, 4500], x[2, :192] = math.inf, math.nan, 0
    q = assert_quantize_matches(x.to(device), "e4m3", granularity=block)
    assert_quantize_matches(x.to(device), "e5m2", granularity=block, scale=q.scale * 3)


def test_views_and_given_scales(device, granularity):
    x = uneven((40, 150), torch.float32).to(device)
    misaligned = x.flatten()[1:5001].view(20, 250)
    for view in (x.t(), x[:, ::2], misaligned, x.view(4, 10, 150), x[0], x[:0]):
        q = assert_quantize_matches(view, "e4m3", granularity=granularity)
    q = fp8ext.quantize(x, granularity=granularity)
    assert_quantize_matches(x, "e4m3", granularity=granularity, scale=q.scale * 1.7)


@pytest.mark.parametrize(
    ("shape", "granularity", "scales"),
    [
        ((5, 300), "row", (5, 1)),
        ((5, 300), "column", (1, 300)),
        ((5, 300), (1, 128), (5, 3)),
        ((130, 300), (128, 128), (2, 3)),
        ((2, 5, 300), "row", (2, 5, 1)),
        ((2, 5, 300), (4, 100), (3, 3)),
    ],
)
def test_the_shape_of_the_scales(shape, granularity, scales):
    q = fp8ext.quantize(torch.ones(shape), granularity=granularity)
    assert (q.scale.shape, q.scale_inv.shape, q.amax.shape) == (scales,) * 3
    assert q.granularity == granularity


@pytest.mark.parametrize("granularity", ["tensor", "row", "column", (128, 128)], ids=str)
def test_a_cast_in_place_can_be_skipped(device, granularity):
    old, new = (mixed_values([140, 150], torch.bfloat16, seed=s).to(device) * s for s in (2, 1))
    q = fp8ext.quantize(old, granularity=granularity)
    assert q._transpose is None  # it is filled lazily
    transposed, before = q.transposed(), digest(q, q.transposed())
    skip = torch.ones((), device=device)
    assert fp8ext.quantize(new, granularity=granularity, out=q, skip=skip) is q
    assert digest(q, transposed) == before

    assert_quantize_matches(new, "e4m3", granularity=granularity, out=q, skip=skip.zero_())
    assert q.transposed().codes is transposed.codes
    assert torch.equal(transposed.dequantize(), q.dequantize().t())


def test_bad_arguments():
    x = torch.ones(4, 6)
    out = fp8ext.quantize(x)
    for options, error, message in [
        ({"granularity": (0, 128)}, ValueError, r"block shape such as \(1, 128\), not \(0, 128\)"),
        ({"granularity": "row", "scale": 2.0}, ValueError, "a tensor of scales"),
        ({"granularity": "row", "scale": torch.ones(6)}, ValueError, "must have 4 elements"),
        ({"skip": torch.ones(())}, ValueError, "skip needs out"),
        ({"out": fp8ext.quantize(x.t())}, ValueError, r"would be e4m3 of shape \(4, 6\)"),
        ({"out": out, "skip": torch.tensor(True)}, TypeError, "skip must be float32"),
    ]:
        with pytest.raises(error, match=message):
            fp8ext.quantize(x, **options)
