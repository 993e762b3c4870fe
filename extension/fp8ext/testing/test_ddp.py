"""DDP and FSDP1, on real processes. Functions named on_rank_* run in them."""

import contextlib
import copy
import functools
import inspect
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fp8ext
from fp8ext._native.compat import RELEASE
from fp8ext.testing import assert_sharded_matches, transfers
from fp8ext.testing.models import batch, plain_mlp, rank_loss, sgd


def converted(device, scaling="delayed", **options):
    recipe = fp8ext.Recipe(scaling, history=4, **options)
    return fp8ext.convert(plain_mlp(device), recipe, group=dist.group.WORLD)


def step(model, optimizer, number):
    optimizer.zero_grad()
    rank_loss(model, number).backward()
    optimizer.step()


def states(model):
    return [module.fp8_state.tolist() for module in model.modules() if hasattr(module, "fp8_state")]


def on_rank_ddp(device, scaling):
    model = converted(device, scaling, cache_weights=True)
    assert_sharded_matches(model, DistributedDataParallel, rank_loss)


def test_ddp_matches_the_unwrapped_model(ranks, scaling):
    ranks.run(on_rank_ddp, ranks.device, scaling)


class Branches(nn.Module):
    """Rank 0 skips the second layer, and in step 1 both."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.gain = nn.Parameter(torch.ones(32))

    def forward(self, x, number):
        if dist.get_rank() or number != 1:
            x = self.first(x)
        return (self.second(x) if dist.get_rank() else x) * self.gain


def on_rank_skipping(device, frozen):
    model = Branches().to(device).requires_grad_(not frozen)
    model.gain.requires_grad_()
    fp8ext.convert(model, fp8ext.Recipe("delayed", history=4), group=dist.group.WORLD)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer, own, counts = sgd(model, 0.1), [], []
    for number in range(3):
        x = batch([8, 32], device, number) * (1 + dist.get_rank() + number)
        own.append(x.abs().max().item())
        with transfers() as seen:
            wrapped(x, number).square().mean().backward()
            optimizer.step()
        counts.append([transfer.name for transfer in seen])
    return states(model), own, counts


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_scales_stay_equal_by_one_reduction_when_a_rank_skips_layers(several_ranks, frozen):
    results = several_ranks.run(on_rank_skipping, several_ranks.device, frozen)
    for found, _, counts in results:
        assert found == results[0][0]
        assert counts == [["all_reduce"]] * 3
    first, second = results[0][0]
    assert first[0][4:7] == results[-1][1]  # the inputs of the last rank, which are the largest
    assert second[0][2] > 0


def on_rank_alone(device):
    model = converted(device)
    wrapped, optimizer = DistributedDataParallel(model), sgd(model, 0.1)
    copies = []
    for number in range(2):
        step(wrapped, optimizer, number)
        if dist.get_rank() == 0:
            with transfers() as seen:
                with torch.no_grad():
                    rank_loss(model.eval(), 5)
                probe = nn.Linear(32, 1).to(device)
                probe(model(batch([4, 32], device)).detach()).sum().backward()
                sgd(probe, 0.1).step()
                copies.append(copy.deepcopy(model).requires_grad_(False))
                rank_loss(copies[-1], 6)
                torch.save([model, model.state_dict()], io.BytesIO())
                fp8ext.stats(model.train())
            assert not seen
    step(wrapped, optimizer, 2)
    return states(model)


def test_evaluating_on_one_rank_starts_no_collective(several_ranks):
    first, *others = several_ranks.run(on_rank_alone, several_ranks.device)
    assert others == [first] * len(others)


def on_rank_quiet(device):
    with transfers() as seen:
        model = fp8ext.convert(plain_mlp(device), fp8ext.Recipe("delayed"))
        step(model, sgd(model, 0.1), 0)
    assert not seen
    model = converted(device, "current")
    with transfers() as seen:
        step(model, sgd(model, 0.1), 0)
    assert not seen


def test_nothing_is_sent_without_a_group_or_without_state(ranks):
    ranks.run(on_rank_quiet, ranks.device)


def on_rank_resume(device):
    model = converted(device)
    optimizer = sgd(model, 0.1)
    for number in range(3):
        step(model, optimizer, number)
    resumed = converted(device)
    if dist.get_rank() == 0:  # DDP then broadcasts the weights
        resumed.load_state_dict(model.state_dict())
    step(DistributedDataParallel(resumed), sgd(resumed, 0.1), 3)
    return states(resumed)


def test_a_checkpoint_that_one_rank_loaded_reaches_all(several_ranks):
    first, *others = several_ranks.run(on_rank_resume, several_ranks.device)
    assert others == [first] * len(others)
    assert all(first[0][0][4:])


def on_rank_by_hand(device, how):
    model = converted(device)
    if how == "two calls":
        recipe = fp8ext.Recipe("delayed", history=2)
        fp8ext.convert(model, recipe, filter=lambda name, _: name == "2", group=dist.group.WORLD)
    masters = [param.detach().clone().requires_grad_() for param in model.parameters()]
    end = functools.partial(fp8ext.step, model)
    if how == "masters":
        end = torch.optim.SGD(masters, 0.1).step
    if how == "ZeRO":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        end = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1).step
    for number in range(2):
        rank_loss(model, number).backward()
        with transfers() as seen:
            end()
        assert len(seen) == 1
    return states(model)


@pytest.mark.parametrize("how", ["fp8ext.step", "masters", "two calls", "ZeRO"])
def test_other_ends_of_a_step_take_one_reduction_too(several_ranks, how):
    first, *others = several_ranks.run(on_rank_by_hand, several_ranks.device, how)
    assert others == [first] * len(others)
    assert all(row[2] > 0 for state in first for row in state)


def on_rank_join(device, how):
    from torch.distributed.algorithms.join import Join
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = converted(device)
    wrapped, optimizer = DistributedDataParallel(model), sgd(model, 0.1)
    context = wrapped.join(throw_on_early_termination=how == "throw")
    if how == "ZeRO":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        context = Join([wrapped, optimizer])
    step(wrapped, optimizer, 0)
    with contextlib.ExitStack() as stack:
        if how == "throw":
            stack.enter_context(pytest.raises(RuntimeError, match="exhausted"))
        with context:
            for number in range(1, 1 + 2 * dist.get_rank()):
                step(wrapped, optimizer, number)
    if how == "throw":
        fp8ext.step(model)
    joined = states(model)
    rank_loss(wrapped, 9).backward()
    with transfers() as seen:
        optimizer.step()
    assert len(seen) == 1
    return joined, states(model), model[0].weight.tolist()


@pytest.mark.parametrize("how", ["DDP", "ZeRO", "throw"])
def test_join_trains_on_uneven_inputs(start_ranks, device_type, how):
    first, last = start_ranks(2, device_type).run(on_rank_join, device_type, how)
    assert first == last
    assert sum(map(bool, first[0][0][0][4:])) == (1 if how == "throw" else 3)  # the inputs' amaxes


def on_rank_mismatch(device, fault):
    model, options = plain_mlp(device), {"recipe": fp8ext.Recipe("delayed")}
    if dist.get_rank() == 1:
        if fault == "size":
            model[2] = nn.Linear(48, 31).to(device)
        options |= {
            "scaling": {"recipe": fp8ext.Recipe()},
            "history": {"recipe": fp8ext.Recipe("delayed", history=16)},
            "filter": {"filter": lambda name, _: name == "0"},
            "size": {},
        }[fault]
    with pytest.raises(ValueError, match="convert must be the same on all ranks") as caught:
        fp8ext.convert(model, **options, group=dist.group.WORLD)
    assert not fp8ext.stats(model).layers
    return str(caught.value).partition("rank 1 has")[2]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("scaling", "scaling='current'"),
        ("history", "history=16"),
        ("filter", "nothing more"),
        ("size", "layer 1 as (31, 48)"),
    ],
)
def test_a_mismatch_is_an_error_on_every_rank(several_ranks, fault, words):
    messages = several_ranks.run(on_rank_mismatch, several_ranks.device, fault)
    assert all(words in message for message in messages)


def on_rank_faulty(device, fault):
    def wrap(model):
        if fault == "no wrapper":
            return model
        wrapped = DistributedDataParallel(model)
        if fault == "gradient":
            model[2].weight.register_hook(lambda grad: grad * 1.01)
        if fault == "loss" and dist.get_rank() == 1:
            model.register_forward_hook(lambda _, __, out: out * (1 + 2**-20))
        return wrapped

    model = converted(device)
    if fault == "no group":
        model = fp8ext.convert(plain_mlp(device), fp8ext.Recipe("delayed"))
    with pytest.raises(AssertionError) as caught:  # also where the weights would not show it
        assert_sharded_matches(model, wrap, rank_loss, learning_rate=1e-12)
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("no wrapper", "values of 0.weight are off"),
        ("gradient", "values of 2.weight are off"),
        ("loss", "step 0: the loss is"),
        ("no group", "give convert the group"),
    ],
)
def test_the_parity_helper_notices(several_ranks, fault, words):
    assert words in " ".join(several_ranks.run(on_rank_faulty, several_ranks.device, fault))


def fsdp1(model, device, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    if device == "cpu" and "device_id" in inspect.signature(FullyShardedDataParallel).parameters:
        options["device_id"] = torch.device("cpu")
    model[0] = FullyShardedDataParallel(model[0], **options)
    return FullyShardedDataParallel(model, **options)


def on_rank_why_no_fsdp1(device, options):
    """Return why FSDP1 cannot run: it lacks an option, or fails on the CPU even without FP8."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    if set(options) - set(inspect.signature(FullyShardedDataParallel).parameters):
        return f"FSDP1 of PyTorch {torch.__version__} has no {', '.join(options)}"
    try:
        if device == "cpu":
            model = fsdp1(plain_mlp(device), device, **options)
            step(model, sgd(model, 0.1), 0)
            model.state_dict()
    except Exception as error:  # each release fails in a way of its own
        return f"FSDP1 of PyTorch {torch.__version__} does not run on the CPU: {error!r:.150}"
    return None


def on_rank_fsdp1(device, scaling, options):
    model = converted(device, scaling, cache_weights=True)
    assert_sharded_matches(model, lambda net: fsdp1(net, device, **options), rank_loss)

    # New weights without a step must not meet a stale FP8 weight.
    wrapped = fsdp1(copy.deepcopy(model), device, **options)
    rank_loss(wrapped, 0).backward()
    for param in [*wrapped.parameters(), *model.parameters()]:
        param.data.mul_(0.5)
    assert rank_loss(wrapped, 1).item() == rank_loss(model, 1).item()
    assert len(fp8ext.stats(wrapped).layers) == 2


@pytest.mark.parametrize("options", [{}, {"use_orig_params": True}], ids=["flat", "original"])
def test_fsdp1_trains_without_a_stale_weight(ranks, scaling, options):
    if RELEASE < (1, 12):
        pytest.skip("FSDP1 needs PyTorch 1.12 for a state dict with whole weights")
    if reason := ranks.run(on_rank_why_no_fsdp1, ranks.device, options)[0]:
        pytest.skip(reason)
    ranks.run(on_rank_fsdp1, ranks.device, scaling, options)
