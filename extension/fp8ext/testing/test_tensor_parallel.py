"""Tensor and sequence parallelism, on real processes. Functions named on_rank_* run in them."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8ext
from fp8ext import Recipe
from fp8ext._native import compat
from fp8ext.testing import transfers
from fp8ext.testing.memory import saved_tensors
from fp8ext.testing.models import batch
from fp8ext.testing.parallel import (
    assert_close,
    assert_same_state,
    block,
    branches,
    converted_pair,
    mesh_of,
    placed,
    run_block,
    run_branches,
    step_exactly,
    whole,
)

TOO_OLD = compat.why_no_tensor_parallelism()
pytestmark = pytest.mark.skipif(bool(TOO_OLD), reason=str(TOO_OLD))


def assert_trains_as_one_rank(device, recipe, first, sequence, tokens, steps=1, **sizes):
    mesh, plan = mesh_of(device), {"sequence": sequence}
    model, alone = converted_pair(branches(device, **sizes), mesh, recipe, first, plan)
    for step in range(steps):
        found = run_branches(model, step, tokens, mesh, sequence=sequence)
        assert_close(found, run_branches(alone, step, tokens))
        step_exactly(model)
        step_exactly(alone)
    assert_same_state(model, alone)
    return model, alone


def on_rank_training(device, scaling):
    # Rounded to a power of two, a wrong scale would mostly give the same values.
    recipe = Recipe(scaling, history=4, power_of_two=scaling == "blockwise")
    tokens, width = ((2, 256), 256) if scaling == "blockwise" else ((3, 12), 64)
    steps = 3 if scaling == "delayed" else 1
    assert_trains_as_one_rank(device, recipe, "parallelize", False, (3, 7), steps, width=width)
    pair = assert_trains_as_one_rank(device, recipe, "convert", True, tokens, steps, width=width)
    with torch.no_grad():
        found = run_branches(pair[0].eval(), 4, (2, 6), mesh_of(device), sequence=True)
        assert_close(found, run_branches(pair[1].eval(), 4, (2, 6)))
    ours, theirs = (fp8ext.stats(model).layers for model in pair)
    assert [layer.backend for layer in ours] == [layer.backend for layer in theirs]
    assert all(layer.input and layer.weight and layer.gradient for layer in ours)


def test_training_equals_one_rank_s(few_ranks, scaling):
    few_ranks.run(on_rank_training, few_ranks.device, scaling)


def on_rank_awkward_shapes(device):
    mesh, recipe = mesh_of(device), Recipe("rowwise", power_of_two=False)
    assert_trains_as_one_rank(device, recipe, "convert", True, (2, 7), size=21, width=45)
    assert_trains_as_one_rank(device, Recipe(), "convert", True, (1, 6), size=21, width=45)
    # The ranks would share a block of tokens, and the last has fewer features.
    assert_trains_as_one_rank(device, Recipe("blockwise"), "convert", True, (2, 40), width=255)
    model = fp8ext.convert(branches(device), recipe).parallelize(mesh, sequence=True)
    assert run_branches(model, 0, (0, 4), mesh, sequence=True)["up.weight"].count_nonzero() == 0


def test_uneven_shards_and_split_blocks_of_tokens_are_right(few_ranks):
    few_ranks.run(on_rank_awkward_shapes, few_ranks.device)


def on_rank_precision_and_freezing(device):
    mesh, plan = mesh_of(device), {"sequence": True}
    for scaling, frozen in [("current", "both.q.weight"), ("rowwise", "down.weight")]:
        pair = converted_pair(branches(device), mesh, Recipe(scaling), "convert", plan)
        for model in pair:
            model.get_parameter(frozen).requires_grad_(False)
        with torch.autocast(device, torch.bfloat16):
            found = run_branches(pair[0], 0, (2, 8), mesh, sequence=True)
            assert_close(found, run_branches(pair[1], 0, (2, 8)), 2**-7)
        assert found["output 3"].dtype == torch.bfloat16
        assert frozen not in found


def test_autocast_and_frozen_weights(few_ranks):
    few_ranks.run(on_rank_precision_and_freezing, few_ranks.device)


def on_rank_traffic(device, scaling):
    """Return the all-reduces, and each all-gather's share of bfloat16's bytes, in a later step."""
    from torch.distributed.tensor.debug import CommDebugMode

    mesh, x = mesh_of(device), batch((1, 256, 256), device)
    model = fp8ext.convert(block(device, 256), Recipe(scaling)).parallelize(mesh)
    part = placed(x, mesh, 1).to_local().requires_grad_()
    if scaling == "delayed":
        model(part).sum().backward()
        fp8ext.step(model)
    with transfers() as seen, CommDebugMode() as all_calls:
        model(part).sum().backward()
    gathers = [sent for sent in seen if sent.name == "all_gather"]
    assert all(sent.dtype == torch.uint8 for sent in gathers)
    counts = {str(op): count for op, count in all_calls.get_comm_counts().items()}
    assert sum(count for op, count in counts.items() if "gather" in op) == len(gathers)
    assert sum(count for op, count in counts.items() if "scatter" in op) == 4
    return len(seen) - len(gathers), [sent.bytes / (2 * part.numel()) for sent in gathers]


@pytest.mark.parametrize(
    ("scaling", "all_reduces", "casts"),
    [
        ("current", 14, [1, 1, 1, 1]),
        ("delayed", 0, [1, 1, 1, 1]),
        ("rowwise", 11, [1, 1, 2, 1, 2, 1]),
        ("blockwise", 0, [1, 1, 2, 1, 2, 1]),
    ],
)
def test_a_block_gathers_only_fp8(start_ranks, scaling, all_reduces, casts):
    for reduced, shares in start_ranks(2, "cpu").run(on_rank_traffic, "cpu", scaling):
        assert reduced == all_reduces
        assert len(shares) == len(casts)
        assert all(0.5 <= share / count <= 0.51 for share, count in zip(shares, casts))


def on_rank_block(device):
    mesh, x = mesh_of(device), batch((2, 8, 32), device)
    for scaling in ("delayed", "rowwise"):
        model, alone = converted_pair(block(device), mesh, Recipe(scaling), "parallelize", {})
        found = run_block(model, x, mesh)
        # Here another order of sums may tip a rounding in the next layer.
        assert_close(found, run_block(alone, x), 0.02 if device == "cuda" else 1e-3)
        for reentrant in (False, True):
            wrapper = Checkpointed(model, reentrant)
            again = run_block(wrapper, x, mesh)
            assert all(map(torch.equal, found.values(), again.values()))
    twin = copy.deepcopy(model)
    assert all(map(torch.equal, found.values(), run_block(twin, x, mesh).values()))
    plain = block(device).parallelize(mesh)
    wanted = run_block(plain, x, mesh)
    assert all(map(torch.equal, run_block(fp8ext.revert(model), x, mesh).values(), wanted.values()))


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


def test_a_llama_block_with_checkpointing_copies_and_revert(few_ranks):
    few_ranks.run(on_rank_block, few_ranks.device)


def on_rank_fused(device):
    mesh, x = mesh_of(device), batch((2, 8, 64), device)
    for first in ("convert", "parallelize"):
        model, alone = converted_pair(block(device, 64), mesh, Recipe(), first, {}, fuse=True)
        assert fp8ext.stats(model).fused == fp8ext.stats(alone).fused
        bound = 0.02 if device == "cuda" else 1e-3
        assert_close(run_block(model, x, mesh), run_block(alone, x), bound)


def test_fused_norms_and_mlps(few_ranks):
    few_ranks.run(on_rank_fused, few_ranks.device)


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x.to_local() if hasattr(x, "to_local") else x, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def on_rank_other_readers(device, read):
    mesh, plan, seen = mesh_of(device), {"sequence": True}, []
    pair = converted_pair(branches(device), mesh, Recipe(), "convert", plan)
    for model in pair:
        model.both.k.register_forward_pre_hook(lambda _, args: seen.append(read(args[0].detach())))
    found = run_branches(pair[0], 0, (2, 8), mesh, sequence=True)
    assert_close(found, run_branches(pair[1], 0, (2, 8)))
    assert torch.equal(*map(whole, seen))


@pytest.mark.parametrize("read", [torch.neg, copy.deepcopy, saved_and_loaded])
def test_other_code_reads_the_exact_values_of_a_deferred_gather(few_ranks, read):
    few_ranks.run(on_rank_other_readers, few_ranks.device, read)


def on_rank_infinity(device):
    mesh = mesh_of(device)
    for scaling in ("current", "delayed", "rowwise"):
        model = fp8ext.convert(branches(device), Recipe(scaling)).parallelize(mesh, sequence=True)
        run_branches(model, 0, (2, 8), mesh, sequence=True)
        fp8ext.step(model)
        x = batch((2, 8, 32), device)
        x[0, 0, 0] = torch.inf
        assert model.up(placed(x, mesh, 1)).to_local()[0, 0].isnan().all()


def test_an_infinity_on_one_rank_reaches_all(few_ranks):
    few_ranks.run(on_rank_infinity, few_ranks.device)


def on_rank_empty_history(device):
    mesh, plan = mesh_of(device), {"sequence": True}
    pair = converted_pair(branches(device), mesh, Recipe("delayed"), "convert", plan)
    for step in range(2):
        found = run_branches(pair[0], step, (2, 8), mesh, sequence=True)
        assert_close(found, run_branches(pair[1], step, (2, 8)))
        for model in pair:
            step_exactly(model)
            model.up.fp8_state[:, 1:] = 0


def test_a_history_that_is_emptied_reduces_its_amaxes_again(few_ranks):
    few_ranks.run(on_rank_empty_history, few_ranks.device)


def on_rank_history_of_one(device):
    model, alone = (fp8ext.convert(branches(device), Recipe("delayed")) for _ in range(2))
    run_branches(alone, 1, (2, 8))
    step_exactly(alone)
    if dist.get_rank() == 0:
        model.load_state_dict(alone.state_dict())
    model.parallelize(mesh_of(device), sequence=True)
    found = run_branches(model, 0, (2, 8), mesh_of(device), sequence=True)
    assert_close(found, run_branches(alone, 0, (2, 8)))


def test_a_history_that_one_rank_loaded_reaches_the_others(few_ranks):
    few_ranks.run(on_rank_history_of_one, few_ranks.device)


def on_rank_weights(device, scaling):
    mesh, plan = mesh_of(device), {"sequence": True}
    orders = ["parallelize", "convert"][: 1 + (compat.RELEASE >= (2, 11))]
    for first in orders:
        source = branches(device, 160, 256)
        model, alone = converted_pair(
            copy.deepcopy(source), mesh, Recipe(scaling), first, plan, weights="fp8"
        )
        assert_same_state(model, alone)
        found = run_branches(model, 0, (2, 4), mesh, sequence=True)
        assert_close(found, run_branches(alone, 0, (2, 4)), 2e-6)
    other = branches(device, 160, 256)
    step_exactly(other)
    alone.load_state_dict(other.state_dict())
    model.load_state_dict(other.parallelize(mesh, sequence=True).state_dict())
    model.load_state_dict(model.state_dict())
    assert_same_state(model, alone)
    assert_same_state(fp8ext.revert(model), fp8ext.revert(alone))


@pytest.mark.parametrize("scaling", ["current", "rowwise", "blockwise"])
def test_fp8_weights_equal_one_rank_s(few_ranks, scaling):
    few_ranks.run(on_rank_weights, few_ranks.device, scaling)


def on_rank_errors(folder):
    from torch.distributed.tensor import parallel

    mesh, blocks = mesh_of("cpu"), Recipe("blockwise")
    split_blocks = "32 of the 64 output features .* splits its blocks of 128"
    for options in ({}, {"weights": "fp8"}):
        model = branches("cpu").parallelize(mesh, sequence=False)
        with pytest.raises(ValueError, match=split_blocks):
            fp8ext.convert(model, blocks, **options)
        assert not fp8ext.stats(model).layers
    with pytest.raises(ValueError, match=split_blocks):
        fp8ext.convert(branches("cpu"), blocks).parallelize(mesh, sequence=False)
    with mock.patch.object(compat, "RELEASE", (2, 5)):
        with pytest.raises(ValueError, match=r"needs PyTorch 2\.6"):
            fp8ext.convert(branches("cpu")).parallelize(mesh, sequence=False)
        with pytest.warns(UserWarning, match=r"needs PyTorch 2\.6"):
            fp8ext.convert(model)
        with pytest.raises(RuntimeError, match=r"needs PyTorch 2\.11.* Parallelize first"):
            fp8ext.convert(branches("cpu"), weights="fp8").parallelize(mesh, sequence=False)
    with pytest.raises(ValueError, match="1 features leave one of 2 ranks without any"):
        parallel.parallelize_module(fp8ext.Linear(8, 1), mesh, parallel.ColwiseParallel())
    with pytest.raises(ValueError, match="not split along one mesh dimension"):
        parallel.parallelize_module(fp8ext.Linear(8, 8), mesh, parallel.SequenceParallel())
    with pytest.raises(ValueError, match=r"fp8ext\.convert must be the same on all ranks"):
        fp8ext.convert(model, Recipe(margin=dist.get_rank()))
    with pytest.raises(TypeError, match=r"q is a DTensor.* q\.to_local\(\)"):
        fp8ext.attention(*[placed(torch.ones(1, 2, 4, 8), mesh, 1)] * 3)
    fp8ext.convert(model)
    with pytest.raises(TypeError, match="its input must be one on the same mesh"):
        model.up.forward(torch.ones(2, 32))
    fp8ext.convert(model, weights="fp8")
    with pytest.raises(ValueError, match="is sharded among ranks"):
        fp8ext.save_pretrained(model, folder)
    with pytest.raises(RuntimeError, match="stored as FP8 and split among ranks"):
        model.up.weight  # noqa: B018


def test_what_cannot_work_is_a_clear_error(start_ranks, tmp_path):
    start_ranks(2, "cpu").run(on_rank_errors, tmp_path)


def on_rank_saved_bytes():
    mesh = mesh_of("cpu")
    model = fp8ext.convert(branches("cpu", 64, 16)).parallelize(mesh, sequence=False)
    x = batch((4, 64, 64))
    with saved_tensors() as saved:
        model.both(x)
    kept = [tensor.data_ptr() for tensor in saved if tensor.numel() == x.numel()]
    assert len(kept) == 2
    assert len(set(kept)) == 1


def test_layers_share_the_cast_of_a_replicated_input(start_ranks):
    start_ranks(2, "cpu").run(on_rank_saved_bytes)


def two_by_two(device, scaling, all_gather, dtype=None):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = mesh_of(device, 2)
    model = branches(device, 33, 256).parallelize(mesh["tp"], sequence=True)
    fp8ext.convert(model, Recipe(scaling, history=4), all_gather=all_gather)
    return fully_shard(model, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(dtype)), mesh


def on_rank_two_by_two(device, scaling, all_gather):
    model, mesh = two_by_two(device, scaling, all_gather)
    alone = fp8ext.convert(branches(device, 33, 256), Recipe(scaling, history=4))
    own = mesh.get_local_rank("dp")
    for step in range(1 + (scaling == "delayed")):
        with transfers() as seen:
            found = run_branches(model, 2 * step + own, (2, 8), mesh["tp"], sequence=True)
        wanted = [run_branches(alone, 2 * step + rank, (2, 8)) for rank in range(2)][own]
        wanted.update({name: param.grad / 2 for name, param in alone.named_parameters()})
        assert_close(found, wanted)
        step_exactly(model)
        step_exactly(alone)
    assert_same_state(model, alone)
    return max(sent.bytes for sent in seen if sent.name == "all_gather")


def test_two_by_two_ranks_with_fsdp2_equal_one(four_ranks, scaling):
    plain = four_ranks.run(on_rank_two_by_two, four_ranks.device, scaling, False)
    if Recipe(scaling).has_one_scale:
        gathered = four_ranks.run(on_rank_two_by_two, four_ranks.device, scaling, True)
        assert gathered[0] < 0.3 * plain[0]


def on_rank_checkpoint(device, folder, action):
    """Return the outputs of the two steps after the checkpoint, and the amax histories."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    if dist.get_world_size() == 4:
        model, mesh = two_by_two(device, "delayed", True)
        mesh = mesh["tp"]
    else:
        mesh = mesh_of(device)
        model = fp8ext.convert(branches(device, 33, 256), Recipe("delayed", history=4))
        model.parallelize(mesh, sequence=True)
    optimizer = fp8ext.optim.AdamW(model.parameters(), 0.01)

    def train(step):
        found = run_branches(model, step, (2, 8), mesh, sequence=True)
        optimizer.step()
        optimizer.zero_grad()
        return found["output 0"].tolist(), model.down.fp8_state.tolist()

    if action == "save":
        train(0)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    getattr(dcp, action)(state, checkpoint_id=folder)
    if action == "load":
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    return [train(step) for step in (1, 2)]


def test_a_distributed_checkpoint_resumes(start_ranks, device_type, tmp_path):
    four, two = start_ranks(4, device_type), start_ranks(2, device_type)
    for ranks in (two, four):
        folder = tmp_path / str(ranks.size)
        unbroken = ranks.run(on_rank_checkpoint, device_type, folder, "save")
        assert ranks.run(on_rank_checkpoint, device_type, folder, "load") == unbroken
    assert two.run(on_rank_checkpoint, device_type, folder, "load")[0][0] == unbroken[0][0]


def on_rank_compiled(device, scaling, has_break):
    mesh = mesh_of(device)
    model = fp8ext.convert(branches(device), Recipe(scaling)).parallelize(mesh, sequence=True)
    with transfers() as in_eager:
        wanted = run_branches(model, 0, (2, 8), mesh, sequence=True)
    model.zero_grad()
    if has_break:  # so that one graph returns the deferred gather, and the next takes it
        model.both.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    torch._dynamo.reset()
    model.compile(backend="aot_eager", fullgraph=not has_break)
    with transfers() as seen:
        assert_close(run_branches(model, 0, (2, 8), mesh, sequence=True), wanted)
    assert sorted(seen, key=str) == sorted(in_eager, key=str)


@pytest.mark.parametrize(("scaling", "has_break"), [("delayed", True), ("rowwise", False)])
def test_a_compiled_model_equals_eager_mode(few_ranks, scaling, has_break):
    few_ranks.run(on_rank_compiled, few_ranks.device, scaling, has_break)
