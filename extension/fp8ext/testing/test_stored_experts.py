"""Experts with FP8 weights, on a mock of transformers' interface."""

import copy
import pickle

import pytest
import torch

import fp8ext
from fp8ext._experts import interface
from fp8ext.testing.experts import LAYOUTS, LayerLoop, Mixture, MockExperts, routed
from fp8ext.testing.models import assert_same_state, warm_graph

COUNTS = [3, 0, 70, 17, 2]  # for the kernel, for none, for torch's GEMM, and rows without an expert


def stored(module, scaling="current"):
    return fp8ext.convert(copy.deepcopy(module), fp8ext.Recipe(scaling), weights="fp8")


def result_and_gradient(module, x, *routing):
    x = x.detach().requires_grad_()
    out = module(x, *routing)
    out.backward(torch.ones_like(out))
    return out, x.grad


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scaling", ["current", "rowwise", "blockwise"])
def test_stored_experts_equal_a_loop_over_layers(device_type, layout, scaling):
    plain = MockExperts(4, 160, 128, layout).to(device_type)
    experts, layers = stored(plain, scaling), stored(LayerLoop(plain), scaling)
    for projection, own in zip(interface.projections(experts), layers.layers):
        for expert, layer in enumerate(own):
            matrix, weight = experts.get_matrix(projection.name, expert), layer._fp8_weight()
            data = weight.data.t() if projection.is_transposed else weight.data
            assert torch.equal(matrix.codes, data)
            assert torch.equal(
                matrix.dequantize(), layer.weight.t() if plain.is_transposed else layer.weight
            )
    inputs = routed(COUNTS, 160, device_type)
    for ours, theirs in zip(
        *(result_and_gradient(module, *inputs) for module in (experts, layers))
    ):
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    if plain.has_bias:
        grads = [layer.bias.grad for layer in layers.layers[1]]
        grads[1] = torch.zeros_like(grads[0])
        torch.testing.assert_close(experts.down_proj_bias.grad, torch.stack(grads))


@pytest.mark.parametrize("layout", ["plain", "interleaved"])
@pytest.mark.parametrize("inner", [96, 128, 200])
def test_gate_and_up_keep_their_own_scales_exactly(layout, inner):
    torch.manual_seed(0)
    experts, given = stored(MockExperts(3, 160, inner, layout).to("meta")), {}
    experts.to_empty(device="cpu").clear_matrices("gate_up_proj", "cpu")
    experts.clear_matrices("down_proj", "cpu")
    for expert, granularity in enumerate(["tensor", (128, 128), "row"]):
        for part in (0, 1):
            given[expert, part] = fp8ext.quantize(torch.randn(inner, 160), granularity=granularity)
            experts.set_matrix("gate_up_proj", expert, given[expert, part], part)
        loaded = stored(MockExperts(3, 160, inner, layout))
        loaded.load_state_dict(experts.state_dict())
        for (number, part), matrix in given.items():
            found = loaded.get_matrix("gate_up_proj", number, part)
            assert torch.equal(found.codes, matrix.codes)
            assert torch.equal(found.scale_inv, matrix.scale_inv)
            values = loaded.gate_up_proj[number]
            half = values.t()[part::2] if experts.is_transposed else values.chunk(2)[part]
            assert torch.equal(half, matrix.dequantize())


def test_no_block_has_some_of_gate_and_some_of_up():
    plain = MockExperts(2, 32, 200)
    experts = stored(plain, "blockwise")
    for part, values in enumerate(plain.gate_up_proj[1].chunk(2)):
        alone = fp8ext.quantize(values, granularity=(128, 128), power_of_two=True)
        assert torch.equal(experts.get_matrix("gate_up_proj", 1, part).codes, alone.codes)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stored_experts_are_copied_loaded_and_reverted(layout):
    plain, x = Mixture(layout), torch.randn(9, 32)
    model = stored(plain, "rowwise")
    other = stored(Mixture(layout), "rowwise")
    other.load_state_dict(plain.state_dict())
    for same in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_state(same, model)
        assert torch.equal(same(x), model(x))
    assert other.bfloat16()(x.bfloat16()).dtype == other.experts.down_proj.dtype == torch.bfloat16
    assert torch.equal(other.experts.down_proj_scale_inv, model.experts.down_proj_scale_inv)
    reverted = fp8ext.revert(copy.deepcopy(model))
    assert vars(reverted.experts).keys() == vars(plain.experts).keys()
    assert reverted.state_dict().keys() == plain.state_dict().keys()
    torch.testing.assert_close(reverted(x), model(x))
    assert 0 < (model(x) - plain(x)).norm() < 0.1 * plain(x).norm()


def test_stored_experts_refuse_writes_and_bad_state():
    experts = stored(MockExperts(4, 32, 16))
    before = copy.deepcopy(experts)
    with pytest.raises(RuntimeError, match="stored as FP8"):
        experts.down_proj.data[0].zero_()
    with pytest.raises(RuntimeError, match="stored as FP8"):
        experts.down_proj = torch.nn.Parameter(torch.zeros(4, 32, 16))
    for key, value, said in [
        ("down_proj_scale_inv", torch.ones(4, 5, 1), "fit no blocks"),
        ("down_proj_scale_inv", torch.zeros(4, 1, 1), "must be positive"),
        ("down_proj", torch.zeros(4, 16, 32, dtype=torch.uint8), "its shape is"),
        ("down_proj", torch.zeros(4, 32, 16), "expected E4M3"),
    ]:
        with pytest.raises(RuntimeError, match=said):
            experts.load_state_dict({**stored(MockExperts(4, 32, 16)).state_dict(), key: value})
    assert_same_state(experts, before)


def test_a_graph_follows_the_routing_of_stored_experts(gpu):
    experts = stored(MockExperts(4, 32, 16, "interleaved").to(gpu), "rowwise")
    inputs, results = routed([3, 0, 1, 1, 1], 32, gpu), []
    with torch.no_grad():
        graph = warm_graph(lambda: results.append(experts(*inputs)))
        for own, new in zip(inputs, routed([0, 4, 0, 2], 32, gpu)):
            own.copy_(new)
        graph.replay()
        torch.testing.assert_close(results[-1], experts(*inputs))


def test_type_casts_neither_fp8_data_nor_scales():
    model, x = stored(torch.nn.Sequential(Mixture(), torch.nn.Linear(32, 8))), torch.randn(9, 32)
    cast, wanted = copy.deepcopy(model).type(torch.bfloat16), model.bfloat16()
    assert_same_state(cast, wanted)
    assert torch.equal(cast(x.bfloat16()), wanted(x.bfloat16()))
