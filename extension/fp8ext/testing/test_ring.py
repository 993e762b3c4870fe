"""Context parallelism, on real processes. Functions named on_rank_* run in them."""

import pytest
import torch
import torch.distributed as dist

import fp8ext
from fp8ext._attention import calls
from fp8ext.testing import assert_attention_matches, transfers
from fp8ext.testing.models import attention_inputs, swapped_formats


def on_rank_match(device, dtype, format, causal, layout):
    tensors = attention_inputs(device, dtype, key_heads=2, length=48)
    tensors[1][0, 0, -1] *= 3  # only one rank sees the amax
    tensors[3][1, 1, 0] *= 3
    recipe = fp8ext.Recipe(format=format)
    assert_attention_matches(
        *tensors, causal=causal, recipe=recipe, group=dist.group.WORLD, layout=layout
    )


@pytest.mark.parametrize("format", ["hybrid", "e4m3"])
@pytest.mark.parametrize("layout", ["contiguous", "balanced"])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_a_ring_matches_one_rank(ranks, format, causal, layout):
    for dtype in (torch.float32, torch.bfloat16):
        ranks.run(on_rank_match, ranks.device, dtype, format, causal, layout)


def on_rank_swap(device, swap):
    with swapped_formats(swap, only_in_a_ring=True):
        with pytest.raises(AssertionError, match="differ from its slice"):
            on_rank_match(device, torch.float32, "hybrid", True, "contiguous")
        on_rank_match(device, torch.float32, "e4m3", True, "contiguous")  # which cannot show it


@pytest.mark.parametrize("swap", ["both", "operands", "gradient"])
def test_the_check_fails_if_a_ring_mixes_the_formats_up(several_ranks, swap):
    several_ranks.run(on_rank_swap, several_ranks.device, swap)


def on_rank_trace(device, layout):
    """Return what is sent, and for each block its scores and the sends begun until then."""
    group = dist.group.WORLD
    whole = attention_inputs(device, key_heads=2, length=48)
    *leaves, grad = (fp8ext.sequence_slice(x, group, layout=layout) for x in whole)
    blocks, real = [], calls.SpanCall.forward

    def forward(call):
        block = call._block
        scores = block.q.shape[2] * block.k.shape[2] / (1 + block.span.is_triangle)
        blocks.append((scores, sum(transfer.name == "send" for transfer in seen)))
        return real(call)

    with pytest.MonkeyPatch.context() as patch, transfers() as seen:
        patch.setattr(calls.SpanCall, "forward", forward)
        leaves = [x.requires_grad_() for x in leaves]
        out = fp8ext.attention(*leaves, causal=True, group=group, layout=layout)
        in_forward = len(seen)
        out.backward(grad)
    return seen[:in_forward], seen[in_forward:], blocks, 2 * leaves[1].numel()


def test_k_and_v_go_round_as_fp8_while_a_block_is_computed(several_ranks):
    size = several_ranks.size
    traces = several_ranks.run(on_rank_trace, several_ranks.device, "balanced")
    for forward, backward, blocks, elements in traces:
        hop = ("send", torch.uint8, elements, size)
        assert forward[0].name == backward[0].name == "all_reduce"
        assert forward[1:] == [hop] * (size - 1)
        assert [call for call in backward if call.dtype == torch.uint8] == [hop] * (size - 1)
        assert [begun for _, begun in blocks] == [*range(1, size), size - 1]


def test_the_balanced_layout_evens_out_the_work(several_ranks):
    def work(layout):
        traces = several_ranks.run(on_rank_trace, several_ranks.device, layout)
        return [sum(scores for scores, _ in blocks) for _, _, blocks, _ in traces]

    balanced, contiguous = work("balanced"), work("contiguous")
    assert set(balanced) == {48 * 48 / 2 / several_ranks.size}
    assert contiguous[-1] == (2 * several_ranks.size - 1) * contiguous[0]


def on_rank_subgroups(device):
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    own = dist.get_rank() % 2
    tensors = [x * (1 + own) for x in attention_inputs(device, length=20)]
    with transfers() as seen:
        assert_attention_matches(*tensors, causal=True, group=groups[own], layout="balanced")
    assert {transfer.ranks for transfer in seen} == {2}
    with pytest.raises(ValueError, match="not a member"):
        fp8ext.attention(*tensors[:3], group=groups[1 - own])


def test_two_rings_side_by_side(four_ranks):
    four_ranks.run(on_rank_subgroups, four_ranks.device)


def on_rank_overflow(device):
    leaves = [x.requires_grad_() for x in attention_inputs(device)[:3]]
    if dist.get_rank() == 1:
        leaves[2].data[0, 0, 0, 0] = float("nan")
    return bool(fp8ext.attention(*leaves, causal=True, group=dist.group.WORLD).isnan().all())


def test_one_ranks_overflow_shows_on_all(several_ranks):
    assert all(several_ranks.run(on_rank_overflow, several_ranks.device))


def on_rank_mismatch(device, fault):
    arguments = dict(zip("qkv", attention_inputs(device, length=8)))
    if dist.get_rank() == 1:
        arguments |= {
            "length": dict(zip("qkv", attention_inputs(device, length=12))),
            "recipe": {"recipe": fp8ext.Recipe(format="e4m3")},
            "causal": {"causal": True},
            "layout": {"layout": "balanced"},
            "gradients": {"q": arguments["q"].clone().requires_grad_()},
            "invalid": {"k": arguments["k"][0]},
        }[fault]
    with pytest.raises(ValueError, match="must be the same on all ranks") as caught:
        fp8ext.attention(**arguments, group=dist.group.WORLD)
    on_rank_match(device, torch.float32, "hybrid", True, "contiguous")  # the group still works
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("length", "rank 1 has q of shape (2, 4, 12, 16)"),
        ("recipe", "rank 0 has gradient_format='e5m2', and rank 1 has gradient_format='e4m3'"),
        ("causal", "rank 1 has causal=True"),
        ("layout", "rank 1 has layout='balanced'"),
        ("gradients", "rank 1 has a backward pass to come"),
        ("invalid", "rank 1 has bad arguments (k must be (batch, heads, seq, dim)"),
    ],
)
def test_a_mismatch_is_an_error_on_every_rank(several_ranks, fault, words):
    (message,) = set(several_ranks.run(on_rank_mismatch, several_ranks.device, fault))
    assert words in message


def on_rank_odd_lengths(device):
    q, k, v, _ = attention_inputs(device, length=7)
    with pytest.raises(ValueError, match=r"needs a length that is a multiple of \d, not 7"):
        fp8ext.sequence_slice(q, dist.group.WORLD)
    with pytest.raises(ValueError, match="two equal halves"):
        fp8ext.attention(q, k, v, causal=True, group=dist.group.WORLD, layout="balanced")


def test_lengths_that_cannot_be_shared_out(several_ranks):
    several_ranks.run(on_rank_odd_lengths, several_ranks.device)
