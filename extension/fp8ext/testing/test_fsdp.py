"""FSDP2, on real processes. Functions named on_rank_* run in them."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8ext
from fp8ext._native import compat
from fp8ext.testing import assert_sharded_matches, transfers
from fp8ext.testing.memory import saved_tensors
from fp8ext.testing.models import GatedBlock, batch, filled, rank_loss
from fp8ext.testing.sharding import full_state

TOO_OLD = compat.why_no_fp8_gather()
pytestmark = pytest.mark.skipif(bool(TOO_OLD), reason=str(TOO_OLD))
GATHERED = pytest.mark.parametrize("scaling", ["current", "delayed"])
PRECISIONS = pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["plain", "mixed"])


def network(device, scaling, all_gather=True, **options):
    """Return an MLP whose shards on 4 ranks are uneven (45 rows) or empty (1 and 5 rows)."""
    sizes = [32, 48, 45, 5, 1]
    model = nn.Sequential(*(nn.Linear(*pair, device=device) for pair in zip(sizes, sizes[1:])))
    model.insert(1, nn.LayerNorm(48, device=device))
    recipe = fp8ext.Recipe(scaling, history=4, **options)
    return fp8ext.convert(
        model if device == "meta" else filled(model), recipe, all_gather=all_gather
    )


def mesh_of(device, shape=(-1,), names=("shard",)):
    """Return one mesh for each shape, since a new one would make new process groups."""
    from torch.distributed.device_mesh import DeviceMesh

    if shape not in _meshes:
        ranks = torch.arange(dist.get_world_size()).view(shape)
        _meshes[shape] = DeviceMesh(device, ranks, mesh_dim_names=names)
    return _meshes[shape]


_meshes = {}


def shard(model, mesh, dtype=None, **options):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for module in [*list(model.children())[::2], model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype), **options)
    return model


def train(model, steps, optimizer=None):
    """Return the losses. Step 1 has two micro-batches, and an evaluation follows it."""
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), 0.002), []
    for step in steps:
        for part in range(1 + (step == 1)):
            loss = rank_loss(model, 2 * step + part)
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            losses.append(evaluate(model))
    return losses


def evaluate(model):
    with torch.no_grad():
        loss = rank_loss(model, 100).item()
    model.reshard()  # or parameters() would give the gathered ones
    return loss


def assert_equal_runs(first, second, steps=range(3)):
    losses = train(first, steps)
    assert losses == train(second, steps)
    assert len(set(losses)) == len(losses)
    a, b = full_state(first), full_state(second)
    assert [name for name in a if not torch.equal(a[name], b[name])] == []


def on_rank_equal(device, scaling, dtype, variant):
    from torch.distributed.fsdp import CPUOffloadPolicy
    from torch.distributed.tensor import Shard

    mesh = mesh_of(device, (2, 2), ("replicate", "shard")) if variant == "hsdp" else mesh_of(device)
    cached = {"cache_weights": True, "margin": 1, "power_of_two": True}
    recipe = cached if variant == "cache" else {}
    options = {
        "kept": {"reshard_after_forward": False},
        "offload": {"offload_policy": CPUOffloadPolicy(pin_memory=device == "cuda")},
        "columns": {"shard_placement_fn": lambda p: Shard(1) if p.shape[1:] == (48,) else None},
    }.get(variant, {})
    models = [
        shard(network(device, scaling, all_gather, **recipe), mesh, dtype, **options)
        for all_gather in (True, False)
    ]
    with transfers() as seen:
        assert_equal_runs(*models)
    assert any(transfer.dtype == torch.uint8 for transfer in seen) or mesh.size() == 1
    return [tensor.tolist() for name, tensor in full_state(models[0]).items() if "fp8" in name]


@GATHERED
@PRECISIONS
def test_gathering_fp8_equals_casting_after_the_gather(ranks, scaling, dtype):
    first, *others = ranks.run(on_rank_equal, ranks.device, scaling, dtype, None)
    assert others == [first] * len(others)  # the histories


@pytest.mark.parametrize("variant", ["hsdp", "kept", "offload", "columns", "cache"])
def test_gathering_fp8_matches_under_other_options(four_ranks, variant):
    arguments = four_ranks.device, "delayed", torch.bfloat16, variant
    first, *others = four_ranks.run(on_rank_equal, *arguments)
    assert others == [first] * len(others)


def on_rank_parity(device, scaling, dtype):
    model = network(device, scaling, scaling in ("current", "delayed"), cache_weights=True)
    mesh = mesh_of(device)
    assert_sharded_matches(model, lambda net: shard(net, mesh, dtype), rank_loss, param_dtype=dtype)


@PRECISIONS
def test_every_recipe_matches_the_unsharded_model(few_ranks, scaling, dtype):
    few_ranks.run(on_rank_parity, few_ranks.device, scaling, dtype)


def on_rank_wire(device, scaling, all_gather, shape):
    mesh = mesh_of(device, shape, ("other", "shard")[-len(shape) :])["shard"]
    sizes = [(32, 128), (128, 128), (128, 32)]
    model = nn.Sequential(*(nn.Linear(*pair, bias=False, device=device) for pair in sizes))
    fp8ext.convert(model, fp8ext.Recipe(scaling), all_gather=all_gather)
    optimizer = torch.optim.SGD(shard(model, mesh, torch.bfloat16).parameters(), 0.1)
    train(model, range(1), optimizer)
    with transfers() as seen:
        train(model, range(1, 3), optimizer)
    return seen


@GATHERED
def test_half_the_bytes_and_one_reduction_a_step(several_ranks, scaling):
    fp8, bfloat16 = (
        several_ranks.run(on_rank_wire, several_ranks.device, scaling, all_gather, (-1,))[0]
        for all_gather in (True, False)
    )
    assert [transfer.name for transfer in fp8].count("all_reduce") == 2
    gathered = sum(transfer.bytes for transfer in bfloat16 if transfer.name == "all_gather")
    assert 0.5 * gathered < sum(transfer.bytes for transfer in fp8) <= 0.51 * gathered


@GATHERED
def test_only_the_data_parallel_ranks_take_part(four_ranks, scaling):
    for seen in four_ranks.run(on_rank_wire, four_ranks.device, scaling, True, (2, 2)):
        assert {(call.name, call.ranks) for call in seen} == {("all_reduce", 2), ("all_gather", 2)}


def on_rank_meta(device, scaling):
    from torch.distributed.tensor import distribute_tensor

    mesh = mesh_of(device)
    late = shard(network("meta", scaling), mesh).to_empty(device=device)
    with torch.no_grad():
        for own, given in zip(late.parameters(), network(device, scaling).parameters()):
            own.copy_(distribute_tensor(given.detach(), mesh, own.placements))
    with transfers() as seen:
        evaluate(late)
    assert {transfer.dtype for transfer in seen if transfer.name == "all_gather"} <= {torch.uint8}
    assert_equal_runs(late, shard(network(device, scaling, False), mesh))


@GATHERED
def test_initialisation_on_the_meta_device(few_ranks, scaling):
    few_ranks.run(on_rank_meta, few_ranks.device, scaling)


def on_rank_wrapped(device, scaling, how):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    models = [network(device, scaling, all_gather) for all_gather in (True, False)]
    torch.compiler.reset()
    for number in (0, 2):
        block = nn.Sequential(models[0][number])
        if how == "compiled":
            block = torch.compile(block, fullgraph=True, backend="aot_eager")
        models[0][number] = checkpoint_wrapper(block) if how == "checkpointed" else block
    losses = [train(shard(model, mesh_of(device), torch.bfloat16), range(3)) for model in models]
    assert losses[0] == losses[1]


@GATHERED
@pytest.mark.parametrize("how", ["compiled", "checkpointed"])
def test_compiled_and_checkpointed_blocks_match(few_ranks, scaling, how):
    few_ranks.run(on_rank_wrapped, few_ranks.device, scaling, how)


def on_rank_changed(device, how):
    """Weights that grow outside a step must not saturate under the old amax."""
    models = [shard(network(device, "current", fp8), mesh_of(device)) for fp8 in (True, False)]
    for model in models:
        train(model, range(1))
        with torch.no_grad():
            if how == "load":
                model.load_state_dict({name: 3 * x for name, x in model.state_dict().items()})
            elif how == "assign":
                state = {name: 3 * x for name, x in model.state_dict().items()}
                model.load_state_dict(state, assign=True)
            elif how == "in place":
                model[2].weight.mul_(3)
            else:
                model[2].weight.to_local().data.mul_(3)
                fp8ext.invalidate(model)
    assert_equal_runs(*models, range(1, 3))


@pytest.mark.parametrize("how", ["load", "assign", "in place", "data"])
def test_weights_that_change_between_steps(few_ranks, how):
    few_ranks.run(on_rank_changed, few_ranks.device, how)


def on_rank_overflow(device, scaling):
    model = shard(network(device, scaling), mesh_of(device))
    train(model, range(1))
    if dist.get_rank() == 1:
        model[0].weight.to_local().data[0, 0] = float("inf")
    fp8ext.invalidate(model)
    return bool(model(batch([4, 32], device)).isnan().all())


@GATHERED
def test_one_shards_overflow_shows_on_all_ranks(several_ranks, scaling):
    assert all(several_ranks.run(on_rank_overflow, several_ranks.device, scaling))


def on_rank_checkpoint(device, folder, action):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = shard(network(device, "delayed"), mesh_of(device), torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    if action == "save":
        train(model, range(2), optimizer)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    getattr(dcp, action)(state, checkpoint_id=folder)
    if action == "load":
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    saved = io.BytesIO()
    torch.save(state["model"], saved)
    assert b"fp8ext" not in saved.getvalue()
    whole = {name: tensor.tolist() for name, tensor in full_state(model).items()}
    return whole, train(model, range(2, 4), optimizer)


def test_a_checkpoint_resumes_and_loads_at_another_world_size(start_ranks, device_type, tmp_path):
    four, two = start_ranks(4, device_type), start_ranks(2, device_type)
    unbroken = four.run(on_rank_checkpoint, device_type, tmp_path, "save")
    assert four.run(on_rank_checkpoint, device_type, tmp_path, "load") == unbroken
    smaller = two.run(on_rank_checkpoint, device_type, tmp_path, "load")
    for rank, (state, losses) in enumerate(smaller):
        assert state == unbroken[0][0]
        assert losses[0] == unbroken[rank][1][0]  # until the mean of fewer gradients is applied


def on_rank_broadcast(device, how):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    source, model = (network(device, "delayed") for _ in range(2))
    train(shard(source, mesh_of(device)), range(2))
    state = full_state(source)
    if how == "compiled":  # which puts _orig_mod into the keys
        model[0] = torch.compile(model[0], backend="eager")
    train(shard(model, mesh_of(device)), range(1))
    if how == "by hand":
        own = {
            k: v for k, v in source.state_dict().items() if "fp8" not in k or not dist.get_rank()
        }
        model.load_state_dict(own)
    else:
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, {} if dist.get_rank() else state, options=options)
    assert_equal_runs(source, model, range(2, 4))


@pytest.mark.parametrize("how", ["broadcast", "compiled", "by hand"])
def test_histories_that_only_one_rank_has_read(few_ranks, how):
    few_ranks.run(on_rank_broadcast, few_ranks.device, how)


def on_rank_average(device):
    def run(all_gather):
        model = shard(network(device, "current", all_gather, cache_weights=True), mesh_of(device))
        first = evaluate(model)
        with torch.no_grad():
            torch._foreach_mul_(list(model.parameters()), 3)  # this bumps no version
        return first, evaluate(model)

    assert run(True) == run(False)


def test_an_averaged_copy_that_no_step_ends(few_ranks):
    few_ranks.run(on_rank_average, few_ranks.device)


def on_rank_eval_mode(device, scaling):
    def run(all_gather):
        model = shard(network(device, scaling, all_gather, cache_weights=True), mesh_of(device))
        losses = train(model, range(1))
        for _ in range(2):  # as averaged weights are swapped in
            model[2].weight.to_local().data.mul_(3)
            with transfers() as seen:
                losses.append(evaluate(model.eval()))
            assert [transfer.name for transfer in seen].count("all_reduce") == all_gather
        model[2].weight.to_local().data.mul_(1.5)
        return losses + train(model.train(), range(2, 3))

    assert run(True) == run(False)


@GATHERED
def test_eval_mode_gathers_the_weights_as_they_are(few_ranks, scaling):
    few_ranks.run(on_rank_eval_mode, few_ranks.device, scaling)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body = nn.Embedding(9, 32), nn.Linear(32, 32)
        self.lm_head = nn.Linear(32, 9, bias=False)
        self.lm_head.weight = self.embedding.weight

    def forward(self, x):
        return self.lm_head(self.body(x + self.embedding.weight[3]))


def on_rank_tied(device):
    from torch.distributed.fsdp import fully_shard

    model = fp8ext.convert(Tied().to(device), filter=lambda *_: True, all_gather=True)
    assert_sharded_matches(model, lambda net: fully_shard(net, mesh=mesh_of(device)), rank_loss)


def test_a_tied_weight_keeps_its_precision(ranks):
    ranks.run(on_rank_tied, ranks.device)


class Watchful(fp8ext.Linear):
    def __setattr__(self, name, value):
        super().__setattr__(name, value)


def on_rank_subclass(device):
    recipe, x = fp8ext.Recipe("blockwise"), batch((4, 32), device)  # whose blocks no split may cut
    layer = filled(Watchful(32, 64, recipe=recipe)).to(device)
    wanted = layer(x)
    assert torch.equal(shard(layer, mesh_of(device))(x), wanted)


def test_a_subclass_with_its_own_setattr_is_not_taken_for_tensor_parallel(few_ranks):
    few_ranks.run(on_rank_subclass, few_ranks.device)


def on_rank_reading(device):
    model = network(device, "current")
    wanted, read = fp8ext.quantize(model[0].weight).dequantize(), []
    shard(model, mesh_of(device))

    def hook(layer, _):
        read.append(layer.weight.detach() + 0)
        with pytest.raises(RuntimeError, match="cannot be changed"), torch.no_grad():
            layer.weight.mul_(2)

    model[0].register_forward_pre_hook(hook)
    rank_loss(model, 0).backward()
    assert torch.equal(read[0], wanted)
    with transfers() as seen:
        assert fp8ext.stats(model).layers[0].weight.amax == model[0].weight.to_local().abs().max()
    assert not seen


def test_other_code_can_read_a_gathered_weight(ranks):
    ranks.run(on_rank_reading, ranks.device)


def on_rank_fp8_weights(device):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict
    from torch.distributed.fsdp import fully_shard

    model = fp8ext.convert(network(device, "current"), weights="fp8")
    x, values = batch([4, 32], device), model[0].weight.clone()
    wanted = model(x)
    fully_shard(model, mesh=mesh_of(device))
    assert get_model_state_dict(model)["0.weight"].dtype == torch.uint8
    with pytest.raises(RuntimeError, match=r"weight of 0 .* is stored as FP8 and sharded"):
        model[0].weight.sum()
    assert torch.equal(model(x), wanted)
    model.unshard()
    assert torch.equal(model[0].weight, values)


@pytest.mark.skipif(compat.RELEASE < (2, 13), reason="needs PyTorch 2.13")
def test_fp8_weights_can_be_sharded(few_ranks):
    few_ranks.run(on_rank_fp8_weights, few_ranks.device)


def on_rank_misuse(device):
    mesh, odd = mesh_of(device), dist.get_rank() == 1
    with pytest.raises(ValueError, match=r"rank 1 has .*scaling='delayed'"):
        shard(network(device, "delayed" if odd else "current"), mesh)
    with pytest.raises(ValueError, match=r"rank 1 has .*all_gather=False"):
        shard(network(device, "current", not odd), mesh)
    with pytest.raises(ValueError, match="a number for reshard_after_forward"):
        rank_loss(shard(network(device, "current"), mesh, reshard_after_forward=2), 0)
    plain = fp8ext.revert(network(device, "current"))
    train(shard(fp8ext.convert(copy.deepcopy(plain)), mesh, reshard_after_forward=2), range(2))
    with pytest.warns(UserWarning, match="convert before fully_shard"):
        fp8ext.convert(shard(plain, mesh), all_gather=True)
    with pytest.raises(RuntimeError, match="call the module that fully_shard was given"):
        shard(network(device, "current"), mesh)[3](batch([4, 45], device))


def test_misuse_is_an_error_on_every_rank(four_ranks):
    four_ranks.run(on_rank_misuse, four_ranks.device)


def on_rank_fused(device):
    model = filled(nn.Sequential(GatedBlock(), nn.LayerNorm(32), GatedBlock())).to(device)
    fp8ext.convert(model, fp8ext.Recipe("delayed"), all_gather=True, fuse=True)
    mesh, dtype = mesh_of(device), torch.bfloat16
    assert_sharded_matches(model, lambda m: shard(m, mesh, dtype), rank_loss, param_dtype=dtype)
    x = batch([16, 32], device)
    train(shard(model, mesh), range(2))
    with saved_tensors() as saved:
        model(x.requires_grad_())
    model.reshard()
    return len({t.data_ptr() for t in saved if t.shape == (x.numel(),)}), fp8ext.stats(model).fused


def test_a_fused_model_is_sharded_as_any_other(few_ranks):
    for casts, fused in few_ranks.run(on_rank_fused, few_ranks.device):
        assert casts == 3 + 2  # what each norm keeps, and one input for each gate and up
        assert len(fused) == 5
