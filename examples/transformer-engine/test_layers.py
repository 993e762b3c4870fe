"""TransformerEngine against plain torch. Its layers run only on a GPU, and in FP8 only from 8.9."""

import pytest
import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as binding
from transformer_engine.common.recipe import Float8CurrentScaling, Format

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def error(result, expected):
    return ((result.float() - expected).norm() / expected.norm()).item()


def test_its_formats_have_the_range_of_torch_s():
    assert Format.HYBRID.value.max_fwd == torch.finfo(torch.float8_e4m3fn).max
    assert Format.HYBRID.value.max_bwd == torch.finfo(torch.float8_e5m2).max


def test_the_binding_reaches_the_cudnn_that_torch_has():
    assert binding.get_cudnn_version() == torch.backends.cudnn.version()


@needs_gpu
def test_layer_norm_on_cuda():
    x = torch.randn(64, 256, device="cuda")
    assert error(te.LayerNorm(256)(x), torch.nn.functional.layer_norm(x, [256])) < 1e-5


@needs_gpu
@pytest.mark.parametrize(("fp8", "least", "most"), [(False, 0, 0.01), (True, 0.01, 0.06)])
def test_linear_on_cuda(fp8, least, most):
    if fp8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("no FP8 cores")
    layer = te.Linear(256, 128, bias=False, params_dtype=torch.bfloat16)
    x = torch.randn(64, 256, device="cuda", dtype=torch.bfloat16)
    with te.autocast(enabled=fp8, recipe=Float8CurrentScaling()):
        out = layer(x)
    assert least <= error(out, x.float() @ layer.weight.float().T) < most
