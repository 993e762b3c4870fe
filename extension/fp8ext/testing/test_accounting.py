"""Which layers with their own forward are converted, and what is said of all other weights."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import fp8ext
from fp8ext.testing.experts import Mixture, MockExperts
from fp8ext.testing.models import batch


def as_falcon(self, x):
    product = x @ self.weight.T
    return product if self.bias is None else product + self.bias


PLAIN = {
    "falcon": as_falcon,
    "functional": lambda self, x: functional.linear(x, self.weight, bias=self.bias),
    "matmul": lambda self, x: self.bias + torch.matmul(x, self.weight.transpose(0, 1)),
}
OTHERS = {
    "no transpose": lambda self, x: x @ self.weight + self.bias,
    "no bias": lambda self, x: x @ self.weight.t(),
    "bias twice": lambda self, x: as_falcon(self, x) + self.bias,
    "residual": lambda self, x: x + functional.linear(x, self.weight, self.bias),
    "clamp": lambda self, x: functional.linear(x, self.weight, self.bias).clamp(max=1e30),
    "adapter": lambda self, x: functional.linear(x, self.weight + self.zeros, self.bias),
    "switch": lambda self, x: x if self.training else functional.linear(x, self.weight, self.bias),
    "mode": lambda self, x: (
        functional.linear(x, self.weight, self.bias) if torch.is_grad_enabled() else x
    ),
    "option": lambda self, x, add=True: functional.linear(
        x, self.weight, self.bias if add else None
    ),
    "pair": lambda self, x: (functional.linear(x, self.weight, self.bias), x),
}


def layer_with(forward, bias=True):
    layer = type("Own", (nn.Linear,), {"forward": forward})(16, 16, bias=bias)
    layer.zeros = torch.zeros(16, 16)
    return layer.eval()


@pytest.mark.parametrize("weights", [None, "fp8"])
@pytest.mark.parametrize(("name", "bias"), [*((name, True) for name in PLAIN), ("falcon", False)])
def test_a_plain_linear_forward_is_converted(name, bias, weights):
    layer, usual, x = layer_with(PLAIN[name], bias), nn.Linear(16, 16, bias), batch([4, 16])
    usual.load_state_dict(layer.state_dict())
    kind, expected = type(layer), fp8ext.convert(usual, weights=weights)(x)
    assert torch.equal(fp8ext.convert(layer, weights=weights)(x), expected)
    assert type(fp8ext.revert(layer)) is kind


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_forward_is_left_alone(name):
    model = fp8ext.convert(nn.Sequential(layer_with(OTHERS[name]), nn.Linear(16, 16)))
    assert fp8ext.stats(model).left_alone == {"0": "its forward is overridden"}


def test_a_call_of_super_is_as_plain_as_what_it_calls():
    def passing_to(base):
        class Passing(base):
            def forward(self, x):
                return super().forward(x)

        return Passing(16, 16)

    layers = [passing_to(nn.Linear), passing_to(type(layer_with(OTHERS["clamp"])))]
    assert list(fp8ext.stats(fp8ext.convert(nn.Sequential(*layers))).left_alone) == ["1"]


class StackedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(64, 32, 32))


class Overriding(MockExperts):
    def forward(self, *inputs):
        return 2 * super().forward(*inputs)


def test_every_weight_of_two_or_more_dimensions_is_accounted_for():
    model = nn.ModuleDict(
        {
            "tokens": nn.Embedding(8, 8),
            "conv": nn.utils.parametrize.register_parametrization(
                nn.Conv1d(2, 2, 3), "weight", nn.Tanh()
            ),
            "rnn": nn.RNNCell(2, 2),
            "moe": Mixture("ungated"),
            "own": Overriding(2, 4, 4),
            "wide": MockExperts(2, 4, 4).double(),
            "pair": nn.Bilinear(2, 2, 2),
            "lazy": nn.LazyLinear(4),
            "norm": nn.LayerNorm(4),
        }
    )
    model.pos_embed = nn.Parameter(torch.zeros(1, 4, 4))
    before = fp8ext.stats(model).left_alone
    found = fp8ext.stats(fp8ext.convert(model))
    assert [layer.name for layer in found.layers] == [
        "moe.experts.up_proj",
        "moe.experts.down_proj",
    ]
    assert found.left_alone == {
        **dict.fromkeys(["pos_embed", "tokens"], "embedding"),
        "conv": "convolution",
        **dict.fromkeys(["rnn.weight_ih", "rnn.weight_hh"], "recurrent layer"),
        "moe.gate": "router",
        **dict.fromkeys(["moe.experts.up_proj_bias", "moe.experts.down_proj_bias"], "bias"),
        **dict.fromkeys(["own.gate_up_proj", "own.down_proj"], "its forward is overridden"),
        **dict.fromkeys(["wide.gate_up_proj", "wide.down_proj"], "its weight is torch.float64"),
        "pair": "Bilinear uses it directly, and not through a linear layer",
        "lazy": "it is lazy, and has not run yet",
    }
    assert before["moe.experts.up_proj"] == "convert has not seen it"
    assert fp8ext.stats(copy.deepcopy(model["moe"])).left_alone["gate"] == "router"


def test_the_warning_begins_with_the_largest_cause():
    block = nn.ModuleDict({"router": nn.Linear(32, 64), "experts": StackedExperts()})
    model = nn.Sequential(nn.Embedding(9999, 32), block, nn.Linear(32, 64))
    with pytest.warns(UserWarning, match="converted only") as said:
        fp8ext.convert(model)
    assert str(said[0].message) == (
        "fp8ext.convert converted only 3% of the model's weights (1 left alone: StackedExperts "
        "does not use the experts interface of transformers, 94%; 1 left alone: router, 3%)."
    )
    assert said[0].filename == __file__


def test_fusion_leaves_the_experts_activation_alone():
    found = fp8ext.stats(fp8ext.convert(Mixture(), fuse=True))
    assert found.left_alone["experts.act_fn"] == "not fused: experts cast its result for themselves"


@pytest.mark.parametrize("key", ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"])
@pytest.mark.parametrize("pattern", ["mlp", "mlp.wo", "wo.weight", "0.*.wo"])
def test_fp8_weights_leave_what_transformers_keeps_in_float32(key, pattern):
    layers = {"mlp": nn.ModuleDict({"wo": nn.Linear(8, 8)}), "mlp_word": nn.Linear(8, 8)}
    model = nn.Sequential(nn.ModuleDict(layers))
    setattr(model, key, [pattern])
    found = fp8ext.stats(fp8ext.convert(model, weights="fp8"))
    assert found.left_alone == {"0.mlp.wo": "its model keeps it in high precision"}
