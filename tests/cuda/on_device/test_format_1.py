"""Pickles, checkpoints and exported folders of format 1 open, and new pickles name stable paths.

`write_samples` made tests/samples/fp8ext-1/ under commit 9047ba8. Those files never change, and
name this module's classes.
"""

import inspect
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from torch import nn

import fp8ext
from fp8ext.testing.models import Conv1D, assert_same_state, batch, filled

SAMPLES = Path(__file__).parents[2] / "samples/fp8ext-1"
RECIPES = {
    "current": fp8ext.Recipe(power_of_two=True),
    "delayed": fp8ext.Recipe("delayed", history=3, margin=1, cache_weights=True),
    "rowwise": fp8ext.Recipe("rowwise", cache_weights=True),
    "blockwise": fp8ext.Recipe("blockwise", format="hybrid"),
}
WEIGHT_ONLY = ["current", "rowwise", "blockwise"]
FUNCTIONS = ["amax", "attention", "dequantize", "quantize", "sequence_slice"]
X = batch([4, 8])


class Subclass(nn.Linear):
    pass


class Transposed(Conv1D):
    pass


class OwnFp8Linear(fp8ext.Linear):
    pass


class Adapter(nn.Module):
    """As PEFT wraps a layer."""

    def __init__(self):
        super().__init__()
        self.base_layer, self.merged_adapters = nn.Linear(8, 8), []

    def forward(self, x):
        return self.base_layer(x)


class Model(nn.Sequential):
    base_model_prefix = ""  # as the models of transformers have


def plain_model():
    model = Model(nn.Linear(8, 8), Subclass(8, 8), Transposed(8, 8), Adapter())
    model.add_module("lm_head", nn.Linear(8, 8))
    return filled(model)


def train(model):
    model(X * 3).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    model.zero_grad(set_to_none=True)
    return model


def new_objects():
    models = {name: fp8ext.convert(plain_model(), recipe) for name, recipe in RECIPES.items()}
    models["own class"] = OwnFp8Linear(8, 8, recipe=RECIPES["delayed"])
    for model in models.values():
        train(train(model))
    for name in WEIGHT_ONLY:
        models[f"{name} weights"] = fp8ext.convert(plain_model(), RECIPES[name], weights="fp8")
    with torch.no_grad():
        outputs = {name: model(X) for name, model in models.items()}
    return {
        "models": models,
        "outputs": outputs,
        "states": {name: model.state_dict() for name, model in models.items()},
        "recipes": RECIPES,
        "quantized": [
            fp8ext.quantize(X, "e4m3", transpose=True),
            fp8ext.quantize(X, "e5m2", granularity=(2, 4)),
        ],
        "stats": fp8ext.stats(models["delayed"]),
        "callables": [fp8ext.Linear, *(getattr(fp8ext, name) for name in FUNCTIONS)],
    }


def write_samples(folder):
    objects = new_objects()
    torch.save(objects, folder / "objects.pt")
    torch.save(objects["states"]["delayed"], folder / "checkpoint.pt")
    fp8ext.save_pretrained(objects["models"]["current weights"][:3], folder / "exported")


def load(file):
    has_option = "weights_only" in inspect.signature(torch.load).parameters
    return torch.load(file, **({"weights_only": False} if has_option else {}))


@pytest.fixture(params=["format 1", "saved again"])
def saved(request):
    objects = load(SAMPLES / "objects.pt")
    if request.param == "format 1":
        return objects
    torch.save(objects, file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


def test_pickled_models_keep_their_classes_state_and_output(saved):
    new = new_objects()["models"]
    assert list(saved["models"]) == list(new)
    for name, model in saved["models"].items():
        assert list(map(type, model.modules())) == list(map(type, new[name].modules()))
        state = model.state_dict()
        assert list(state) == list(saved["states"][name])
        assert all(map(torch.equal, state.values(), saved["states"][name].values()))
        with torch.no_grad():
            assert torch.allclose(model(X), saved["outputs"][name])


@pytest.mark.parametrize("name", RECIPES)
def test_a_pickled_model_trains_on_like_one_from_its_state_dict(saved, name):
    model, resumed = saved["models"][name], fp8ext.convert(plain_model(), RECIPES[name])
    resumed.load_state_dict(model.state_dict())
    assert model[0].recipe == RECIPES[name]
    assert fp8ext.stats(model).left_alone == {"lm_head": "output head"}
    assert_same_state(train(model), train(resumed))
    assert list(map(type, fp8ext.revert(model))) == list(map(type, plain_model()))


def test_a_pickled_model_notices_a_merge(saved):
    adapter = saved["models"]["delayed"][3]
    assert adapter.state_dict()["base_layer.fp8_state"][1, 1:].any()
    adapter.merged_adapters.append("default")
    assert not adapter.state_dict()["base_layer.fp8_state"][1, 1:].any()


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_pickled_fp8_weights_keep_their_guards_until_reverted(saved, name):
    model = saved["models"][f"{name} weights"]
    for refused in (model.save_pretrained, model[3].merge):
        with pytest.raises(RuntimeError, match="FP8 weights"):
            refused()
    fp8ext.revert(model)
    assert not hasattr(model, "save_pretrained")
    assert not hasattr(model[3], "merge")
    assert not model[3]._forward_pre_hooks


def test_other_pickled_objects(saved):
    new = new_objects()
    assert saved["recipes"] == RECIPES
    assert saved["callables"] == new["callables"]
    assert isinstance(saved["stats"].layers[0].input, fp8ext.TensorStats)
    assert str(saved["stats"]).split()[:2] == ["layer", "scaling"]
    for q, wanted in zip(saved["quantized"], new["quantized"]):
        assert repr(q) == repr(wanted)
        assert torch.equal(q.transposed().dequantize(), wanted.dequantize().t())


def test_a_checkpoint_keeps_its_amax_histories():
    state = load(SAMPLES / "checkpoint.pt")
    model = fp8ext.convert(plain_model(), RECIPES["delayed"])
    model.load_state_dict(state)
    assert state["0.fp8_state"][:, 4:6].all()
    assert all(torch.equal(tensor, state[key]) for key, tensor in model.state_dict().items())


def test_an_exported_folder_loads_and_is_written_alike(tmp_path):
    model = fp8ext.convert(plain_model(), RECIPES["current"], weights="fp8")[:3]
    fp8ext.save_pretrained(model, tmp_path)
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / name).read_bytes() == (SAMPLES / "exported" / name).read_bytes()
    loaded = fp8ext.load_pretrained(SAMPLES / "exported", plain_model()[:3])
    assert_same_state(fp8ext.revert(loaded), fp8ext.revert(model))


def test_pickles_name_only_paths_that_no_move_changes(saved):
    operations = pickletools.genops(pickle.dumps([saved, new_objects()], protocol=2))
    names = {name for op, name, _ in operations if op.name == "GLOBAL" and "fp8ext" in name}
    public = ["LayerStats", "Linear", "QuantizedTensor", "Recipe", "Stats", "TensorStats"]
    private = ["AmaxReductionGroup", "Fp8Layer", "LinearPasses", "WeightOnlyLayer", "new_layer"]
    private += ["allow_forward", "refuse_method"]
    assert names == {
        *(f"fp8ext {name}" for name in public + FUNCTIONS),
        *(f"fp8ext._pickles {name}" for name in private),
    }
