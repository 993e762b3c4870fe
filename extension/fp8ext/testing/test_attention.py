"""Attention on one rank."""

import math
from unittest import mock

import pytest
import torch

import fp8ext
from fp8ext._attention import flash
from fp8ext._attention.passes import AttentionPasses
from fp8ext._gemm import backends
from fp8ext._native import compat
from fp8ext.testing import assert_attention_matches, digest
from fp8ext.testing.memory import peak_bytes, saved_tensors
from fp8ext.testing.models import attention_inputs, batch, swapped_formats

pytestmark = pytest.mark.usefixtures("without_tf32")
FORMATS = pytest.mark.parametrize("format", ["hybrid", "e4m3"])
CAUSAL = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


@FORMATS
@CAUSAL
@pytest.mark.parametrize("key_heads", [4, 2, 1])
def test_it_matches_float64(kernel, dtype, format, causal, key_heads):
    tensors = attention_inputs(kernel, dtype, key_heads=key_heads, length=70)
    results = assert_attention_matches(*tensors, causal=causal, recipe=fp8ext.Recipe(format=format))
    assert all(x.dtype == dtype and x.is_contiguous() for x in results)


@CAUSAL
def test_the_bfloat16_kernels_where_they_are_only_emulated(monkeypatch, causal):
    if not compat.has_fused_attention(torch.device("cpu")):
        pytest.skip(f"PyTorch {torch.__version__} has no flash attention here")
    monkeypatch.setattr(backends, "allows_bfloat16", lambda _: True)
    with mock.patch.object(flash, "backward", wraps=flash.backward) as backward:
        assert_attention_matches(*attention_inputs("cpu", torch.bfloat16), causal=causal)
    assert backward.call_args[0][0].q.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "value_dim"),
    [(1, 1, 1, 1), (1, 45, 16, 16), (33, 7, 5, 5), (9, 9, 8, 24), (0, 5, 8, 8), (5, 0, 8, 8)],
)
def test_any_shape(kernel, queries, keys, dim, value_dim):
    sizes = [(6, queries, dim), (2, keys, dim), (2, keys, value_dim), (6, queries, value_dim)]
    tensors = [batch((2, *size), kernel, seed) * 3 for seed, size in enumerate(sizes)]
    assert_attention_matches(*tensors, scale=0.7)


def test_more_key_heads_than_a_side_of_a_grid_holds(device_type):
    tensors = [batch((8193, 8, 2, 8), device_type, seed, torch.bfloat16) for seed in range(4)]
    assert_attention_matches(*tensors, causal=True)


def test_heads_that_are_views_and_the_gradient_of_a_sum(kernel):
    packed = batch((2, 20, 3, 4, 8), kernel) * 3
    q, k, v = packed.permute(2, 0, 3, 1, 4)
    assert_attention_matches(q, k, v, packed.new_ones(()).expand(q.shape), causal=True)


def test_every_recipe_casts_with_current_scaling(device_type, scaling):
    recipe = fp8ext.Recipe(scaling, margin=2)
    assert_attention_matches(*attention_inputs(device_type), recipe=recipe)


@pytest.mark.parametrize("swap", ["both", "operands", "gradient"])
def test_the_check_fails_if_the_backward_pass_mixes_the_formats_up(device_type, swap):
    with swapped_formats(swap), pytest.raises(AssertionError, match="values of dQ differ"):
        assert_attention_matches(*attention_inputs(device_type), causal=True)


def test_it_saves_fp8(device_type, record_property):
    q, k, v, _ = (x.requires_grad_() for x in attention_inputs(device_type, key_heads=2))
    with saved_tensors() as saved:
        out = fp8ext.attention(q, k, v)
    kept, lse, scales_inv, *data = saved
    assert (kept.data_ptr(), lse.shape) == (out.data_ptr(), q.shape[:3])
    for tensor, scale_inv, x in zip(data, scales_inv, (q, k, v)):
        wanted = fp8ext.quantize(x, "e4m3")
        assert torch.equal(tensor, wanted.codes)
        assert scale_inv == wanted.scale_inv
    record_property("digest:attention", digest(scales_inv, *data))


@CAUSAL
def test_memory_is_linear_in_the_length(kernel, causal):
    # Until its blocks fill the GPU, flash attention splits the keys, with an output for each split.
    fused = kernel == "cuda" and flash.can_fuse(torch.device(kernel), torch.bfloat16, 16, 16)
    heads = torch.cuda.get_device_properties(0).multi_processor_count // 6 if fused else 1

    def peak(length):
        dtype = torch.bfloat16 if kernel == "cuda" else torch.float32
        tensors = attention_inputs(kernel, dtype, length=length)
        *leaves, grad = (x[:1, :1].repeat(1, heads, 1, 1) for x in tensors)
        leaves = [x.requires_grad_() for x in leaves]
        return peak_bytes(lambda: fp8ext.attention(*leaves, causal=causal).backward(grad), kernel)

    short, long = peak(768), peak(4 * 768)  # below that, torch's own tiles still grow
    assert 4 * 768 * 16 < short < long <= 4 * short  # all the scores would take 16 times as much


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("which", range(4))
def test_an_overflow_is_not_hidden(kernel, bad, which):
    tensors = attention_inputs(kernel)
    tensors[which][1, 0, 3, 2] = bad
    leaves = [x.requires_grad_() for x in tensors[:3]]
    out = fp8ext.attention(*leaves, causal=True)
    assert bool(out.isnan().all()) == (which < 3)
    assert all(x.isnan().all() for x in torch.autograd.grad(out, leaves, tensors[3]))


def test_zeros_give_zeros(kernel):
    results = assert_attention_matches(*(x * 0 for x in attention_inputs(kernel)))
    assert not any(x.any() for x in results)


def test_under_autocast(kernel):
    q, k, v, grad = attention_inputs(kernel)
    leaves = [x.requires_grad_() for x in (q, k, v.bfloat16())]
    with torch.autocast(kernel, dtype=torch.bfloat16):
        out = fp8ext.attention(*leaves)
    gradients = torch.autograd.grad(out, leaves, grad.bfloat16())
    assert [x.dtype for x in gradients] == [torch.float32, torch.float32, torch.bfloat16]
    assert out.dtype == torch.bfloat16
    with torch.autocast(kernel, dtype=torch.bfloat16):
        assert_attention_matches(*attention_inputs(kernel, torch.bfloat16), causal=True)


@pytest.mark.skipif(not compat.CAN_COMPILE, reason="compiling needs PyTorch 2.4")
def test_compiled_it_gives_the_same_bits(device_type):
    def run(function):
        *leaves, grad = attention_inputs(device_type, key_heads=2)
        out = function(*(x.requires_grad_() for x in leaves), causal=True)
        return [out, *torch.autograd.grad(out, leaves, grad)]

    compiled = torch.compile(fp8ext.attention, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, run(compiled), run(fp8ext.attention)))
    leaves = [x.requires_grad_() for x in attention_inputs(device_type)[:3]]
    settings = AttentionPasses(True, 0.25, torch.float32, "e5m2", 0, False, None, 0.0, False)[:9]
    torch.library.opcheck(torch.ops.fp8ext.attention, (*leaves, None, None, None, *settings))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(4, 8, 16)}, r"q must be \(batch, heads, seq, dim\)"),
        ({"k": [1.0]}, "k must be a torch.Tensor"),
        ({"v": torch.ones(1, 2, 8, 16).double()}, "v must be float32"),
        ({"v": torch.ones(1, 2, 8, 16).half()}, "Cast them, or use torch.autocast"),
        ({"v": torch.ones(1, 2, 9, 16)}, "do not fit"),
        ({"q": torch.ones(1, 3, 8, 16)}, "3 query heads cannot share 2"),
        ({"q": torch.ones(1, 2, 9, 16), "causal": True}, "as many keys as queries"),
        ({"causal": "yes"}, "causal must be True or False"),
        ({"scale": math.nan}, "scale must be positive"),
        ({"layout": "zigzag"}, "'contiguous' or 'balanced'"),
        ({"recipe": "hybrid"}, "must be an fp8ext.Recipe"),
        ({"group": "world"}, "init_process_group"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        fp8ext.attention(**{**dict.fromkeys("qkv", torch.ones(1, 2, 8, 16)), **change})
