"""With transformers, PEFT, safetensors and torchao, where they are installed."""

import copy

import pytest
import torch

import fp8ext
from fp8ext._history import SCALE
from fp8ext.testing import mixed_values
from fp8ext.testing.models import assert_same_state, batch, mlp, train

RECIPE = fp8ext.Recipe("delayed", history=4, cache_weights=True)
TOKENS = torch.arange(32 * 16).view(32, 16) * 7 % 50
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


@pytest.mark.parametrize("scaling", ["current", "rowwise"])
def test_codes_and_scales_equal_torchao_s(place, dtype, format, scaling):
    pytest.importorskip("torchao")
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

    recipe = fp8ext.Recipe(scaling)
    for seed in range(20):
        x = (torch.randn(96, 160) * 10.0 ** (seed % 6 - 3)).to(place, dtype)
        x = mixed_values([96, 160], dtype).to(place) if seed == 0 else x
        for granularity, axis in (
            [("row", -1), ("column", 0)] if scaling == "rowwise" else [("tensor", None)]
        ):
            ours = fp8ext.quantize(
                x, format, granularity=granularity, power_of_two=recipe.power_of_two
            )
            theirs = hp_tensor_to_float8_dynamic(
                x,
                ours.as_float8().dtype,
                None,
                scaling_granularity=ScalingGranularity(
                    "tensorwise" if axis is None else "axiswise"
                ),
                axiswise_dim=axis,
                round_scales_to_power_of_2=recipe.power_of_two,
            )
            assert torch.equal(ours.scale, theirs._scale)
            assert torch.equal(ours.codes, theirs._data.view(torch.uint8))


def test_resuming_from_safetensors(tmp_path):
    files = pytest.importorskip("safetensors.torch")
    model, resumed = mlp("delayed"), mlp("delayed")
    train(model, torch.optim.SGD(model.parameters(), lr=0.01), range(3))
    files.save_file(model.state_dict(), tmp_path / "model.safetensors")
    resumed.load_state_dict(files.load_file(tmp_path / "model.safetensors"))
    assert_same_state(model, resumed)
    assert torch.equal(model(batch([16, 32]) * 9), resumed(batch([16, 32]) * 9))


def gpt2():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def trainer(model, folder, place):
    pytest.importorskip("accelerate")
    import transformers

    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        use_cpu=place == "cpu",
        max_steps=8,
        save_steps=4,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        report_to=[],
        disable_tqdm=True,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # else it takes nn.DataParallel
    return transformers.Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA[:8])


def test_the_trainer_trains_evaluates_saves_and_resumes(place, tmp_path):
    model = fp8ext.convert(gpt2(), RECIPE)
    found = fp8ext.stats(model)
    assert (len(found.layers), found.left_alone) == (8, {"lm_head": "output head"})
    run = trainer(model, tmp_path, place)
    before = run.evaluate()["eval_loss"]
    run.train()
    assert run.evaluate()["eval_loss"] < before - 0.5

    resumed = fp8ext.convert(gpt2(), RECIPE)
    trainer(resumed, tmp_path, place).train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert resumed.transformer.h[0].mlp.c_fc.fp8_state[:, SCALE].all()
    if place == "cpu":  # on a GPU, torch's own backward passes need not repeat
        assert_same_state(model, resumed)


@pytest.mark.parametrize("order", ["convert first", "LoRA first"])
def test_lora_trains_resumes_and_merges(place, tmp_path, order):
    peft = pytest.importorskip("peft")

    def with_lora():
        config = peft.LoraConfig(
            target_modules=["c_attn", "c_fc"], lora_alpha=64, fan_in_fan_out=True
        )
        if order == "convert first":
            return peft.get_peft_model(fp8ext.convert(gpt2(), RECIPE), config)
        return fp8ext.convert(peft.get_peft_model(gpt2(), config), RECIPE)

    model = with_lora()
    assert len(fp8ext.stats(model).layers) == 8
    run = trainer(model, tmp_path, place)
    before = run.evaluate()["eval_loss"]
    run.train()
    gain = before - run.evaluate()["eval_loss"]
    assert gain > 0.05
    again = trainer(with_lora(), tmp_path, place)
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert before - again.evaluate()["eval_loss"] == pytest.approx(gain, rel=0.1)

    # The merge writes through .data, under a full cache and past the weights' history.
    tokens = TOKENS[:8].to(place)
    with torch.no_grad():
        loss = model.eval()(input_ids=tokens, labels=tokens).loss
        twin, reloaded = copy.deepcopy(model), fp8ext.convert(gpt2(), RECIPE).to(place).eval()
        twin(input_ids=tokens)
        reloaded.load_state_dict(copy.deepcopy(model).merge_and_unload().state_dict())
        for merged in (model.merge_and_unload(), twin.merge_and_unload(), reloaded):
            assert abs(merged(tokens, labels=tokens).loss - loss) < 0.1 * gain
            assert [layer.weight.saturated for layer in fp8ext.stats(merged).layers] == [0] * 8
