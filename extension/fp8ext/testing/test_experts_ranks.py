"""Experts under DDP and FSDP, on real processes. Functions named on_rank_* run in them."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fp8ext
from fp8ext._native import compat
from fp8ext._scaling.amax_history import SCALE
from fp8ext.testing import assert_sharded_matches
from fp8ext.testing.experts import Mixture, MockExperts
from fp8ext.testing.models import batch, filled, rank_loss, sgd
from fp8ext.testing.sharding import full_state
from fp8ext.testing.test_ddp import fsdp1, on_rank_why_no_fsdp1
from fp8ext.testing.test_fsdp import mesh_of, shard

RECIPE = fp8ext.Recipe("delayed", history=4)
TOO_OLD = compat.why_no_fp8_gather()


def network(device):
    """Return two mixtures, of which the first has uneven shards."""
    return filled(nn.Sequential(Mixture(experts=3), nn.Tanh(), Mixture("interleaved"))).to(device)


def on_rank_ddp(device):
    model = fp8ext.convert(network(device), RECIPE, group=dist.group.WORLD)
    assert_sharded_matches(model, DistributedDataParallel, rank_loss)

    experts = fp8ext.convert(
        filled(MockExperts(3, 32, 16)).to(device), RECIPE, group=dist.group.WORLD
    )
    own, optimizer = torch.full((4, 1), dist.get_rank(), device=device), sgd(experts)
    for step in (1, 2):  # whole histories are reduced at first, and then only the new amaxes
        x = torch.full((4, 32), 2.0**step * (1 + dist.get_rank()), device=device)
        experts(x, own, torch.ones(4, 1, device=device)).sum().backward()
        optimizer.step()
    return experts.gate_up_proj_fp8_state[:, 0, SCALE].tolist()


def test_each_expert_s_amaxes_are_reduced_over_the_ranks(few_ranks):
    found = few_ranks.run(on_rank_ddp, few_ranks.device)
    assert found == [[112, 56 if len(found) == 2 else 0, 0]] * len(found)


def on_rank_fsdp(device, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    mesh, plain = mesh_of(device), fp8ext.convert(network(device), RECIPE, all_gather=True)
    assert_sharded_matches(
        plain,
        lambda model: shard(model, mesh, torch.bfloat16),
        rank_loss,
        param_dtype=torch.bfloat16,
    )
    model, resumed = (shard(copy.deepcopy(plain), mesh) for _ in range(2))
    rank_loss(model, 0).backward()
    sgd(model).step()
    assert all(layer.weight.saturated < 0.1 for layer in fp8ext.stats(model).layers)
    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    dcp.load(state := get_model_state_dict(resumed), checkpoint_id=folder)
    set_model_state_dict(resumed, state)
    assert resumed[0].experts.down_proj_fp8_state[..., SCALE].any()
    assert all(map(torch.equal, full_state(model).values(), full_state(resumed).values()))

    stored, x = fp8ext.convert(network(device), weights="fp8"), batch([8, 32], device)
    assert torch.equal(shard(copy.deepcopy(stored), mesh)(x), stored(x))


@pytest.mark.skipif(bool(TOO_OLD), reason=str(TOO_OLD))
def test_sharded_experts_match_and_resume(few_ranks, tmp_path):
    few_ranks.run(on_rank_fsdp, few_ranks.device, tmp_path)


def on_rank_fsdp1(device):
    model = fp8ext.convert(network(device), RECIPE, group=dist.group.WORLD)
    assert_sharded_matches(model, lambda net: fsdp1(net, device), rank_loss)
    assert len(fp8ext.stats(fsdp1(model, device)).layers) == 4


def test_experts_train_under_fsdp1(few_ranks):
    if compat.RELEASE < (1, 12):
        pytest.skip("FSDP1 needs PyTorch 1.12 for a state dict with whole weights")
    if reason := few_ranks.run(on_rank_why_no_fsdp1, few_ranks.device, {})[0]:
        pytest.skip(reason)
    few_ranks.run(on_rank_fsdp1, few_ranks.device)
