"""State dicts, files, and moves between types and devices."""

import io
import pickle

import pytest
import torch

import fp8ext
from fp8ext._native.compat import RELEASE
from fp8ext._scaling.amax_history import RING, SCALE
from fp8ext.testing.models import assert_same_state, batch, mlp, plain_mlp, train

# fp8_state in format 1, with a history of 3. Later releases must read it as it is.
FORMAT_1 = [
    [1, 1, 56, 0, 2, 8, 4],
    [1, 1, 896, 0, 0.5, 0.5, 0.25],
    [1, 2, 57344, 3, 1, 0.5, 0],
]


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def through_a_file(content, safe_from=(1, 13)):
    file = io.BytesIO()
    torch.save(content, file)
    file.seek(0)
    return torch.load(file, **({"weights_only": True} if safe_from <= RELEASE else {}))


def test_plain_state_dicts_load_strictly_both_ways(scaling):
    model, plain = mlp(scaling), plain_mlp()
    train(model, adam(model), range(2))
    extra = ["0.fp8_state", "2.fp8_state"] if scaling == "delayed" else []
    assert sorted(model.state_dict()) == sorted([*plain.state_dict(), *extra])
    plain.load_state_dict(fp8ext.revert(model).state_dict())
    model = mlp(scaling)
    train(model, adam(model), range(1))
    model.load_state_dict(plain.state_dict())
    assert_same_state(model, fp8ext.convert(plain, fp8ext.Recipe(scaling)))


def test_a_resumed_run_equals_the_unbroken_one(device_type, scaling):
    model, resumed = (mlp(scaling, device_type, history=3, cache_weights=True) for _ in range(2))
    optimizer, other = adam(model), adam(resumed)
    train(model, optimizer, range(4))
    # The safe loader of 1.13 knows no floats, such as the learning rate.
    saved = through_a_file(model.state_dict()), through_a_file(optimizer.state_dict(), (2, 0))
    assert {type(value) for value in saved[0].values()} == {torch.Tensor}
    losses = train(model, optimizer, range(4, 9))
    train(resumed, other, range(1))
    resumed.load_state_dict(saved[0])
    other.load_state_dict(saved[1])
    assert train(resumed, other, range(4, 9)) == losses
    assert_same_state(model, resumed)
    assert len(saved[0]) == len(model.state_dict())  # loading took nothing out of it


def loaded(state, **options):
    layer = fp8ext.Linear(4, 4, recipe=fp8ext.Recipe("delayed", **options))
    layer.load_state_dict({**layer.state_dict(), "fp8_state": torch.tensor(state)})
    return layer


def test_a_state_of_format_1_opens_whole():
    layer = loaded(FORMAT_1, history=3)
    assert layer.fp8_state.tolist() == FORMAT_1
    fp8ext.step(layer)
    assert layer.fp8_state[2].tolist() == [1, 0, pytest.approx(57344 / 3), 0, 1, 0.5, 3]


def test_a_state_fits_another_history_and_margin():
    assert loaded(FORMAT_1, history=2).fp8_state[0].tolist() == [1, 0, 112, 0, 4, 2]
    longer = loaded(FORMAT_1, history=4, margin=1).fp8_state
    assert (longer[0, RING:].tolist(), longer[0, SCALE]) == ([0, 8, 4, 2], 28)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ([[2.0] * 7] * 3, "it has format 2"),
        ([1.0] * 7, r"its shape is \(7,\)"),
        ([[1, 0, 0, 0, float("nan")]] * 3, "it holds"),
    ],
)
def test_a_bad_state_is_named(state, cause):
    with pytest.raises(RuntimeError, match=f"fp8_state: {cause}"):
        loaded(state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("weights", [[0.1] * 10, [1 / 7] * 7, [n / 55 for n in range(1, 11)]])
def test_a_weighted_mean_of_checkpoints_loads(weights, dtype):
    mean = sum(weight * torch.tensor(FORMAT_1, dtype=dtype) for weight in weights)
    state = loaded(mean.tolist(), history=3).fp8_state
    assert state[:, :SCALE].tolist() == [row[:SCALE] for row in FORMAT_1]
    assert torch.equal(state[:, RING:], mean[:, RING:].float())
    assert state[0, SCALE] == torch.tensor(448.0) / mean[0, RING:].float().max()


def test_a_partial_load_keeps_the_history():
    layer = loaded(FORMAT_1, history=3)
    layer.load_state_dict({"bias": torch.zeros(4)}, strict=False)
    assert layer.fp8_state.tolist() == FORMAT_1


def test_the_state_is_no_buffer_and_stays_float32(device_type):
    layer = loaded(FORMAT_1, history=3).half().to(device_type).to(torch.bfloat16)
    assert list(layer.buffers()) == []  # so DDP does not broadcast it
    assert (layer.fp8_state.dtype, layer.fp8_state.device.type) == (torch.float32, device_type)
    assert layer.fp8_state.tolist() == FORMAT_1
    assert not hasattr(fp8ext.Linear(4, 4), "fp8_state")


def test_meta_initialisation(device_type, scaling):
    model = fp8ext.convert(plain_mlp().to("meta"), fp8ext.Recipe(scaling, cache_weights=True))
    assert model[0](torch.empty(5, 32, device="meta")).shape == (5, 48)
    model.to_empty(device=device_type)
    eager = mlp(scaling, device_type)
    with torch.no_grad():
        for parameter, value in zip(model.parameters(), eager.parameters()):
            parameter.copy_(value)
    assert train(model, adam(model), range(3)) == train(eager, adam(eager), range(3))


class Subclass(torch.nn.Linear):
    pass


def test_a_whole_model_can_be_pickled():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), Subclass(32, 32))
    fp8ext.convert(model, fp8ext.Recipe("delayed"))
    train(model, adam(model), range(2))
    twin = pickle.loads(pickle.dumps(model))
    assert [type(layer) for layer in twin] == [type(layer) for layer in model]
    assert torch.equal(twin(batch([16, 32])), model(batch([16, 32])))
    assert_same_state(twin, model)
