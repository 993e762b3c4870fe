"""convert, revert and stats."""

import copy
import warnings

import pytest
import torch
from torch import nn

import fp8ext
from fp8ext._native import compat
from fp8ext.testing.models import Conv1D, batch, mlp, plain_mlp


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Named(nn.Linear):
    pass


def module(**children):
    parent = nn.Module()
    for name, child in children.items():
        parent.add_module(name, child)
    return parent


def language_model():
    def linear():
        return nn.Linear(16, 16)

    lora = module(base_layer=linear(), lora_A=nn.ModuleDict({"default": linear()}))
    experts = module(gate=linear(), experts=nn.ModuleList([module(gate=linear())]))
    block = module(
        proj=lora, moe=experts, router=linear(), output=Conv1D(16, 16), odd=Doubling(16, 16)
    )
    block.add_module("attention", nn.MultiheadAttention(16, 2))
    block.add_module("named", Named(16, 16))
    model = module(embed=nn.Embedding(16, 16), blocks=nn.ModuleList([block]), tied=linear())
    model.tied.weight = model.embed.weight
    model.add_module("lm_head", module(base_layer=linear()))
    model.add_module("unembed", linear())
    model.get_output_embeddings = lambda: model.unembed
    return model


IMPOSSIBLE = {
    "blocks.0.odd": "its forward is overridden",
    "embed": "embedding",
    "blocks.0.attention.in_proj_weight": "nn.MultiheadAttention uses it directly",
    "blocks.0.attention.out_proj": "nn.MultiheadAttention bypasses its forward",
}


def test_what_is_left_alone_and_why():
    found = fp8ext.stats(fp8ext.convert(language_model()))
    converted = ["proj.base_layer", "moe.experts.0.gate", "output", "named"]
    assert [layer.name for layer in found.layers] == [f"blocks.0.{name}" for name in converted]
    assert found.left_alone == {
        **IMPOSSIBLE,
        "blocks.0.proj.lora_A.default": "LoRA adapter",
        **dict.fromkeys(["blocks.0.moe.gate", "blocks.0.router"], "router"),
        **dict.fromkeys(["tied", "lm_head.base_layer", "unembed"], "output head"),
    }


def test_a_filter_replaces_only_the_defaults():
    model = fp8ext.convert(language_model(), filter=lambda name, _: name != "tied")
    assert fp8ext.stats(model).left_alone == {**IMPOSSIBLE, "tied": "the filter declined it"}


def test_a_filter_that_raises_changes_nothing():
    model = plain_mlp()
    with pytest.raises(KeyError):
        fp8ext.convert(model, filter=lambda name, _: {"0": True}[name])
    assert type(model[0]) is nn.Linear


def test_layers_keep_what_they_had():
    shared, calls = Named(32, 32), []
    model = nn.Sequential(shared, Conv1D(32, 32), nn.Linear(32, 32), shared)
    model[2].weight = shared.weight
    model[1].requires_grad_(False)
    shared.register_forward_hook(lambda *_: calls.append(1))
    x, layers, parameters = batch([16, 32]), list(model), list(model.parameters())
    before = model(x), copy.copy(vars(shared)), list(map(type, model))

    assert fp8ext.convert(model, fp8ext.Recipe("delayed")) is model
    assert all(a is b for a, b in zip([*model, *model.parameters()], layers + parameters))
    assert all(map(isinstance, model, before[2]))
    assert isinstance(model[2], fp8ext.Linear)
    assert [p.requires_grad for p in parameters] == [True, True, False, False, True]
    assert 0 < (model(x) - before[0]).norm() < 0.1 * before[0].norm()
    assert len(calls) == 4

    assert fp8ext.revert(model) is model
    assert torch.equal(model(x), before[0])
    assert (vars(shared).keys(), list(map(type, model))) == (before[1].keys(), before[2])


def test_only_a_forward_that_is_the_layers_own_may_be_on_the_instance():
    model, x = plain_mlp(), batch([4, 32])
    model[0].forward = model[0].forward  # as accelerate leaves it when it removes its hook
    model[2].forward = nn.Linear(48, 32).forward
    assert fp8ext.stats(fp8ext.convert(model)).left_alone == {"2": "its forward is overridden"}
    assert torch.equal(model[0](x), mlp()[0](x))


def test_converting_again_changes_the_recipe():
    model = fp8ext.convert(mlp("current"), fp8ext.Recipe("delayed"))
    state = model[0].fp8_state
    assert fp8ext.convert(model, fp8ext.Recipe("delayed"))[0].fp8_state is state
    assert "fp8=delayed" in repr(model)


def test_a_transformer_stays_in_fp8_for_inference():
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).eval()
    x, mask = batch([2, 8, 32]), torch.zeros(2, 8, dtype=torch.bool)
    switches = copy.copy(vars(model.layers[0]))
    with torch.no_grad():
        fp8ext.convert(model)(x, src_key_padding_mask=mask)
    assert [layer.input is not None for layer in fp8ext.stats(model).layers] == [True, True]
    assert vars(fp8ext.revert(model).layers[0]) == switches


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (nn.Conv2d(3, 3, 3), "converted nothing"),
        (nn.MultiheadAttention(8, 2), "nothing .1 left alone: nn.MultiheadAttention"),
        (nn.Linear(8, 8).double(), "its weight is torch.float64"),
        (nn.Sequential(nn.Conv2d(32, 32, 3), nn.Linear(32, 32)), "only 10% of the model's weights"),
    ],
)
def test_converting_little_warns(model, said):
    with pytest.warns(UserWarning, match=said):
        fp8ext.convert(model)


def test_converting_enough_does_not_warn():
    model = module(embed=nn.Embedding(999, 8), body=nn.Linear(8, 8), head=nn.Linear(8, 999))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert isinstance(fp8ext.convert(model).body, fp8ext.Linear)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"recipe must be an fp8ext\.Recipe, not 'delayed'"):
        fp8ext.convert(plain_mlp(), "delayed")
    with pytest.raises(TypeError, match="filter must be a function"):
        fp8ext.convert(plain_mlp(), filter=["0"])
    for function in (fp8ext.convert, fp8ext.revert, fp8ext.step, fp8ext.invalidate, fp8ext.stats):
        with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, not dict"):
            function({})


def test_stats_count_saturated_and_flushed_values(device):
    layer = fp8ext.Linear(32, 16, recipe=fp8ext.Recipe("delayed")).to(device)
    assert fp8ext.stats(layer).layers[0].input is None
    x = torch.ones(40, 32, device=device)
    layer(x)
    fp8ext.step(layer)
    x[:10], x[10:15], x[15:20] = 7, 1e-7, 0
    layer(x).sum().backward()
    before = layer.fp8_state.clone()

    found = fp8ext.stats(layer)

    assert found.layers[0].input == fp8ext.TensorStats(7, 448, 0.25, 0.125)
    assert found.layers[0].gradient == fp8ext.TensorStats(1, 57344, 0, 0)
    assert found.layers[0].weight.amax == layer.weight.abs().max()
    assert torch.equal(layer.fp8_state, before)
    row = ["(model)", "delayed", found.layers[0].backend, "input", "7", "448", "25.00%", "12.50%"]
    assert str(found).splitlines()[1].split() == row


def test_stats_sample_a_large_tensor(device, scaling):
    layer = fp8ext.Linear(256, 16, recipe=fp8ext.Recipe(scaling)).to(device)
    x = torch.full((1024, 256), 2.0, device=device)
    x[:, 64:128] = 1e-9  # whole columns, which a sample with a fixed stride would misjudge
    layer(x)
    found = fp8ext.stats(layer).layers[0].input
    assert (found.amax, found.saturated) == (2, 0)
    assert found.flushed == pytest.approx(0.25, abs=0.05)


def test_revert_leaves_no_layer_half_done():
    model = mlp()
    model[0].kept_forward = model[0].forward
    nn.utils.parametrize.register_parametrization(model[2], "weight", nn.Identity())
    with pytest.raises(ValueError, match="2 is a ParametrizedLinear"):
        fp8ext.revert(model)
    nn.utils.parametrize.remove_parametrizations(model[2], "weight")
    x = batch([4, 32])
    assert torch.equal(fp8ext.revert(model)[0].kept_forward(x), plain_mlp()[0](x))


def test_asking_for_fp8_all_gather_where_it_cannot_work():
    model = nn.Sequential(nn.Linear(4, 4))
    if compat.why_no_fp8_gather():
        with pytest.raises(RuntimeError, match=r"FSDP2 of PyTorch 2\.6 or newer, and this is"):
            fp8ext.convert(model, all_gather=True)
    else:
        with pytest.warns(UserWarning, match="gathers it in high precision"):
            fp8ext.convert(model, fp8ext.Recipe("rowwise"), all_gather=True)
