"""Steps, delayed scales and cached weights, under the loops that people write."""

import copy
import inspect
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fp8ext
from fp8ext._scaling import amax_history, weight_cache
from fp8ext._scaling.amax_history import PENDING, RING, SCALE
from fp8ext.testing import assert_layer_matches, digest, models, reference
from fp8ext.testing.models import assert_same_state, batch, mlp, plain_mlp, sgd, train


def delayed(device, **options):
    return fp8ext.Linear(32, 16, recipe=fp8ext.Recipe("delayed", **options)).to(device)


def test_training_follows_the_unconverted_model(device_type, scaling):
    losses = [
        train(model, torch.optim.Adam(model.parameters(), lr=3e-3), range(41))[::40]
        for model in (plain_mlp(device_type), mlp(scaling, device_type, margin=2))
    ]
    (start, end), (_, fp8_end) = losses
    assert end < 0.2 * start
    assert start - fp8_end > 0.9 * (start - end)


@pytest.mark.parametrize("options", [{}, {"margin": 2, "power_of_two": True}], ids=str)
def test_a_delayed_scale_comes_from_the_history(device, options, record_property):
    layer, amaxes, used = delayed(device, history=3, **options), [1, 8, 3, 0.5, 0.25, 0.3, 9], {}
    with torch.no_grad():
        layer.weight.copy_(batch([16, 32]))
    optimizer = sgd(layer, lr=0)
    for step, size in enumerate(amaxes):
        x, grad = batch([20, 32], device) * size, batch([20, 16], device) * 1e-7 * size
        x[0, 0], grad[0, 0] = size, 1e-6 * size
        assert_layer_matches(layer, x, grad, scales=used)
        optimizer.step()
        recent = max(amaxes[max(step - 2, 0) : step + 1])
        peaks = [recent, layer.weight.abs().max().item(), 1e-6 * recent]
        used = {
            role: reference.scales(reference.round_to(peak, "float32"), format, **options)[0]
            for role, peak, format in zip(
                ["input", "weight", "gradient"], peaks, ["e4m3", "e4m3", "e5m2"]
            )
        }
        assert layer.fp8_state[:, SCALE].tolist() == list(used.values())
    record_property(f"digest:history-{options}", digest(layer.fp8_state))


def test_tiny_gradients_survive_the_first_delayed_step(device_type):
    layer, x = delayed(device_type), batch([20, 32], device_type)
    layer(x).backward(torch.full((20, 16), 1e-7, device=device_type))
    wanted = 1e-7 * x.sum(0).expand(16, -1)
    assert (layer.weight.grad - wanted).norm() < 0.1 * wanted.norm()


def test_scales_change_only_when_a_step_ends(device_type):
    layer, x = delayed(device_type), batch([20, 32], device_type)
    layer(x)
    fp8ext.step(layer)
    before, first = layer.fp8_state.clone(), layer(x)
    layer(x * 3)
    layer(x * 2)
    with torch.no_grad():
        layer(x * 100)  # evaluation leaves no trace
    layer(x * math.inf)  # nor does an overflow
    assert torch.equal(layer(x), first)
    assert layer.fp8_state[0, PENDING] == (x * 3).abs().max()
    assert torch.equal(layer.fp8_state[:, RING:], before[:, RING:])
    for _ in range(2):  # a second optimizer does not end a second step
        sgd(layer).step()
    assert layer.fp8_state[0, RING : RING + 3].tolist() == [x.abs().max(), (x * 3).abs().max(), 0]


def test_an_optimizer_and_scheduler_from_before_the_conversion():
    model = plain_mlp()
    optimizer = sgd(model)
    torch.optim.lr_scheduler.StepLR(optimizer, 10)
    train(fp8ext.convert(model, fp8ext.Recipe("delayed")), optimizer, range(1))
    assert model[0].fp8_state[:, SCALE].all()


def test_a_step_on_another_thread_leaves_a_layer_alone(device_type):
    frozen, x = delayed(device_type).requires_grad_(False), batch([20, 32], device_type)
    models = [frozen, delayed(device_type), mlp("delayed", device_type)]
    models[2][0].requires_grad_(False)
    states = [frozen.fp8_state, models[1].fp8_state, models[2][0].fp8_state]
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: [model(x) for model in models]).result()
        sgd(plain_mlp()).step()
        assert [bool(state[0, SCALE]) for state in states] == [False, False, False]
        sgd(models[1]).step()  # a layer's own optimizer may be on any thread
        sgd(models[2][2]).step()
        assert [bool(state[0, SCALE]) for state in states] == [False, True, True]
        other.submit(sgd(plain_mlp()).step).result()
    assert states[0][0, SCALE]


def test_threads_train_as_each_would_alone():
    def trained(seed):
        model = mlp("delayed", history=2, cache_weights=seed % 2 == 0)
        return train(model, sgd(model), range(seed, seed + 8), micro_batches=2), model

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(trained, range(4)))
    finally:
        sys.setswitchinterval(interval)
    for (losses, model), (alone, twin) in zip(results, map(trained, range(4))):
        assert losses == alone
        assert_same_state(model, twin)


def test_one_kernel_call_updates_many_layers(device_type, monkeypatch):
    layers = torch.nn.ModuleList(delayed(device_type, history=2) for _ in range(260))
    for size, layer in enumerate(layers, start=1):
        layer(torch.full((16, 32), float(size), device=device_type))
    calls, advance = [], amax_history.advance
    monkeypatch.setattr(amax_history, "advance", lambda *a: calls.append(advance(*a)))
    fp8ext.step(layers)
    assert len(calls) == 1
    scales = [layer.fp8_state[0, SCALE].item() for layer in layers]
    assert scales == [reference.scales(size, "e4m3")[0] for size in range(1, 261)]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("cache_weights", [False, True])
def test_activation_checkpointing_changes_nothing(device_type, scaling, reentrant, cache_weights):
    plain, saving = (mlp(scaling, device_type, cache_weights=cache_weights) for _ in range(2))

    def in_segments(x):
        hidden = checkpoint(saving[:2], x, use_reentrant=reentrant)
        return checkpoint(saving[2], hidden, use_reentrant=reentrant)

    losses = train(plain, sgd(plain), range(3), micro_batches=2)
    assert train(saving, sgd(saving), range(3), run=in_segments, micro_batches=2) == losses
    assert_same_state(plain, saving)


def test_a_frozen_base_in_eval_still_follows_its_inputs(device_type, monkeypatch):
    base = delayed(device_type).requires_grad_(False).eval()
    adapter = torch.nn.Linear(32, 32).to(device_type)
    made, backward = [], base._fp8.backward
    monkeypatch.setattr(base._fp8, "backward", lambda *a: made.append(backward(*a)) or made[-1])
    train(adapter, sgd(adapter), range(2), run=lambda x: base(adapter(x)))
    assert [[grad is not None for grad in step] for step in made] == [[True, False, False]] * 2
    assert base.fp8_state[:, RING : RING + 2].all()


@pytest.mark.parametrize("cache_weights", [False, True])
def test_eval_mode_scales_each_tensor_by_its_own_amax(device_type, cache_weights):
    model = mlp("delayed", device_type, cache_weights=cache_weights)
    train(model, sgd(model), range(2))
    model[0].weight.data.mul_(8)  # as a running average is updated
    current = fp8ext.convert(copy.deepcopy(model), fp8ext.Recipe())
    x = (40 * batch([24, 32], device_type)).requires_grad_()

    def results(net, run=None):
        x.grad = None
        net.zero_grad()
        out = (run or net)(x)
        out.sum().backward()
        return digest(out, x.grad, net[0].weight.grad)

    in_training = results(model)
    assert in_training != results(current) == results(model.eval())
    assert results(model, lambda x: checkpoint(model, x, use_reentrant=True)) == results(current)
    with torch.no_grad():
        assert torch.equal(model(x), current(x))
    assert fp8ext.stats(model).layers[0].weight.saturated == 0
    assert results(model.train()) == in_training


def test_a_grad_scaler_skips_the_overflowed_step(device_type, scaling):
    model = mlp(scaling, device_type)
    optimizer, x = sgd(model), batch([24, 32], device_type)
    train(model, optimizer, range(1))
    if hasattr(getattr(torch, "amp", None), "GradScaler"):
        scaler = torch.amp.GradScaler(device_type, init_scale=4.0)
    else:
        scaler = torch.cuda.amp.GradScaler(init_scale=4.0, enabled=device_type == "cuda")

    def step(factor):
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean() * factor).backward()
        finite = all(layer.weight.grad.isfinite().all() for layer in model[::2])
        if scaler.is_enabled() or finite:  # old releases have no scaler for the CPU
            scaler.step(optimizer)
            scaler.update()
        return finite

    before = model[0].weight.clone()
    assert not step(math.inf)
    assert torch.equal(model[0].weight, before)
    assert step(1.0)
    assert not torch.equal(model[0].weight, before)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def adamw(model):
    """Return AdamW, fused where torch has that, since it then bumps no version counter."""
    device = next(model.parameters()).device.type
    fused = "fused" in inspect.signature(torch.optim.AdamW).parameters
    fused = fused and (device == "cuda" or hasattr(torch, "_fused_adagrad_"))
    return torch.optim.AdamW(model.parameters(), lr=0.01, **({"fused": True} if fused else {}))


CAPTURED = pytest.mark.parametrize(
    ("device_type", "captured"),
    [("cpu", False), ("cuda", False), ("cuda", True)],
    indirect=["device_type"],
)


@CAPTURED
def test_cached_weights_change_no_result(device_type, captured, scaling):
    plain, cached = mlp(scaling, device_type), mlp(scaling, device_type, cache_weights=True)
    if captured:
        x = batch([24, 32], device_type)
        models.warm_graph(torch.no_grad()(lambda: cached(x)))
    losses = [train(model, adamw(model), range(3), micro_batches=5) for model in (plain, cached)]
    assert losses[0] == losses[1]
    assert_same_state(plain, cached)


def test_five_micro_batches_cast_the_weight_once(scaling, monkeypatch):
    layer, casts = mlp(scaling, cache_weights=True)[0], []
    for name in ("cast", "cast_into"):
        casts.append(mock.Mock(wraps=getattr(weight_cache, name)))
        monkeypatch.setattr(weight_cache, name, casts[-1])
    train(layer, adamw(layer), range(2), micro_batches=5)
    # Row scales differ between the two GEMMs that read the weight.
    assert sum(cast.call_count for cast in casts) == 2 * (2 if scaling == "rowwise" else 1)


@CAPTURED
def test_a_cached_weight_follows_every_write(device_type, captured, scaling):
    recipe, x = fp8ext.Recipe(scaling, cache_weights=True), batch([16, 64], device_type)
    layer = fp8ext.Linear(64, 48, False, device_type, recipe=recipe)
    plain = fp8ext.Linear(64, 48, False, device_type, recipe=fp8ext.Recipe(scaling))
    with torch.inference_mode():
        layer(x)
    if captured:
        models.warm_graph(lambda: layer(x)).replay()
    alias = layer.weight.data
    writes = [
        lambda: alias.mul_(2),
        lambda: alias.neg_(),
        lambda: alias.copy_(alias.flip(0)),
        lambda: alias.copy_(alias.flip(1)),
        lambda: alias[-1, -1].mul_(-1),
        lambda: setattr(layer.weight, "data", alias.t().contiguous().t() * 2),
        lambda: layer.weight.data[3].zero_(),
        lambda: setattr(layer, "weight", torch.nn.Parameter(alias * 3)),
        lambda: layer.load_state_dict({"weight": alias * 5}),
    ]

    def results(net):
        out = net(x.requires_grad_())
        return digest(out, *torch.autograd.grad(out.square().sum(), x))

    for write in writes:
        before = results(layer)
        write()
        plain.weight.data.copy_(layer.weight)
        assert before != results(layer) == results(plain)


def test_backward_takes_the_weight_of_its_own_forward_pass(device_type):
    layer, x = mlp(device=device_type, cache_weights=True)[0], batch([16, 32], device_type)
    (wanted,) = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)
    first = layer(x)
    layer.weight = torch.nn.Parameter(-layer.weight)  # as functional_call swaps it
    layer(x)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], wanted)


@pytest.mark.parametrize("offset", [0, 1])
def test_checksums_notice_any_one_bit(device_type, offset):
    words = torch.zeros(offset + 2 * 2048 + 5, dtype=torch.int16, device=device_type)[offset:]
    sums = torch.zeros(3, dtype=torch.int64, device=device_type)

    def is_unchanged():
        flag = torch.ones((), device=device_type)
        torch.ops.fp8ext.update_checksums(words, sums, flag)
        return bool(flag)

    assert [is_unchanged(), is_unchanged()] == [False, True]
    for bit, index in enumerate([*range(0, len(words), 293), len(words) - 1]):
        words[index] = 1 << bit if bit < 15 else -(1 << bit)
        assert [is_unchanged(), is_unchanged()] == [False, True]
    on_cpu = torch.zeros(3, dtype=torch.int64)
    torch.ops.fp8ext.update_checksums(words.cpu(), on_cpu, torch.ones(()))
    assert sums.tolist() == on_cpu.tolist()


def test_a_copy_trains_on_its_own(device_type):
    model = mlp("delayed", device_type, cache_weights=True)
    train(model, sgd(model), range(2))
    twin, before = copy.deepcopy(model), model[0].fp8_state.clone()
    losses = train(twin, sgd(twin), range(2, 4))
    assert torch.equal(model[0].fp8_state, before)
    assert train(model, sgd(model), range(2, 4)) == losses
    assert_same_state(model, twin)


def test_a_copy_that_changes_without_training_does_not_saturate(device_type):
    model, x = mlp("delayed", device_type), batch([24, 32], device_type)
    optimizer = sgd(model)
    train(model, optimizer, range(2))
    average = copy.deepcopy(model)
    with torch.no_grad():
        assert torch.equal(average(x), model(x))
        for parameter in average.parameters():
            parameter.mul_(30)
        optimizer.step()
        assert torch.equal(average(x), fp8ext.convert(copy.deepcopy(average), fp8ext.Recipe())(x))
