"""Long sums on FP8 tensor cores, whose accumulator has 14 bits."""

import re

import pytest
import torch

import fp8ext
from fp8ext._native import compat
from fp8ext.testing import assert_layer_matches
from fp8ext.testing.models import batch

SIGNS = pytest.mark.parametrize("signs", ["mixed", "positive"])
LONG_K = pytest.mark.parametrize("k", [4096, 16384])
FAST = pytest.mark.parametrize("fast", [False, True], ids=["promoted", "fast"])
# How torch._scaled_mm refuses row or block scales that its release or the card lacks.
NO_SUCH_SCALES = re.compile(r"\bscaling\b|scale_a must be", re.IGNORECASE)


def problem(device, recipe, signs, tokens=16, inputs=16, outputs=16):
    """Return a float32 layer without a bias, an input and a gradient, all about normal."""

    def values(*shape, seed):
        x = sum(batch(shape, seed=seed + 3 * term) for term in range(16))
        return (x.abs() if signs == "positive" else x).to(device)

    layer = fp8ext.Linear(inputs, outputs, False, device, recipe=recipe)
    layer.weight.data.copy_(values(outputs, inputs, seed=0))
    return layer, values(tokens, inputs, seed=1), values(tokens, outputs, seed=2)


@SIGNS
@LONG_K
@FAST
def test_the_bound_holds_for_each_of_the_three_gemms(tensor_cores, scaling, signs, k, fast):
    recipe = fp8ext.Recipe(scaling, fast_accumulation=fast)
    for contracted in ("inputs", "outputs", "tokens"):
        assert_layer_matches(*problem(tensor_cores, recipe, signs, **{contracted: k}))


@SIGNS
@LONG_K
@pytest.mark.parametrize("factor", [0.99, 1.01])
def test_the_bound_notices_one_percent(tensor_cores, signs, k, factor):
    layer, x, grad = problem(tensor_cores, fp8ext.Recipe(), signs, inputs=k)
    layer.register_forward_hook(lambda _, __, out: out * factor)
    with pytest.raises(AssertionError, match="the output is off"):
        assert_layer_matches(layer, x, grad)


@LONG_K
def test_sums_of_one_sign_are_within_a_thousandth_by_default(tensor_cores, k):
    layer, x, _ = problem(tensor_cores, fp8ext.Recipe(), "positive", inputs=k)
    a, b = (fp8ext.quantize(operand).dequantize().double() for operand in (x, layer.weight))
    assert (layer(x) / (a @ b.t()) - 1).abs().max() < 1e-3


def test_fast_accumulation_leaves_the_gradients_alone(tensor_cores, scaling):
    def gradients(fast):
        recipe = fp8ext.Recipe(scaling, fast_accumulation=fast)
        layer, x, grad = problem(tensor_cores, recipe, "positive", 512, 512, 512)
        return torch.autograd.grad(layer(x.requires_grad_()), [x, layer.weight], grad)

    assert all(map(torch.equal, gradients(False), gradients(True)))


@pytest.mark.skipif(not compat.CAN_COMPILE, reason="needs PyTorch 2.4")
@pytest.mark.parametrize("scaling", ["current", "rowwise", "blockwise"])
def test_scaled_mm_is_within_the_same_bound(tensor_cores, scaling):
    """This checks the reference and the layouts of scales against code that is not ours."""
    recipe = fp8ext.Recipe(scaling, power_of_two=True)
    layer, x, grad = problem(tensor_cores, recipe, "mixed", 256, 512, 384)
    layer, x, grad = layer.bfloat16(), x.bfloat16(), grad.bfloat16()
    blocks = {
        "current": ["tensor"] * 2,
        "rowwise": ["row"] * 2,
        "blockwise": [(1, 128), (128, 128)],
    }
    a, b = (
        fp8ext.quantize(operand, granularity=block, power_of_two=True)
        for operand, block in zip((x, layer.weight), blocks[scaling])
    )
    try:
        theirs = torch._scaled_mm(
            a.as_float8(),
            b.as_float8().t(),
            scale_a=a.scale_inv.t().contiguous().t() if scaling == "blockwise" else a.scale_inv,
            scale_b=b.scale_inv.t(),
            out_dtype=torch.bfloat16,
        )
    except (RuntimeError, ValueError, NotImplementedError) as error:
        if scaling == "current" or not NO_SUCH_SCALES.search(str(error)):
            raise
        pytest.skip(f"cuda: this torch._scaled_mm has no such scales: {str(error)[:80]}")
    assert_layer_matches(layer, x, grad)
    layer.register_forward_hook(lambda _, __, out: out - out.detach() + theirs)
    assert_layer_matches(layer, x, grad)
