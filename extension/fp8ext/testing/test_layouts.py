"""Sizes, strides, transposes and threads."""

import pytest
import torch

import fp8ext
from fp8ext.testing import assert_dequantize_matches, assert_quantize_matches, digest, mixed_values

VIEWS = {
    "transposed": lambda x: x.t(),
    "every other column": lambda x: x[:, ::2],
    "misaligned": lambda x: x.flatten()[1:],
    "misaligned matrix": lambda x: x.flatten()[1 : 1 + 128 * 128].view(128, 128),
    "stride 0": lambda x: x[3, 4].expand(70, 90),
    "repeated row": lambda x: x[3].expand(5, -1),
    "window": lambda x: x[5:100, 7:120],
    "permuted": lambda x: x.view(10, 13, -1).permute(2, 0, 1),
    "one column": lambda x: x[:, 3:4],
    "scalar": lambda x: x[2, 2],
}


def test_odd_sizes(device, dtype):
    for count in [*range(70), 127, 128, 129, 255, 257, 4095, 8193, 32767, 32769, 100003]:
        x = mixed_values([count], dtype, seed=count).to(device)
        q = assert_quantize_matches(x, "e4m3")
        assert fp8ext.amax(x).item() == q.amax.item()
        assert_dequantize_matches(q, dtype)
        assert_quantize_matches(x, "e5m2", scale=100.0)


def test_the_largest_element_is_found_anywhere(device, dtype):
    clean = mixed_values([517, 259], dtype).to(device)
    for position in (0, 255, 32767, 32768, 70001, clean.numel() - 260, clean.numel() - 1):
        x = clean.clone()
        x.view(-1)[position] = -512
        found = [fp8ext.quantize(x, scale=1.0, transpose=t).amax.item() for t in (False, True)]
        assert [fp8ext.amax(x).item(), *found] == [512] * 3


def test_cast_with_transpose(device, dtype, format, record_property):
    shapes = [(0, 5), (5, 0), (1, 1), (1, 300), (300, 1), (17, 33), (64, 64), (65, 127)]
    results = []
    for shape in [*shapes, (128, 256), (272, 136), (257, 515)]:
        x = mixed_values(shape, dtype).to(device)
        results.append(assert_quantize_matches(x, format, transpose=True).transposed())
        assert_quantize_matches(x, format, scale=7.0, transpose=True)
        assert torch.equal(fp8ext.quantize(x, format).transposed().codes, results[-1].codes)
    record_property(f"digest:transpose-{dtype}-{format}", digest(*results))


def test_any_strides(device, dtype):
    x = mixed_values([130, 150], dtype).to(device)
    for name, view in VIEWS.items():
        q = assert_quantize_matches(view(x), "e4m3")
        assert fp8ext.amax(view(x)).item() == q.amax.item(), name
        if q.codes.dim() == 2:
            assert_quantize_matches(view(x), "e5m2", scale=3.0, transpose=True)


def test_fp8_data_with_any_strides(device):
    whole = fp8ext.quantize(mixed_values([130, 150], torch.float32).to(device))
    for name, view in VIEWS.items():
        q = fp8ext.QuantizedTensor(view(whole.codes), whole.scale, whole.scale_inv, "e4m3")
        assert_dequantize_matches(q, torch.bfloat16)
        if q.codes.dim() == 2:
            assert torch.equal(q.transposed().codes, q.codes.t()), name


def test_the_gradient_of_a_sum(device):
    x = torch.ones(33, 65, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(x.sum(), x)
    assert gradient.stride() == (0, 0)
    assert_quantize_matches(gradient, "e5m2", transpose=True)


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_change_nothing(device, threads, record_property):
    x = mixed_values([700, 901], torch.bfloat16).to(device)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        q = assert_quantize_matches(x, "e4m3", transpose=True)
        assert_dequantize_matches(assert_quantize_matches(x, "e4m3"), torch.float32)
    finally:
        torch.set_num_threads(before)
    record_property("digest:threads", digest(q))
