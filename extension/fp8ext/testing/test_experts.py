"""Experts that train in FP8, on a mock of transformers' interface."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8ext
from fp8ext._experts import function, interface
from fp8ext._experts.routing import Groups
from fp8ext._native import compat
from fp8ext._scaling.amax_history import SCALE
from fp8ext.testing.experts import LAYOUTS, LayerLoop, Mixture, MockExperts, routed
from fp8ext.testing.models import assert_same_state, sgd, train

COUNTS = [130, 0, 17, 1, 2]  # the last are routed to no expert


def converted(module, scaling="current", **options):
    return fp8ext.convert(copy.deepcopy(module), fp8ext.Recipe(scaling, history=4, **options))


def run(module, x, index, weights):
    """Return the output, and the gradients of the tokens and the routing weights."""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    out = module(x, index, weights)
    out.backward(torch.sign(x.detach()).to(out.dtype))
    return out, x.grad, weights.grad


def stacked_gradients(layers, name):
    own = [getattr(layer, name) for layer in layers]
    return torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in own])


def assert_equals_loop(plain, scaling, steps, **options):
    experts, loop = (
        converted(plain, scaling, **options),
        converted(LayerLoop(plain), scaling, **options),
    )
    names, like = interface.weight_names(plain), plain.down_proj
    hidden = like.shape[2 if plain.is_transposed else 1]
    for step, counts in enumerate(steps):
        x, *routing = routed(counts, hidden, like.device, like.dtype)
        results = [run(module, x * 2**step, *routing) for module in (experts, loop)]
        assert list(map(torch.equal, *results)) == [True] * 3
        for name, layers in zip(names, loop.layers):
            if like.requires_grad:
                assert torch.equal(getattr(experts, name).grad, stacked_gradients(layers, "weight"))
            if plain.has_bias:  # whose terms are added in another order
                sums = interface.bias_of(experts, name).grad
                torch.testing.assert_close(
                    sums,
                    stacked_gradients(layers, "bias"),
                    rtol=torch.finfo(like.dtype).eps,
                    atol=1e-4,
                )
            for module in (experts, layers) if name == names[1] else (layers,):
                fp8ext.step(module)
                module.zero_grad(set_to_none=True)
        for name, layers in zip(names, loop.layers) if scaling == "delayed" else ():
            histories = torch.stack([layer.fp8_state for layer in layers])
            assert torch.equal(getattr(experts, f"{name}_fp8_state"), histories)
    return experts, loop


def test_experts_equal_a_loop_over_layers(gemm, scaling):
    """All GEMMs give the same bits, so their FP8 operands and scales are the same."""
    torch.manual_seed(0)
    plain = MockExperts(4, 192, 32).to(gemm, torch.bfloat16)
    assert_equals_loop(plain, scaling, [COUNTS, [3, 5, 0, 0, 0]])


@pytest.mark.parametrize("layout", ["interleaved", "ungated"])
def test_other_layouts_equal_the_loop(device_type, scaling, layout):
    plain = MockExperts(3, 32, 16, layout).to(device_type)
    assert_equals_loop(plain, scaling, [[0, 19, 3], [2, 20, 0]], margin=1)


@pytest.mark.parametrize("layout", ["plain", "interleaved"])
def test_odd_sizes_equal_the_loop(device_type, scaling, layout):
    """Here a GEMM may add in another order, for its result's address. So every sum is exact."""

    def narrow(*shape):
        sizes = 2 ** (2 * torch.rand(shape)) * (2 * torch.randint(2, shape) - 1)
        return (sizes / 8).to(device_type, torch.float16)

    plain = MockExperts(3, 21, 133, layout).to(device_type, torch.float16)
    plain.down_proj.data = narrow(*plain.down_proj.shape)
    experts, layers = converted(plain, scaling), converted(LayerLoop(plain), scaling).layers[1]
    x, grad, bounds = (
        narrow(22, 133).requires_grad_(),
        narrow(22, 21),
        torch.tensor([0, 19, 19, 22, 22]),
    )
    ours = experts._fp8_project("down_proj", x, Groups(None, bounds.to(device_type), bounds))
    theirs = torch.cat([layers[0](x[:19]), layers[2](x[19:])])
    assert torch.equal(ours, theirs)
    found = torch.autograd.grad(ours, [x, experts.down_proj], grad)
    theirs.backward(grad)
    assert torch.equal(found[0], x.grad)
    assert torch.equal(found[1], stacked_gradients(layers, "weight"))


def test_frozen_experts_equal_the_loop(device_type, scaling):
    plain = MockExperts(3, 32, 16).to(device_type).requires_grad_(False)
    experts, _ = assert_equals_loop(plain, scaling, [[4, 0, 18]])
    assert experts.down_proj.grad is None


def test_the_saved_input_is_each_expert_s_own_fp8_data():
    experts, kept = converted(MockExperts(3, 32, 16)), []
    x, index, weights = routed([16, 0, 32], 32)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        experts(x, index, weights)
    data = next(tensor for tensor in kept if tensor.dtype == torch.uint8).view(-1, 32)
    for expert, top in ((0, 0), (2, 48)):
        own = fp8ext.quantize(x[torch.where(index == expert)[0]]).codes
        assert torch.equal(data[top : top + len(own)], own)


def test_stats_merge_those_of_the_experts(device_type, scaling):
    experts, loop = assert_equals_loop(MockExperts(3, 32, 16).to(device_type), scaling, [[9, 0, 5]])
    found = fp8ext.stats(experts).layers
    assert [layer.name for layer in found] == ["gate_up_proj", "down_proj"]
    for merged, layers in zip(found, loop.layers):
        for role in ("input", "weight", "gradient"):
            own = list(filter(None, (getattr(x, role) for x in fp8ext.stats(layers).layers)))
            assert len(own) == (3 if role == "weight" else 2)
            assert getattr(merged, role) == fp8ext.TensorStats(
                max(row.amax for row in own),
                min(row.scale for row in own),
                sum(row.saturated for row in own) / len(own),
                sum(row.flushed for row in own) / len(own),
            )


@pytest.mark.parametrize("weights", [None, "fp8"])
def test_a_batch_may_have_no_tokens_for_any_expert(device_type, weights):
    experts = fp8ext.convert(MockExperts(3, 32, 16, "ungated").to(device_type), weights=weights)
    for counts in ([0, 0, 0], [0, 0, 0, 4]):
        inputs = routed(counts, 32, device_type)
        results = run(experts, *inputs)
        assert results[0].shape == inputs[0].shape
        gradients = [p.grad for p in experts.parameters() if p.requires_grad]
        assert not any(tensor.any() for tensor in (*results, *gradients))


def test_an_overflow_spoils_only_its_expert_s_tokens(device_type, scaling):
    experts = converted(MockExperts(2, 32, 16).to(device_type), scaling)
    x, index = torch.randn(8, 32), torch.arange(8)[:, None] % 2
    x[0, 0] = torch.inf
    out = experts(*(tensor.to(device_type) for tensor in (x, index, torch.ones(8, 1)))).cpu()
    assert out[0].isnan().all()
    assert out[1::2].isfinite().all()


@pytest.mark.parametrize("weights", [None, "fp8"])
def test_autocast_sets_the_type_of_the_gemms(device_type, weights):
    plain = MockExperts(3, 32, 16, "interleaved").to(device_type)
    inputs, results = routed([9, 0, 5], 32, device_type), []
    for module in (copy.deepcopy(plain), LayerLoop(plain)):
        with torch.autocast(device_type, dtype=torch.bfloat16):
            results.append(fp8ext.convert(module, weights=weights)(*inputs))
        results[-1].sum().backward()
    assert results[0].dtype == torch.float32
    assert torch.equal(*results)
    assert not torch.equal(results[0], module(*inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(device_type, reentrant):
    model = converted(Mixture().to(device_type), "delayed")
    other = copy.deepcopy(model)
    again = functools.partial(checkpoint, other, use_reentrant=reentrant)
    assert train(model, sgd(model), range(2)) == train(other, sgd(other), range(2), run=again)
    assert_same_state(model, other)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_resumes_from_copies_and_state_dicts(layout):
    plain = Mixture(layout)
    model, loaded = converted(plain, "delayed"), converted(Mixture(layout), "delayed")
    train(model, sgd(model), range(2))
    assert model.experts.down_proj_fp8_state.shape == (4, 3, 8)
    assert len(model.experts.down_proj_fp8_state[:, 1, SCALE].unique()) == 4
    loaded.load_state_dict(model.state_dict())
    copies = [loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    losses = train(model, sgd(model), range(2, 4))
    for other in copies:
        assert train(other, sgd(other), range(2, 4)) == losses
        assert_same_state(model, other)
    longer = fp8ext.convert(Mixture(layout), fp8ext.Recipe("delayed", history=9))
    longer.load_state_dict(model.state_dict())
    scales = [m.experts.down_proj_fp8_state[..., SCALE] for m in (longer, model)]
    assert torch.equal(*scales)
    with pytest.raises(RuntimeError, match=r"down_proj_fp8_state: its shape .* not \(4, 3, 4 \+"):
        loaded.load_state_dict(
            {**model.state_dict(), "experts.down_proj_fp8_state": torch.ones(3, 8)}
        )
    model.load_state_dict(plain.state_dict())
    assert not model.experts.down_proj_fp8_state[..., SCALE].any()
    assert vars(fp8ext.revert(model).experts).keys() == vars(plain.experts).keys()
    assert torch.equal(model(torch.ones(2, 32)), plain(torch.ones(2, 32)))


def test_experts_are_built_on_the_meta_device():
    plain, x = Mixture(), torch.randn(5, 32)
    model = converted(copy.deepcopy(plain).to("meta"), "delayed")
    assert model.experts(*routed([2, 2], 32, "meta")).shape == (2, 32)
    model.to_empty(device="cpu").load_state_dict(plain.state_dict())
    assert torch.equal(model(x), converted(plain, "delayed")(x))


@pytest.mark.skipif(not compat.CAN_COMPILE, reason="needs PyTorch 2.4")
@pytest.mark.parametrize(("scaling", "weights"), [("delayed", None), ("rowwise", "fp8")])
def test_compiled_experts_equal_eager_ones(device_type, scaling, weights):
    eager = Mixture("interleaved").to(device_type)
    model = copy.deepcopy(fp8ext.convert(eager, fp8ext.Recipe(scaling), weights=weights))
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert train(eager, sgd(eager), range(2)) == train(
        model, sgd(model), range(2), run=compiled.forward
    )
    assert_same_state(eager, model)


@pytest.mark.skipif(not compat.CAN_COMPILE, reason="needs PyTorch 2.4")
def test_the_compiler_is_told_the_true_sizes(device_type, scaling):
    passes = converted(MockExperts(3, 70, 9).to(device_type), scaling)._fp8_projections["down_proj"]
    x, weight = torch.randn(150, 9, device=device_type), torch.randn(3, 70, 9, device=device_type)
    bounds = torch.tensor([0, 20, 20, 150, 150])
    options = torch.float32, True, True, True, 1, passes.scaling.recipe.has_one_scale
    inputs = x, weight, None, bounds.to(device_type), bounds, passes.handle, *options
    results = function._fake_forward(*inputs), function._forward(*inputs)
    fake, real = ([(t.shape, t.stride(), t.dtype, t.device) for t in own] for own in results)
    assert fake == real


@pytest.mark.skipif(compat.RELEASE < (2, 0), reason="needs PyTorch 2.0")
@pytest.mark.parametrize("weights", [None, "fp8"])
def test_torch_func_gives_each_sample_s_gradient(weights):
    model, x = fp8ext.convert(Mixture(), weights=weights), torch.randn(3, 6, 32)
    found = torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))(x)
    for gradient, sample in zip(found, x.requires_grad_()):
        torch.testing.assert_close(gradient, torch.autograd.grad(model(sample).sum(), sample)[0])


@pytest.mark.parametrize("weights", [None, "fp8"])
def test_bad_input_is_named(weights):
    experts = fp8ext.convert(MockExperts(3, 32, 16), weights=weights)
    x, index, shares = routed([2, 2, 2], 32)
    for inputs, kind, said in [
        ((x[:, :8], index, shares), ValueError, "takes 32 features"),
        ((x, index[:2], shares), ValueError, "tokens x top k"),
        ((x, shares, shares), TypeError, "must be integers"),
        ((x.double(), index, shares), TypeError, "not torch.float64"),
        ((x, index + 2, shares), IndexError, "does not exist: there are 3"),
        ((x, index - 1, shares), IndexError, "does not exist"),
    ]:
        with pytest.raises(kind, match=said):
            experts(*inputs)


def test_experts_that_have_changed_are_refused():
    experts, inputs = converted(MockExperts(3, 32, 16)), routed([2, 2], 32)
    with pytest.raises(TypeError, match=r"gate_up_proj is torch\.bfloat16"):
        copy.deepcopy(experts).bfloat16()(*inputs)
    experts.gate_up_proj = nn.Parameter(experts.gate_up_proj[:2])
    with pytest.raises(ValueError, match="has 2 experts, but had 3"):
        experts(*inputs)


def test_a_graph_refuses_experts_that_train(gpu):
    experts, inputs = converted(MockExperts(3, 32, 16).to(gpu)), routed([2, 2], 32, gpu)
    refusal = pytest.raises(RuntimeError, match="cannot capture experts")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), refusal:
        experts(*inputs)


def test_a_filter_chooses_experts_too():
    def why(filter):
        model = nn.Sequential(Mixture(), nn.Linear(32, 32))
        return fp8ext.stats(fp8ext.convert(model, filter=filter)).left_alone.get(
            "0.experts.down_proj"
        )

    assert why(lambda name, _: True) is None
    assert why(lambda name, _: "experts" not in name) == "the filter declined it"
    assert "cannot judge experts" in why(lambda _, layer: layer.in_features > 8)
    assert "KeyError('0.experts')" in why(lambda name, _: {"0.gate": False, "1": True}[name])
