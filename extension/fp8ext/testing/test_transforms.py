"""torch.func."""

import pytest
import torch

import fp8ext
from fp8ext._native.compat import RELEASE
from fp8ext.testing.models import attention_inputs, batch, mlp, plain_mlp, sgd, train

pytestmark = pytest.mark.skipif(RELEASE < (2, 0), reason="needs PyTorch 2.0")


def test_per_sample_gradients_equal_a_loop(device_type, scaling):
    model, x = mlp(scaling, device_type, cache_weights=True), batch([3, 5, 32], device_type)
    train(model, sgd(model), range(1))
    params = dict(model.named_parameters())

    def loss(params, sample):
        return torch.func.functional_call(model, params, (sample,)).square().sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(params, x)
    for index, sample in enumerate(x):
        wanted = torch.autograd.grad(loss(params, sample), list(params.values()))
        assert all(torch.equal(a[index], b) for a, b in zip(found.values(), wanted))


def test_vmap_runs_an_ensemble(device_type):
    models = [mlp(device=device_type, cache_weights=True) for _ in range(2)]
    train(models[1], sgd(models[1]), range(1))
    params, x = torch.func.stack_module_state(models)[0], batch([5, 32], device_type)
    out = torch.func.vmap(lambda own: torch.func.functional_call(models[0], own, (x,)))(params)
    assert torch.equal(out, torch.stack([model(x) for model in models]))
    out.sum().backward()
    (wanted,) = torch.autograd.grad(models[1](x).sum(), models[1][0].weight)
    assert torch.equal(params["0.weight"].grad[1], wanted)


@pytest.fixture(params=["layer", "weights", "attention"])
def function_and_input(request, device_type):
    if request.param == "attention":
        q, k, v, _ = (x[:1, :1, :, :4] for x in attention_inputs(device_type, length=3))
        return lambda q: fp8ext.attention(q, k, v, causal=True), q
    model = fp8ext.convert(plain_mlp(device_type), weights={"weights": "fp8"}.get(request.param))
    return lambda x: model(x)[:4], batch([32], device_type)


def test_jacrev_equals_autograd(function_and_input):
    function, x = function_and_input
    wanted = torch.autograd.functional.jacobian(function, x)
    assert wanted.any()
    assert torch.equal(torch.func.jacrev(function)(x), wanted)


def test_a_reader_of_fp8_weights_gets_their_values(device_type):
    layer = fp8ext.convert(plain_mlp(device_type), weights="fp8")[0]
    found = torch.func.jacrev(lambda x: layer.weight @ x)(batch([32], device_type))
    assert torch.equal(found, fp8ext.revert(layer).weight)


def test_other_derivatives_are_refused(function_and_input):
    function, x = function_and_input
    with pytest.raises(RuntimeError, match="fp8ext has no forward-mode derivative"):
        torch.func.jvp(function, (x,), (x,))
    forward_ad = torch.autograd.forward_ad
    with pytest.raises(RuntimeError, match="no forward-mode"), forward_ad.dual_level():
        function(forward_ad.make_dual(x, x))
    first = torch.func.grad(lambda x: function(x).sum())
    with pytest.raises(RuntimeError, match="fp8ext has no second derivative"):
        torch.func.grad(lambda x: first(x).sum())(x)


def test_what_vmap_cannot_loop_over_is_refused(device_type):
    x = batch([4, 32], device_type).requires_grad_()
    out = mlp(device=device_type)(x)
    for batched in (
        lambda: torch.func.vmap(lambda row: fp8ext.quantize(row).codes)(x),
        lambda: torch.func.vmap(lambda grad: torch.autograd.grad(out, x, grad))(out[None]),
        lambda: torch.autograd.grad(out, x, out[None], is_grads_batched=True),
    ):
        with pytest.raises(RuntimeError, match="fp8ext cannot batch"):
            batched()
