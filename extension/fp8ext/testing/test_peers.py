"""With transformers, PEFT, safetensors and torchao, where they are installed."""

import collections
import copy
import functools

import pytest
import torch

import fp8ext
from fp8ext._scaling.amax_history import SCALE
from fp8ext.testing import mixed_values
from fp8ext.testing.memory import saved_bytes
from fp8ext.testing.models import LlamaBlock, assert_same_state, batch, mlp, sgd, train
from fp8ext.testing.test_pretrained import BAD_FILES, file_with

RECIPE = fp8ext.Recipe("delayed", history=4, cache_weights=True)
TOKENS = torch.arange(32 * 16).view(32, 16) * 7 % 50
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


@pytest.mark.parametrize("scaling", ["current", "rowwise"])
def test_data_and_scales_equal_torchao_s(device_type, dtype, format, scaling):
    pytest.importorskip("torchao")
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

    power_of_two = fp8ext.Recipe(scaling).power_of_two
    axes = [("row", -1), ("column", 0)] if scaling == "rowwise" else [("tensor", None)]
    kind = ScalingGranularity("axiswise" if scaling == "rowwise" else "tensorwise")
    for seed in range(20):
        x = (torch.randn(96, 160) * 10.0 ** (seed % 6 - 3)).to(device_type, dtype)
        x = mixed_values([96, 160], dtype).to(device_type) if seed == 0 else x
        for granularity, axis in axes:
            ours = fp8ext.quantize(x, format, granularity=granularity, power_of_two=power_of_two)
            theirs = hp_tensor_to_float8_dynamic(
                x,
                ours.as_float8().dtype,
                None,
                scaling_granularity=kind,
                axiswise_dim=axis,
                round_scales_to_power_of_2=power_of_two,
            )
            assert torch.equal(ours.scale, theirs._scale)
            assert torch.equal(ours.codes, theirs._data.view(torch.uint8))


def test_resuming_from_safetensors(tmp_path):
    files = pytest.importorskip("safetensors.torch")
    model, resumed = mlp("delayed"), mlp("delayed")
    train(model, sgd(model), range(3))
    files.save_file(model.state_dict(), tmp_path / "model.safetensors")
    resumed.load_state_dict(files.load_file(tmp_path / "model.safetensors"))
    assert_same_state(model, resumed)
    assert torch.equal(model(batch([16, 32]) * 9), resumed(batch([16, 32]) * 9))


@pytest.mark.parametrize("fault", BAD_FILES)
def test_the_safetensors_library_refuses_the_same_files(fault):
    library = pytest.importorskip("safetensors")
    assert len(library.deserialize(file_with())) == 2
    with pytest.raises(library.SafetensorError):
        library.deserialize(BAD_FILES[fault][0])


def gpt2():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def trainer(model, folder, device_type):
    pytest.importorskip("accelerate")
    import transformers

    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        use_cpu=device_type == "cpu",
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


def test_the_trainer_trains_evaluates_saves_and_resumes(device_type, tmp_path):
    model = fp8ext.convert(gpt2(), RECIPE)
    found = fp8ext.stats(model)
    embeddings = dict.fromkeys(["transformer.wte", "transformer.wpe"], "embedding")
    assert (len(found.layers), found.left_alone) == (8, {**embeddings, "lm_head": "output head"})
    run = trainer(model, tmp_path, device_type)
    before = run.evaluate()["eval_loss"]
    run.train()
    assert run.evaluate()["eval_loss"] < before - 0.5

    resumed = fp8ext.convert(gpt2(), RECIPE)
    again = trainer(resumed, tmp_path, device_type)
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert resumed.transformer.h[0].mlp.c_fc.fp8_state[:, SCALE].all()
    if device_type == "cpu":  # on a GPU, torch's own backward passes need not repeat
        assert_same_state(model, resumed)


@pytest.mark.parametrize("order", ["convert first", "LoRA first"])
def test_lora_trains_resumes_and_merges(device_type, tmp_path, order):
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
    run = trainer(model, tmp_path, device_type)
    before = run.evaluate()["eval_loss"]
    run.train()
    gain = before - run.evaluate()["eval_loss"]
    assert gain > 0.05
    again = trainer(with_lora(), tmp_path, device_type)
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert before - again.evaluate()["eval_loss"] == pytest.approx(gain, rel=0.1)

    # The merge writes through .data, under a full cache and past the weights' history.
    tokens = TOKENS[:8].to(device_type)
    with torch.no_grad():
        loss = model.eval()(input_ids=tokens, labels=tokens).loss
        twin, reloaded = copy.deepcopy(model), fp8ext.convert(gpt2(), RECIPE).to(device_type).eval()
        twin(input_ids=tokens)
        reloaded.load_state_dict(copy.deepcopy(model).merge_and_unload().state_dict())
        for merged in (model.merge_and_unload(), twin.merge_and_unload(), reloaded):
            assert abs(merged(tokens, labels=tokens).loss - loss) < 0.1 * gain
            assert [layer.weight.saturated for layer in fp8ext.stats(merged).layers] == [0] * 8


def llama():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=50, num_hidden_layers=1, tie_word_embeddings=True
    )
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("scaling", ["current", "rowwise", "blockwise"])
@pytest.mark.parametrize("new", [llama, gpt2])
def test_transformers_reads_an_export(tmp_path, new, scaling):
    model = fp8ext.convert(new().eval(), fp8ext.Recipe(scaling), weights="fp8")
    pytest.importorskip("accelerate")
    with pytest.raises(RuntimeError, match=r"fp8ext\.save_pretrained"):
        model.save_pretrained(tmp_path)
    fp8ext.save_pretrained(torch.nn.DataParallel(model), tmp_path, max_shard_bytes=50_000)
    logits = model.cpu()(TOKENS[:2]).logits
    loaded = fp8ext.load_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert torch.allclose(loaded(TOKENS[:2]).logits, logits, atol=1e-5)

    from transformers import FineGrainedFP8Config

    config = FineGrainedFP8Config(dequantize=True)
    theirs = type(model).from_pretrained(tmp_path, quantization_config=config)
    assert_same_state(theirs, fp8ext.revert(model))


def test_no_model_around_fp8_weights_saves_them_as_values(tmp_path):
    model, hub = llama(), pytest.importorskip("huggingface_hub")
    fp8ext.convert(model.model.layers[0].mlp, weights="fp8")

    class Own(torch.nn.Module, hub.PyTorchModelHubMixin):
        def __init__(self):
            super().__init__()
            self.inner = model

    for save in (
        model.save_pretrained,
        functools.partial(model.save_pretrained, state_dict=model.state_dict()),
        Own().save_pretrained,
    ):
        with pytest.raises(RuntimeError, match=r"mlp\.gate_proj has FP8.*fp8ext\.save_pretrained"):
            save(tmp_path)
    assert not list(tmp_path.iterdir())
    fp8ext.revert(model.model).save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("order", ["convert first", "LoRA first"])
def test_lora_trains_on_fp8_weights(device_type, order):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], lora_alpha=64)
    if order == "convert first":
        model = peft.get_peft_model(fp8ext.convert(llama(), weights="fp8"), config)
    else:
        model = fp8ext.convert(peft.get_peft_model(llama(), config), weights="fp8")
    tokens, losses = TOKENS[:8].to(device_type), []
    assert len(fp8ext.stats(model.to(device_type)).layers) == 7
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.003)
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.5
    trained = model(tokens).logits
    with pytest.raises(RuntimeError, match=r"q_proj.* is stored as FP8"):
        copy.deepcopy(model).merge_and_unload(safe_merge=True)
    merged = fp8ext.revert(model).merge_and_unload()
    assert torch.allclose(merged(tokens).logits, trained, atol=1e-4)


@pytest.mark.parametrize("order", ["convert first", "adapter first"])
@pytest.mark.parametrize("name", ["DoRA", "HRA"])
def test_adapters_that_read_the_weight_get_its_values(name, order):
    peft = pytest.importorskip("peft")
    config = {
        "DoRA": functools.partial(peft.LoraConfig, use_dora=True, init_lora_weights=False),
        "HRA": functools.partial(peft.HRAConfig, init_weights=False),
    }[name](target_modules=["q_proj", "down_proj"])
    if order == "convert first":
        model = peft.get_peft_model(fp8ext.convert(llama(), weights="fp8"), config)
    else:
        model = fp8ext.convert(peft.get_peft_model(llama(), config), weights="fp8")
    assert len(fp8ext.stats(model).layers) == 7
    logits = model(TOKENS[:2]).logits
    with pytest.raises(RuntimeError, match=r"q_proj.* is stored as FP8"):
        copy.deepcopy(model).merge_and_unload()
    assert torch.allclose(fp8ext.revert(model)(TOKENS[:2]).logits, logits, atol=1e-5)


@pytest.mark.parametrize("name", ["T5", "Mamba", "WavLM"])
def test_models_that_read_their_own_weights_get_the_values(name):
    transformers, x = pytest.importorskip("transformers"), TOKENS[:2]
    if name == "T5":
        config = transformers.T5Config(vocab_size=50, d_model=32, d_ff=32, num_layers=1)
        model = transformers.T5EncoderModel(config)
    elif name == "Mamba":
        config = transformers.MambaConfig(vocab_size=50, hidden_size=32, num_hidden_layers=1)
        model = transformers.MambaModel(config)
    else:
        sizes = {"hidden_size": 48, "intermediate_size": 48, "conv_dim": [8] * 7}
        config = transformers.WavLMConfig(**sizes, num_hidden_layers=1)
        model, x = transformers.WavLMModel(config), batch([1, 2000])
    before = model.eval()(x)[0]
    after = fp8ext.convert(model, weights="fp8", filter=lambda *_: True)(x)[0]
    assert 0 < (after - before).norm() < 0.2 * before.norm()
    assert torch.allclose(fp8ext.revert(model)(x)[0], after, atol=1e-4)


@pytest.mark.parametrize("order", ["dispatch first", "convert first"])
@pytest.mark.parametrize("weights", [None, "fp8"])
def test_a_model_with_accelerate_s_device_map_converts_whole(tmp_path, weights, order):
    accelerate = pytest.importorskip("accelerate")
    model, twin = llama(), fp8ext.convert(llama(), RECIPE, weights=weights)
    places = dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
    )
    if order == "convert first":
        fp8ext.convert(model, RECIPE, weights=weights)
    accelerate.dispatch_model(model, {**places, "model.layers": "disk"}, offload_dir=tmp_path)
    if order == "dispatch first":
        fp8ext.convert(model, RECIPE, weights=weights)
    assert len(fp8ext.stats(model).layers) == 7
    for change in (lambda net: net, fp8ext.revert):
        assert torch.equal(change(model)(TOKENS[:2]).logits, change(twin)(TOKENS[:2]).logits)
        assert model.model.layers[0].mlp.up_proj.weight.is_meta


@pytest.mark.parametrize(
    ("kind", "fused"),
    [
        ("llama", {"RMSNorm": 3, "gated SiLU": 1}),
        ("qwen3", {"RMSNorm": 5, "gated SiLU": 1}),
        ("gemma2", {"RMSNorm": 5, "gated tanh GELU": 1}),
        ("phi3", {"RMSNorm": 3, "gated SiLU": 1}),
        ("olmo", {"LayerNorm": 3, "gated SiLU": 1}),
        ("gpt2", {"LayerNorm": 3, "tanh GELU": 1}),
        ("gpt_neox", {"LayerNorm": 3, "GELU": 1}),
        ("nemotron", {"LayerNorm": 3, "squared ReLU": 1}),
    ],
)
def test_transformers_models_are_fused_whole(device_type, kind, fused):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 50}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **counts, pad_token_id=0)
    model, gradients = transformers.AutoModelForCausalLM.from_config(config), []
    for fuse in (False, True):
        fp8ext.convert(model.to(device_type).eval(), fuse=fuse)
        loss = model(TOKENS[:4].to(device_type), labels=TOKENS[:4].to(device_type)).loss
        gradients.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])
        )
    found = fp8ext.stats(model)
    assert collections.Counter(found.fused.values()) == fused
    assert set(found.left_alone.values()) == {"embedding", "output head"}
    assert (gradients[1] - gradients[0]).norm() <= 0.1 * gradients[0].norm()


def test_the_benchmark_s_block_saves_what_transformers_does():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 448, "vocab_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2)
    model, x = transformers.LlamaModel(config).bfloat16(), batch([1, 64, 128]).bfloat16()
    block, ours = model.layers[0], LlamaBlock(128, 448, 16).bfloat16()
    rotations = model.rotary_emb(x.requires_grad_(), torch.arange(64)[None])
    for _ in ("unconverted", "fused"):
        theirs = saved_bytes(block, lambda: block(x, position_embeddings=rotations))
        assert saved_bytes(ours, lambda: ours(x)) == theirs
        fp8ext.convert(torch.nn.ModuleList([block, ours]), fuse=True)
