"""torchao's FP8 training against plain torch. Without FP8 cores it emulates the products."""

import copy

import pytest
import torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

HAS_FP8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def models(device):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(64, 32, bias=False)).to(device)
    config = Float8LinearConfig(emulate=not (HAS_FP8 and device == "cuda"))
    return plain, convert_to_float8_training(copy.deepcopy(plain), config=config)


def rounded(x, dtype):
    scale = (torch.finfo(dtype).max / x.abs().max().double()).float()
    return (x * scale).to(dtype).float() / scale


def error(result, expected):
    return ((result - expected).norm() / expected.norm()).item()


def test_the_output_is_the_product_of_rounded_operands(device):
    plain, converted = models(device)
    x, e4m3 = torch.randn(48, 64, device=device), torch.float8_e4m3fn
    assert error(converted(x), rounded(x, e4m3) @ rounded(plain[0].weight, e4m3).T) < 1e-3
    assert error(converted(x), plain(x)) > 1e-2


def test_the_weight_gradient_comes_from_e5m2(device):
    _, converted = models(device)
    x, gradient = torch.randn(48, 64, device=device), torch.randn(48, 32, device=device)
    converted(x).backward(gradient)
    expected = rounded(gradient, torch.float8_e5m2).T @ rounded(x, torch.float8_e4m3fn)
    assert error(converted[0].weight.grad, expected) < 1e-3
