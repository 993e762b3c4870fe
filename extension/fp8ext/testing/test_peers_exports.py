"""Folders to and from transformers and compressed-tensors, where those are installed."""

import copy
import json
import warnings

import pytest
import torch

import fp8ext
from fp8ext._hf import conversions
from fp8ext._hf.folder import tensor_infos
from fp8ext.testing import test_peers_models
from fp8ext.testing.models import assert_same_state, sgd

TOKENS = torch.arange(16).view(2, 8) * 5 % 31
SCALES = ("weight_scale", "weight_scale_inv")
FORMATS = pytest.mark.parametrize("kind", ["fp8", "compressed-tensors"])
SCALINGS = pytest.mark.parametrize("scaling", ["current", "rowwise", "blockwise"])
MODELS = ["Llama", "Llava", "Mixtral", "Qwen3Moe", "GptOss"]


def tiny(name, hidden=128, inner=256, experts=2):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    text = {**sizes, "vocab_size": 32, "num_key_value_heads": 2, "head_dim": hidden // 2}
    torch.manual_seed(0)
    if name == "Llava":
        vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
        parts = {"vision_config": vision, "text_config": transformers.LlamaConfig(**text)}
        config = transformers.LlavaConfig(**parts, image_token_index=31)
        return transformers.LlavaForConditionalGeneration(config).eval()
    if name in ("Mixtral", "Qwen3Moe", "GptOss"):
        text.update(num_local_experts=experts, num_experts_per_tok=2, moe_intermediate_size=inner)
    kind = getattr(transformers, f"{name}ForCausalLM")
    return kind(kind.config_class(**text)).eval()


def converted(model, scaling="current", power_of_two=None, **options):
    """Return the model with FP8 weights, and a plain one with their values."""
    fp8ext.convert(
        model, fp8ext.Recipe(scaling, power_of_two=power_of_two), weights="fp8", **options
    )
    return model, fp8ext.revert(copy.deepcopy(model))


def export(model, folder, kind="fp8", **options):
    """Return the export's quantization_config, its tensors, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fp8ext.save_pretrained(model, folder, format=kind, **options)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    return settings, tensor_infos(folder), " ".join(str(one.message) for one in caught)


def read_by_transformers(kind, folder, format):
    pytest.importorskip("accelerate")
    if format == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
        return kind.from_pretrained(folder)
    config = pytest.importorskip("transformers").FineGrainedFP8Config(dequantize=True)
    return kind.from_pretrained(folder, quantization_config=config)


def fp8_names(model):
    return [layer.name for layer in fp8ext.stats(model).layers]


def assert_same_logits(found, wanted):
    with torch.no_grad():
        assert torch.equal(found(input_ids=TOKENS).logits, wanted(input_ids=TOKENS).logits)


@FORMATS
@SCALINGS
@pytest.mark.parametrize("name", MODELS)
def test_an_export_has_the_names_of_transformers_and_loads_there(tmp_path, name, scaling, kind):
    has_stacks = kind != "fp8" and name in ("Mixtral", "Qwen3Moe")
    # transformers 5.17 decompresses those to bfloat16, which is exact for powers of two.
    model, plain = converted(tiny(name), scaling, has_stacks or None)
    _, infos, said = export(model, tmp_path / "ours", kind, max_shard_bytes=300_000)
    plain.save_pretrained(tmp_path / "theirs")
    assert {key: info.shape for key, info in infos.items() if not key.endswith(SCALES)} == {
        key: info.shape for key, info in tensor_infos(tmp_path / "theirs").items()
    }
    loaded = fp8ext.load_pretrained(tmp_path / "ours")
    assert ("are written as values" in said) == (name == "GptOss")
    assert fp8_names(loaded) == [
        n for n in fp8_names(model) if f"{n} " not in said.replace(",", "")
    ]
    assert_same_state(fp8ext.revert(loaded), plain)

    is_refused = has_stacks and scaling == "blockwise"
    assert ("transformers cannot load" in said) == is_refused
    if is_refused:
        with pytest.raises(RuntimeError, match="conversion"):
            read_by_transformers(type(plain), tmp_path / "ours", kind)
    else:
        theirs = read_by_transformers(type(plain), tmp_path / "ours", kind)
        assert_same_logits(torch.nn.Module.float(theirs), plain)  # its own refuses
        if name == "Llava":  # whose tower has no part in those logits
            with torch.no_grad():
                images = torch.rand(1, 3, 8, 8)
                assert torch.equal(*(x.model.vision_tower(images)[0] for x in (theirs, plain)))


@pytest.mark.parametrize(
    ("name", "scaling", "strategy"),
    [
        ("Llama", "current", "tensor"),
        ("Llama", "rowwise", "channel"),
        ("Llama", "blockwise", "block"),
        ("Mixtral", "current", "channel"),
        ("Mixtral", "blockwise", "block"),
    ],
)
def test_compressed_tensors_decompresses_each_matrix_also_if_ragged(
    tmp_path, name, scaling, strategy
):
    library = pytest.importorskip("compressed_tensors")
    files = pytest.importorskip("safetensors.torch")
    model, plain = converted(tiny(name, hidden=160, inner=192), scaling)
    settings, _, _ = export(model, tmp_path / "ours", "compressed-tensors")
    plain.save_pretrained(tmp_path / "theirs")
    config = library.QuantizationConfig.model_validate(settings)
    (scheme,) = config.config_groups.values()
    assert scheme.weights.strategy == strategy
    assert scheme.weights.block_structure == ([128, 128] if strategy == "block" else None)
    compressor = library.BaseCompressor.get_value_from_registry(config.format)
    ours, theirs = (files.load_file(tmp_path / x / "model.safetensors") for x in ("ours", "theirs"))
    scaled = [key for key in theirs if f"{key}_scale" in ours]
    assert len(scaled) == {"Llama": 7, "Mixtral": 10}[name]
    for key in scaled:
        state = {"weight": ours[key], "weight_scale": ours[f"{key}_scale"]}
        assert torch.equal(compressor.decompress(state, scheme)["weight"], theirs[key])
    assert_same_state(fp8ext.revert(fp8ext.load_pretrained(tmp_path / "ours")), plain)


@pytest.mark.parametrize("scaling", ["current", "blockwise"])
@pytest.mark.parametrize("name", ["Llava", "Mixtral"])
def test_the_default_format_has_the_blocks_of_vllm(tmp_path, name, scaling):
    """These are the rules in the source of its Fp8Config and Fp8LinearMethod. It is not run."""
    left_alone = "o_proj", "lm_head"
    model, _ = converted(tiny(name), scaling, filter=lambda name, _: not name.endswith(left_alone))
    settings, infos, said = export(model, tmp_path)
    assert (settings["weight_block_size"], said) == ([128, 128], "")
    for key, info in infos.items():
        module = key.removesuffix(".weight")
        if info.kind == "F8_E4M3":
            scales = infos[f"{module}.weight_scale_inv"]
            assert (scales.kind, scales.shape) == ("F32", tuple(n // 128 for n in info.shape))
            assert module not in settings["ignored_layers"]
        elif len(info.shape) == 2 and module != key and "embed" not in key:
            assert module in settings["ignored_layers"]


@pytest.mark.parametrize(
    ("scaling", "block", "cause"),
    [("current", [64, 64], "do not divide"), ("rowwise", [1, 64], "are finer")],
)
def test_a_model_that_vllm_s_blocks_do_not_fit_is_told_so(tmp_path, scaling, block, cause):
    model, plain = converted(tiny("Llama", inner=192), scaling)
    settings, _, said = export(model, tmp_path)
    assert settings["weight_block_size"] == block
    assert cause in said
    assert_same_logits(read_by_transformers(type(plain), tmp_path, "fp8"), plain)


def read_as_on_a_gpu(model, folder, monkeypatch):
    """Return whether transformers keeps FP8 data. The GPU is a mock, so nothing is run."""
    pytest.importorskip("accelerate")
    export(model, folder)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    theirs, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return torch.float8_e4m3fn in {x.dtype for x in theirs.parameters()}


@pytest.mark.filterwarnings("ignore:fp8ext.convert converted only")
@pytest.mark.parametrize(
    ("kind", "options", "stays_fp8"),
    [
        ("llama", {}, True),
        ("mixtral", {}, True),
        ("jetmoe", {}, True),  # it would replace any module that is called experts
        ("falcon", {}, False),  # it does not replace that class of linear layers
        ("mixtral", {"intermediate_size": 40}, False),  # its experts need blocks
        ("nemotron_h", {}, False),  # its experts do not find that activation
    ],
)
def test_on_a_gpu_transformers_has_a_place_for_every_scale(
    tmp_path, monkeypatch, kind, options, stays_fp8
):
    model = fp8ext.convert(test_peers_models.tiny(kind, **options), weights="fp8")
    assert read_as_on_a_gpu(model, tmp_path, monkeypatch) == stays_fp8


@pytest.mark.parametrize("pattern", ["o_proj", "self_attn.o_proj", "attn.o_proj"])
def test_a_layer_that_transformers_keeps_is_never_read_as_bytes(tmp_path, monkeypatch, pattern):
    """DeepSeek-V3.2 has such a pattern. A layer that is converted by itself does not see it."""
    monkeypatch.setattr(type(tiny("Llama")), "_keep_in_fp32_modules", [pattern])
    model = fp8ext.convert(tiny("Llama"), weights="fp8")
    assert "keeps it" in fp8ext.stats(model).left_alone["model.layers.0.self_attn.o_proj"]
    assert read_as_on_a_gpu(model, tmp_path / "whole", monkeypatch)
    fp8ext.convert(model.model.layers[0].self_attn.o_proj, weights="fp8")
    assert not read_as_on_a_gpu(model, tmp_path / "in parts", monkeypatch)


@pytest.mark.parametrize("original", [True, False], ids=["original", "as in memory"])
@pytest.mark.parametrize("name", MODELS)
def test_a_folder_that_transformers_saved_loads(tmp_path, name, original):
    model = tiny(name, hidden=32, inner=48, experts=11).bfloat16()
    model.save_pretrained(tmp_path, save_original_format=original, max_shard_size=20_000)
    assert_same_state(fp8ext.load_pretrained(tmp_path), model)
    given = converted(tiny(name, hidden=32, inner=48, experts=11).bfloat16(), "rowwise")[0]
    for parameter in given.parameters():
        parameter.data.zero_()
    assert_same_state(fp8ext.load_pretrained(tmp_path, given), converted(model, "rowwise")[0])


def test_a_model_takes_a_folder_with_or_without_its_head(tmp_path):
    model = tiny("Mixtral", hidden=32, inner=48)
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no place for lm_head.weight"):
        base = fp8ext.load_pretrained(tmp_path, type(model.model)(model.config))
    assert_same_state(base, model.model)


def test_tables_that_transformers_never_saves_are_made_again(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "vocab_size": 32}
    sizes.update(encoder_layers=1, decoder_layers=1, pad_token_id=0, decoder_start_token_id=0)
    model = transformers.MarianMTModel(transformers.MarianConfig(**sizes))
    model.save_pretrained(tmp_path)
    assert_same_state(fp8ext.load_pretrained(tmp_path), model)


def publish(model, folder, granularity, stacked=False, change=lambda tensors: None):
    """Write FP8 experts as published models have them, and give the model their values."""
    files = pytest.importorskip("safetensors.torch")
    model.save_pretrained(folder, save_original_format=not stacked)
    tensors = files.load_file(folder / "model.safetensors")
    values, suffix = dict(tensors), "_scale" if isinstance(granularity, str) else "_scale_inv"
    for key in [key for key in tensors if ".experts." in key and "bias" not in key]:
        matrices = tensors[key] if stacked else tensors[key][None]
        found = [fp8ext.quantize(matrix, granularity=granularity) for matrix in matrices]
        parts = zip(*((q.codes, q.scale_inv, q.dequantize()) for q in found))
        data, scales, values[key] = (torch.stack(x) if stacked else x[0] for x in parts)
        tensors.update({key: data.view(torch.float8_e4m3fn), key + suffix: scales})
        tensors[key.removesuffix("weight") + "input_scale"] = torch.ones(())
    files.save_file(values, folder / "model.safetensors", {"format": "pt"})
    plain = type(model).from_pretrained(folder)
    change(tensors)
    files.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return plain


@pytest.mark.parametrize("granularity", ["tensor", "row", (128, 128)], ids=str)
@pytest.mark.parametrize(
    ("name", "stacked"),
    [("Mixtral", False), ("Qwen3Moe", False), ("Qwen3Moe", True), ("GptOss", True)],
)
def test_published_experts_keep_their_fp8_data(device_type, tmp_path, name, stacked, granularity):
    plain = publish(tiny(name, hidden=160, inner=192, experts=3), tmp_path, granularity, stacked)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the model has no place")
        model = fp8ext.load_pretrained(tmp_path, device=device_type)
    assert [name.rpartition(".")[2] for name in fp8_names(model)] == ["gate_up_proj", "down_proj"]
    with torch.no_grad():
        logits = model(TOKENS.to(device_type)).logits.cpu()
        assert torch.allclose(logits, plain(TOKENS).logits, atol=1e-4)
    assert_same_state(fp8ext.revert(model).cpu(), plain)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        (".1.w", r"would make .*experts\.\w+ \(2, .*but the model has \(3, "),
        (".1.w3.", r"cannot be made into .*gate_up_proj"),
        (".1.w3.weight_scale", r"1\.w3\.weight has no weight_scale_inv or weight_scale"),
    ],
    ids=["an expert", "a matrix", "its scale"],
)
def test_a_folder_without_some_expert_leaves_the_model_alone(tmp_path, lost, message):
    def change(tensors):
        for key in [key for key in tensors if lost in key]:
            del tensors[key]

    model, twin = (tiny("Mixtral", hidden=32, inner=48, experts=3) for _ in range(2))
    publish(model, tmp_path, "row", change=change)
    with pytest.raises(ValueError, match=message):
        fp8ext.load_pretrained(tmp_path, model)
    assert_same_state(model, twin)


def rearranging_llama(monkeypatch):
    """Return a Llama whose files join gate and up, and permute the rows of q under its own name."""
    loading = pytest.importorskip("transformers.core_model_loading")
    mappings = pytest.importorskip("transformers.conversion_mapping")
    halves = ["mlp.gate_proj.weight", "mlp.up_proj.weight"]
    permute = loading.PermuteForRope(permute_layer_names=["q_proj"])
    converters = [
        loading.WeightConverter("mlp.gate_up.weight", halves, [loading.Chunk(dim=0)]),
        loading.WeightConverter("q_proj.weight", "q_proj.weight", [permute]),
    ]
    monkeypatch.setattr(
        mappings, "get_model_conversion_mapping", lambda *_, **__: copy.deepcopy(converters)
    )
    return tiny("Llama", hidden=256, inner=192)


@FORMATS
@SCALINGS
def test_scales_follow_a_layer_that_transformers_rearranges(tmp_path, monkeypatch, scaling, kind):
    model, plain = converted(rearranging_llama(monkeypatch), scaling)
    _, infos, _ = export(model, tmp_path, kind)
    joined = infos["model.layers.0.mlp.gate_up.weight"]
    assert (joined.kind, joined.shape, joined.version) == ("F8_E4M3", (384, 256), "2")
    loaded = fp8ext.load_pretrained(tmp_path)
    assert fp8_names(loaded) == fp8_names(model)
    assert_same_state(fp8ext.revert(loaded), plain)


@pytest.mark.parametrize("name", ["Llava", "rearranged"])
def test_an_export_of_format_1_keeps_the_model_s_own_names(tmp_path, monkeypatch, name):
    model, plain = converted(tiny(name) if name == "Llava" else rearranging_llama(monkeypatch))
    monkeypatch.setattr(conversions, "for_saving", lambda _: [])
    _, infos, _ = export(model, tmp_path)
    assert infos.keys() == model.state_dict().keys()
    assert {info.version for info in infos.values()} == {"1"}
    assert_same_state(fp8ext.revert(fp8ext.load_pretrained(tmp_path)), plain)


def test_an_export_can_be_exported_again_after_either_loader(tmp_path):
    model, plain = converted(tiny("Mixtral"), "blockwise")
    export(model, tmp_path / "first")
    theirs = read_by_transformers(type(plain), tmp_path / "first", "fp8")
    export(fp8ext.load_pretrained(tmp_path / "first"), tmp_path / "ours")
    _, infos, _ = export(converted(theirs, "blockwise")[0], tmp_path / "theirs")
    assert infos.keys() == tensor_infos(tmp_path / "first").keys()
    first, again = (tmp_path / name / "model.safetensors" for name in ("first", "ours"))
    assert first.read_bytes() == again.read_bytes()


def test_formats_that_cannot_be_written_are_refused(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=2)
    model, _ = converted(transformers.GPT2Model(config))
    with pytest.raises(ValueError, match="c_attn is a Conv1D"):
        fp8ext.save_pretrained(model, tmp_path, format="compressed-tensors")
    with pytest.raises(ValueError, match="format must be 'fp8' or 'compressed-tensors'"):
        fp8ext.save_pretrained(model, tmp_path, format="e4m3")
    assert not list(tmp_path.iterdir())


def test_llama_4_is_exported_for_transformers_in_one_format(tmp_path):
    model, plain = converted(test_peers_models.tiny("llama4_text"))
    assert "written as values" in export(model, tmp_path / "fp8")[2]
    assert_same_state(fp8ext.revert(fp8ext.load_pretrained(tmp_path / "fp8")), plain)
    assert_same_logits(read_by_transformers(type(plain), tmp_path / "fp8", "fp8"), plain)
    assert "cannot load the experts" in export(model, tmp_path / "other", "compressed-tensors")[2]


def test_the_first_releases_of_transformers_5_load_and_export(tmp_path, monkeypatch):
    """A mock of how the conversions of 5.0 differ."""
    loading = pytest.importorskip("transformers.core_model_loading")
    convert = loading.WeightConverter.convert
    monkeypatch.delattr(loading.WeightTransform, "was_used")
    monkeypatch.setattr(loading.WeightConverter, "convert", lambda *a, **k: (convert(*a, **k), {}))
    model, plain = converted(tiny("Mixtral"))
    export(model, tmp_path)
    assert_same_state(fp8ext.revert(fp8ext.load_pretrained(tmp_path)), plain)


@pytest.mark.parametrize("name", ["Llava", "Mixtral"])
def test_a_model_that_trains_gets_the_folder_s_amax_histories(tmp_path, name):
    def trained(steps):
        model = fp8ext.convert(tiny(name, 32, 48), fp8ext.Recipe("delayed", history=4)).train()
        optimizer = sgd(model)
        for _ in range(steps):
            model(input_ids=TOKENS).logits.square().mean().backward()
            optimizer.step()
        return model

    for steps in (2, 0):
        saved, model, folder = trained(steps), trained(1), tmp_path / str(steps)
        (saved if steps else tiny(name, 32, 48)).save_pretrained(folder)
        assert_same_state(fp8ext.load_pretrained(folder, model), saved)
        assert_same_logits(model, saved)

    model = trained(1)
    next(x for x in saved.modules() if hasattr(x, "fp8_state")).fp8_state[:, 0] = 2
    saved.save_pretrained(tmp_path / "later")
    with pytest.raises(ValueError, match="fp8_state: it has format 2"):
        fp8ext.load_pretrained(tmp_path / "later", model)
    assert_same_state(model, trained(1))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["of the files", "asked for"])
def test_what_the_files_lack_is_built_in_the_model_s_type(tmp_path, dtype):
    """XGLM adds a table of sines to its activations."""
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 32, "ffn_dim": 32, "num_layers": 1, "attention_heads": 2, "vocab_size": 32}
    model = transformers.XGLMForCausalLM(transformers.XGLMConfig(**sizes))
    (model if dtype else model.bfloat16()).save_pretrained(tmp_path)
    theirs = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_same_logits(fp8ext.load_pretrained(tmp_path, dtype=dtype), theirs)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("kind", ["minimax", "deepseek_v3"])
def test_a_dtype_gives_buffers_the_types_that_transformers_does(tmp_path, kind):
    model = test_peers_models.tiny(kind)
    model.save_pretrained(tmp_path)
    loaders = fp8ext.load_pretrained, type(model).from_pretrained
    ours, theirs = (
        {name: x.dtype for name, x in load(tmp_path, dtype=torch.bfloat16).named_buffers()}
        for load in loaders
    )
    assert ours == theirs


@pytest.mark.parametrize(("kind", "power_of_two"), [("fp8", False), ("compressed-tensors", True)])
def test_a_bfloat16_model_is_read_exactly(tmp_path, kind, power_of_two):
    model, plain = converted(tiny("Llama").bfloat16(), "current", power_of_two)
    export(model, tmp_path, kind)
    theirs = read_by_transformers(type(plain), tmp_path, kind)
    theirs.model.rotary_emb = plain.model.rotary_emb  # whose frequencies bfloat16() has rounded
    assert_same_logits(theirs, plain)
