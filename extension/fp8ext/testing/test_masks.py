"""Attention with segments, windows, a cached prefix, dropout and smoothed keys.

Functions named on_rank_* run on real processes.
"""

import math
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import fp8ext
from fp8ext._attention import flash, masks, tiles
from fp8ext._attention.ring import Ring, at_positions
from fp8ext._native import compat
from fp8ext.testing import assert_attention_matches
from fp8ext.testing.attention import reference, run
from fp8ext.testing.models import attention_inputs, batch

pytestmark = pytest.mark.usefixtures("without_tf32")


def rows(*runs):
    """Return segments from each row's pairs of a segment and its length."""
    return torch.tensor([[n for n, length in row for _ in range(length)] for row in runs])


PADDED = rows([(-1, 13), (0, 35)], [(0, 41), (-1, 7)])
PACKED = rows([(0, 5), (1, 1), (2, 30), (-1, 12)], [(7, 22), (3, 26)])
SCATTERED = rows([(0, 9), (-1, 4), (0, 6), (1, 20), (0, 9)], [(-1, 48)])
MASKS = {
    "padded": {"segments": PADDED},
    "packed": {"segments": PACKED, "causal": True},
    "scattered": {"segments": SCATTERED, "causal": True},
    "window": {"window": 7, "causal": True},
    "two-sided": {"window": 19},
    "packed-window": {"segments": PACKED, "window": 9, "causal": True, "smooth_keys": True},
    "packed-two-sided": {"segments": PACKED, "window": 14},
    "scattered-window": {"segments": SCATTERED, "window": 12},
    "causal": {"causal": True, "smooth_keys": True},
}


def inputs(device, dtype=torch.bfloat16, queries=48):
    q, k, v, grad = attention_inputs(device, dtype, key_heads=2, length=48)
    return [q[:, :, -queries:], k, v, grad[:, :, -queries:]]


@pytest.mark.parametrize("mask", MASKS)
def test_masks_match_float64_also_after_a_prefix(kernel, mask):
    for dtype, queries in [(torch.float32, 48), *((torch.bfloat16, n) for n in (48, 20, 1))]:
        results = assert_attention_matches(*inputs(kernel, dtype, queries), **MASKS[mask])
        assert all(x.dtype == dtype and x.is_contiguous() for x in results)


def test_cross_attention_takes_a_pair_of_segments(kernel):
    q, k, v, grad = inputs(kernel)
    of_keys = rows([(2, 11), (0, 9)], [(-1, 20)])
    out, *_ = assert_attention_matches(
        q, k[:, :, :20], v[:, :, :20], grad, segments=(PACKED.to(kernel), of_keys.int())
    )
    assert out[0, :, :5].all()
    assert not out[0, :, 5].any()  # whose segment has no keys


def test_the_plan_holds_each_visible_pair_once_and_bands_are_true():
    choose = random.Random(0)
    for _ in range(150):
        size, layout = choose.choice([1, 2, 3]), choose.choice(["contiguous", "balanced"])
        length, causal = 2 * choose.randint(1, 4), choose.random() < 0.5
        queries, window = choose.randrange(2, length + 1, 2), choose.choice([None, 1, 3, 7])
        ids = [choose.randint(-1, 2) for _ in range(length * size)]
        segments = torch.tensor([ids, sorted(ids)])
        reach, found = masks.Reach.of(causal, window), torch.zeros(2, len(ids), len(ids))
        behind = torch.arange(len(ids))[:, None] - torch.arange(len(ids))
        near = (behind <= reach.behind) & (-behind <= reach.ahead)
        ring, start = Ring(None, 0, size), (length - queries) * size
        asking, offered = (
            [masks.Side.of(x, at_positions(segments, x)) for x in pieces]
            for pieces in (
                [ring.pieces(rank, queries, layout, start) for rank in range(size)],
                [ring.pieces(rank, length, layout) for rank in range(size)],
            )
        )
        groups = [group for a in asking for b in offered for group in masks.plan(2, a, b, reach)]
        for span in (span for group in groups for span in group):
            at = torch.tensor(span.queries.positions)[:, None], torch.tensor(span.keys.positions)
            seen = near[at]
            assert seen.any(0).all()
            assert seen.any(1).all()
            for row in span.rows:
                found[row][at] += seen
            if span.band:
                left, right = (99 if side == -1 else side for side in span.band)
                shift = seen.shape[1] - seen.shape[0]
                assert torch.equal(
                    torch.ones_like(seen).tril(shift + right).triu(shift - left), seen
                )
        wanted = near & (segments[:, :, None] == segments[:, None]) & (segments[:, None] >= 0)
        assert torch.equal(found[:, start:], wanted[:, start:].float())


@pytest.mark.parametrize("smooth_keys", [False, True])
def test_padding_changes_nothing(kernel, smooth_keys):
    options = {"segments": PADDED, "causal": True, "smooth_keys": smooth_keys}
    padding = (PADDED < 0)[:, None, :, None].to(kernel)
    wanted = run(*inputs(kernel), **options)
    assert not any(x.masked_select(padding).any() for x in wanted)
    for filler in (math.nan, math.inf, 1e30):
        found = run(*(x.masked_fill(padding, filler) for x in inputs(kernel)), **options)
        assert all(map(torch.equal, found, wanted))


def test_an_overflow_beside_padding_is_not_hidden(kernel):
    q, k, v, grad = inputs(kernel)
    k[0, 0, 20, 0] = math.inf
    assert all(x.isnan().all() for x in run(q, k, v, grad, segments=PADDED, smooth_keys=True))


def test_segments_may_be_overwritten_before_backward(device_type):
    *leaves, grad = inputs(device_type)
    segments = PACKED.clone()
    out = fp8ext.attention(*(x.requires_grad_() for x in leaves), segments=segments)
    segments.zero_()
    wanted = run(*leaves, grad, segments=PACKED)[1:]
    assert all(map(torch.equal, torch.autograd.grad(out, leaves, grad), wanted))


def test_masked_blocks_are_skipped(monkeypatch):
    def scores(**options):
        with mock.patch.object(torch, "bmm", wraps=torch.bmm) as bmm:
            run(*[batch((1, 1, 512, 8), "cpu")] * 4, **options)
        return sum(a.numel() * b.shape[2] for (a, b), _ in bmm.call_args_list)

    monkeypatch.setattr(flash, "can_fuse", lambda *_: False)
    monkeypatch.setitem(tiles._TILE_ROWS, "cpu", 16)
    positions, whole = torch.arange(512)[None], scores()
    assert scores(segments=positions >> 6) == scores(segments=positions % 8) == whole / 8
    assert scores(segments=(positions < 256).long() - 1) == whole / 4
    assert scores(causal=True, window=49) <= whole * (49 + 15) / 512


@pytest.mark.parametrize("device_type", ["cuda"], indirect=True)
@pytest.mark.skipif(not compat.HAS_VARLEN_ATTENTION, reason="fusing masks needs PyTorch 2.8")
def test_a_gpu_runs_a_masked_batch_in_one_fused_call(device_type):
    for mask in ("padded", "packed", "scattered", "window", "two-sided", "packed-window"):
        for queries in (48, 20):
            real = flash.BandKernel.forward
            counted = mock.patch.object(
                flash.BandKernel, "forward", autospec=True, side_effect=real
            )
            with counted as fused, mock.patch.object(tiles, "forward") as tiled:
                run(*inputs(device_type, queries=queries), dropout=0.1, **MASKS[mask])
            assert (fused.call_count, tiled.call_count) == (1, 0)


@pytest.mark.parametrize("device_type", ["cuda"], indirect=True)
def test_a_graph_takes_a_window_but_no_mask_from_the_host(device_type):
    q, k, v, _ = inputs(device_type)
    options = {"window": 7, "causal": True, "smooth_keys": True}
    fp8ext.attention(q, k, v, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fp8ext.attention(q, k, v, **options)
        for planned in ({"segments": PACKED}, {"dropout": 0.1}):
            with pytest.raises(RuntimeError, match="outside the capture"):
                fp8ext.attention(q, k, v, **planned)
    q.neg_()
    graph.replay()
    assert torch.equal(out, fp8ext.attention(q, k, v, **options))


def dropped(device, dtype, seed=0, group=None, layout="contiguous", **options):
    """Return dropout's factors and where they show, by attending evenly to an identity."""
    q, k = (torch.zeros(2, heads, 48, 48, device=device, dtype=dtype) for heads in (4, 2))
    v = k + torch.eye(48).to(k)
    q, k, v = (fp8ext.sequence_slice(x, group, layout=layout) for x in (q, k, v))
    options.update(group=group, layout=layout)
    even = fp8ext.attention(q, k, v, **options).cpu()
    torch.manual_seed(seed)
    return (fp8ext.attention(q, k, v, dropout=0.25, **options).cpu() > 0) / 0.75, even > 0


def wide_inputs(device, dtype):
    return [x.repeat(1, 1, 1, 3) for x in inputs(device, dtype)]


def assert_within(results, wanted, allowed):
    for found, expected, bound in zip(results, wanted, allowed):
        assert ((found.cpu() - expected).abs() <= bound).all()


@pytest.mark.parametrize("mask", ["padded", "packed", "window", "scattered-window", "causal"])
def test_backward_drops_what_forward_dropped(kernel, mask):
    factors, seen = dropped(kernel, torch.bfloat16, **MASKS[mask])
    assert abs((factors[seen] == 0).float().mean() - 0.25) < 4 * (0.1875 / seen.sum()) ** 0.5
    tensors = wide_inputs(kernel, torch.bfloat16)
    torch.manual_seed(0)
    results = run(*tensors, dropout=0.25, **MASKS[mask])
    assert_within(results, *reference(*tensors, factors=factors.double(), **MASKS[mask]))


def test_dropout_is_independent_between_seeds_rows_heads_and_tokens(kernel):
    first, second = (dropped(kernel, torch.bfloat16, seed)[0] == 0 for seed in (0, 1))
    others = [second, first.transpose(2, 3), *(first.roll(1, axis) for axis in range(4))]
    for other in others:
        assert abs((first & other).float().mean() - 1 / 16) < 0.012


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpointing(kernel, reentrant):
    def twice(q, k, v):
        out = fp8ext.attention(q, k, v, dropout=0.5, segments=PACKED)
        return out - fp8ext.attention(q, k, v, dropout=0.5, segments=PACKED)

    def results(function):
        *leaves, grad = (x.clone().requires_grad_() for x in inputs(kernel))
        torch.manual_seed(3)
        out = function(*leaves)
        out.backward(grad)
        return [out, *(x.grad for x in leaves), torch.rand(4, device=kernel)]

    wanted = results(twice)
    assert wanted[0].any()
    found = results(lambda *qkv: checkpoint(twice, *qkv, use_reentrant=reentrant))
    assert all(map(torch.equal, found, wanted))


@pytest.mark.parametrize("channels", [4, 64])
def test_smoothed_keys_lose_nothing_to_an_offset(device_type, channels):
    def error(offset, smooth_keys):
        q, k, v = torch.randn(3, 1, 2, 128, 64, generator=torch.Generator().manual_seed(0))
        k[..., :channels] += offset
        exact = (q.double() @ k.double().transpose(2, 3) / 8).softmax(3) @ v.double()
        out = fp8ext.attention(*(x.to(device_type) for x in (q, k, v)), smooth_keys=smooth_keys)
        return (out.cpu() - exact).norm() / exact.norm()

    assert error(100, True) <= 1.5 * error(0, False)
    assert error(100, False) > 5 * error(0, False)


@pytest.mark.skipif(not compat.CAN_COMPILE, reason="compiling needs PyTorch 2.4")
def test_masks_and_dropout_compile_and_transform(device_type):
    def attend(q, k, v, segments):
        return fp8ext.attention(q, k, v, segments=segments, window=9, dropout=0.2, smooth_keys=True)

    *leaves, grad = (x.clone().requires_grad_() for x in inputs(device_type))
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for segments in (PACKED.to(device_type), PADDED.to(device_type)):
        results = []
        for function in (attend, compiled):
            torch.manual_seed(0)
            out = function(*leaves, segments)
            results.append([out, *torch.autograd.grad(out, leaves, grad)])
        assert all(map(torch.equal, *results))
    torch.manual_seed(0)
    out, pullback = torch.func.vjp(lambda *qkv: attend(*qkv, segments), *leaves)
    assert all(map(torch.equal, [out, *pullback(grad)], results[0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 0}, "must be positive"),
        ({"window": 2.5}, "window must be a number of tokens"),
        ({"window": 2, "q": torch.ones(1, 2, 9, 16)}, "a window needs at least as many keys"),
        ({"dropout": 1.0}, "at least 0 and below 1"),
        ({"dropout": math.nan}, "at least 0 and below 1"),
        ({"dropout": None}, "dropout must be a float"),
        ({"smooth_keys": 1}, "smooth_keys must be True or False"),
        ({"segments": [[0] * 8]}, "segments must be a torch.Tensor"),
        ({"segments": torch.ones(1, 8).bool()}, r"pass mask.long\(\) - 1"),
        ({"segments": torch.ones(8).long()}, r"\(batch, keys\), which is \(1, 8\)"),
        ({"segments": (torch.ones(1, 8).long(),) * 2, "causal": True}, "for cross-attention"),
        ({"segments": torch.ones(1, 8).long(), "q": torch.ones(1, 2, 9, 16)}, "as a pair"),
    ],
)
def test_bad_masks(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp8ext.attention(**{**dict.fromkeys("qkv", torch.ones(1, 2, 8, 16)), **change})


def on_rank_masks(device, layout):
    ring = {"group": dist.group.WORLD, "layout": layout}
    dtype = torch.float32 if device == "cpu" else torch.bfloat16  # which a GPU fuses
    for name in MASKS if dist.get_world_size() < 4 else ("packed", "packed-window", "two-sided"):
        for queries in (48, 16):
            assert_attention_matches(*inputs(device, dtype, queries), **MASKS[name], **ring)
    q, k, v, grad = inputs(device)
    assert_attention_matches(q, k, v, grad, segments=(PACKED, SCATTERED), **ring)
    padding = (PADDED < 0)[:, None, :, None].to(device)
    spoiled = (x.masked_fill(padding, math.nan) for x in (q, k + 100, v, grad))
    assert_attention_matches(*spoiled, segments=PADDED, smooth_keys=True, **ring)


@pytest.mark.parametrize("layout", ["contiguous", "balanced"])
def test_masks_in_a_ring_match_one_rank(ranks, layout):
    ranks.run(on_rank_masks, ranks.device, layout)


def on_rank_dropout(device):
    def own(x, dim=-2):
        return fp8ext.sequence_slice(x, group, layout="balanced", dim=dim)

    group, whole = dist.group.WORLD, {"segments": PACKED, "causal": True, "window": 20}
    options = {**whole, "segments": own(PACKED, 1), "group": group, "layout": "balanced"}
    seed = dist.get_rank()  # ranks need not agree on it
    factors, seen = dropped(device, torch.bfloat16, seed, **options)
    assert abs((factors[seen] == 0).float().mean() - 0.25) < 4 * (0.1875 / seen.sum()) ** 0.5
    everyone = torch.zeros(2, 4, 48, 48)
    everyone[:, :, own(torch.arange(48), 0)] = factors
    everyone = Ring.of(group).sum(everyone.to(device)).cpu().double()
    tensors = wide_inputs(device, torch.bfloat16)
    torch.manual_seed(seed)
    results = run(*map(own, tensors), dropout=0.25, **options)
    wanted, allowed = reference(*tensors, factors=everyone, **whole)
    assert_within(results, map(own, wanted), map(own, allowed))


def test_dropout_in_a_ring(ranks):
    ranks.run(on_rank_dropout, ranks.device)


def on_rank_mismatch(device):
    arguments = dict(zip("qkv", inputs(device)), group=dist.group.WORLD)
    changes = {
        "the keys' segments": {"segments": PACKED},
        "window=3": {"window": 3},
        "dropout=0.5": {"dropout": 0.5},
        "smooth_keys=True": {"smooth_keys": True},
        "bad arguments": {"segments": PACKED[:, :5]},
    }
    for words, change in changes.items():
        with pytest.raises(ValueError, match=f"rank 1 has {words}"):
            fp8ext.attention(**arguments, **(change if dist.get_rank() == 1 else {}))


def test_ranks_must_agree_on_the_kind_of_mask(several_ranks):
    several_ranks.run(on_rank_mismatch, several_ranks.device)
