"""The attention implementation "fp8ext" of transformers, where that is installed."""

import copy
import inspect

import pytest
import torch

import fp8ext
from fp8ext._attention import hf_interface, hf_masks

TOKENS = (torch.arange(48).view(2, 24) * 7 % 61) + 3
LEFT_PADDED = (torch.arange(24) >= torch.tensor([[9], [0]])).long()
POSITIONS = torch.tensor([[*range(5), *range(19)], [*range(12), *range(2), *range(10)]])
BATCHES = {
    "plain": {},
    "left-padded": {"attention_mask": LEFT_PADDED},
    "right-padded": {"attention_mask": LEFT_PADDED.flip(1)},
    "packed": {"position_ids": POSITIONS, "use_cache": False},
}
DECODERS = {"Llama": {}, "Mistral": {"sliding_window": 6}}


def tiny(name, device="cpu", head="ForCausalLM", **changes):
    """Return a model with "fp8ext" attention and its eager twin. No linear layer is in FP8."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "pad_token_id": 0}
    sizes.update(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    sizes.update(bos_token_id=1, eos_token_id=None, initializer_range=0.05)
    kind = getattr(transformers, name + head)
    torch.manual_seed(0)
    eager = kind(kind.config_class(**{**sizes, **DECODERS.get(name, {}), **changes}))
    eager.to(device).eval().set_attn_implementation("eager")
    fp8ext.convert(torch.nn.Linear(16, 16))
    model = copy.deepcopy(eager)
    model.set_attn_implementation("fp8ext")
    return model, eager


def on(device, given):
    return {key: x.to(device) if torch.is_tensor(x) else x for key, x in given.items()}


def distance(found, wanted):
    return ((found.float() - wanted.float()).norm() / wanted.float().norm()).item()


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", DECODERS)
def test_logits_and_gradients_stay_near_eager_s(device_type, name, batch):
    given = on(device_type, {"input_ids": TOKENS, **BATCHES[batch]})
    is_token = given.get("attention_mask", given["input_ids"]) > 0
    for dtype in (torch.float32, torch.bfloat16):
        results = []
        for model in tiny(name, device_type):
            logits = model.to(dtype)(**given).logits[is_token]
            logits.float().square().sum().backward()
            results.append((logits, model.model.layers[0].self_attn.v_proj.weight.grad))
        (logits, grad), (wanted, wanted_grad) = results
        assert 0 < distance(logits, wanted) < 0.05
        assert distance(grad, wanted_grad) < 0.1
    if batch in ("left-padded", "packed"):  # which the bound would notice being ignored
        assert distance(model(given["input_ids"]).logits[is_token], wanted) > 0.2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
def test_generate_with_left_padding(device_type, name, cache):
    model, eager = (x.bfloat16() for x in tiny(name, device_type))
    options = {"max_new_tokens": 5, "do_sample": False, "disable_compile": True}
    options.update(output_logits=True, return_dict_in_generate=True, cache_implementation=cache)
    for first, last in ((6, 10), (0, 14)):  # within Mistral's window, and beyond it
        tokens, mask = (x[:, first:last].to(device_type) for x in (TOKENS, LEFT_PADDED))
        made = model.generate(input_ids=tokens, attention_mask=mask, **options)
        whole = eager(made.sequences, attention_mask=torch.nn.functional.pad(mask, (0, 5), value=1))
        assert distance(torch.stack(made.logits, 1), whole.logits[:, -6:-1]) < 0.05


@pytest.mark.parametrize("name", DECODERS)
def test_several_tokens_after_a_cached_prefix(device_type, name):
    from_cache = pytest.importorskip("transformers").DynamicCache
    model, eager = tiny(name, device_type)
    tokens, mask = TOKENS.to(device_type), LEFT_PADDED.to(device_type)
    key = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {key: from_cache(config=model.config)}
    model(tokens[:, :11], attention_mask=mask[:, :11], **cache)
    found = model(tokens[:, 11:], attention_mask=mask, **cache).logits
    assert distance(found, eager(tokens, attention_mask=mask).logits[:, 11:]) < 0.05


def test_a_static_cache_compiles_to_one_graph_for_all_steps():
    library = pytest.importorskip("transformers.masking_utils")
    q, k, v = torch.randn(3, 2, 2, 24, 16)

    def attend(mask):
        return hf_interface.attention_forward(torch.nn.Identity(), q[:, :, :1], k, v, mask)[0]

    graphs = []
    compiled = torch.compile(attend, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for seen in (10, 11, 12):
        sizes = {"batch_size": 2, "q_length": 1, "kv_length": 24, "q_offset": torch.tensor(seen)}
        function = library.causal_mask_function
        mask = hf_masks.make_mask(LEFT_PADDED, mask_function=function, device="cpu", **sizes)
        torch.testing.assert_close(compiled(mask), attend(mask))
    assert len(graphs) == 1


def test_a_converted_model_trains_with_dropout_under_checkpointing(device_type):
    def gradient(checkpointed, dropout=0.3, format="hybrid"):
        model, _ = tiny("Mistral", device_type, attention_dropout=dropout)
        fp8ext.convert(model, fp8ext.Recipe(format=format)).train()
        if checkpointed:
            model.gradient_checkpointing_enable()
        model(
            **on(device_type, {"input_ids": TOKENS, "labels": TOKENS, **BATCHES["packed"]})
        ).loss.backward()
        return model.model.layers[0].self_attn.v_proj.weight.grad

    assert torch.equal(gradient(True), gradient(False))
    assert distance(gradient(False, dropout=0.0), gradient(False)) > 0.2


def test_attention_takes_the_recipe_of_its_layer(monkeypatch):
    model, recipe, seen = tiny("Llama")[0], fp8ext.Recipe(format="e4m3"), []
    monkeypatch.setattr(hf_interface, "attention", lambda q, *_, **given: seen.append(given) or q)
    fp8ext.convert(model, recipe)(TOKENS)
    assert [given["recipe"] for given in seen] == [recipe] * 2


def test_the_offsets_of_a_flattening_collator_separate_sequences():
    model, eager = tiny("Llama")
    offsets = torch.tensor([0, 5, 24], dtype=torch.int32)
    given = {"input_ids": TOKENS[:1], "position_ids": POSITIONS[:1]}
    found = model(**given, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    assert distance(found, eager(**given, use_cache=False).logits) < 0.05
    with pytest.raises(ValueError, match="to be equal"):
        model(**given, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets[::2])


@pytest.mark.parametrize(
    ("name", "head", "changes"),
    [
        ("Bart", "ForConditionalGeneration", {"decoder_layers": 1, "decoder_attention_heads": 4}),
        ("ModernBert", "ForMaskedLM", {"local_attention": 8}),
        ("Llama4", "ForCausalLM", {"attention_chunk_size": 4, "intermediate_size_mlp": 64}),
        ("Qwen2Moe", "ForCausalLM", {"num_experts": 4, "moe_intermediate_size": 16}),
    ],
)
def test_encoders_cross_attention_chunks_and_unused_masks(name, head, changes):
    model, eager = tiny(name, head=head, **changes)
    given, is_token = {"input_ids": TOKENS, "attention_mask": LEFT_PADDED}, LEFT_PADDED > 0
    assert 0 < distance(model(**given).logits[is_token], eager(**given).logits[is_token]) < 0.05


def test_a_layer_without_a_mask_is_causal_only_if_it_says_so():
    mllama = pytest.importorskip("transformers.models.mllama.modeling_mllama")
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    layer = mllama.MllamaTextCrossAttention(mllama.MllamaTextConfig(**sizes), layer_idx=0)
    text, image, outputs = torch.randn(2, 8, 64), torch.randn(2, 10, 64), []
    fp8ext.convert(torch.nn.Linear(16, 16))
    for layer.config._attn_implementation in ("fp8ext", "eager"):
        outputs.append(layer(text, cross_attention_states=image)[0])
    assert 0 < distance(*outputs) < 0.1


def test_load_pretrained_registers_it(tmp_path, monkeypatch):
    eager = tiny("Llama")[1]
    eager.save_pretrained(tmp_path)
    interface = pytest.importorskip("transformers").AttentionInterface
    monkeypatch.delitem(interface._global_mapping, "fp8ext")
    model = fp8ext.load_pretrained(tmp_path)
    model.set_attn_implementation("fp8ext")
    assert 0 < distance(model(TOKENS).logits, eager(TOKENS).logits) < 0.05


def test_a_bias_in_the_keys_does_no_harm():
    models = tiny("Qwen2")
    for model in models:
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias.data[7::8] = 100  # where the rotation is slowest
    assert distance(*(model(TOKENS).logits for model in models)) < 0.05


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("Gemma2", {}, "a soft cap"),
        ("GptOss", {}, "attention sinks"),
        ("Doge", {}, "computes with its attention mask"),
        ("Llama", {"attention_mask": torch.zeros(2, 1, 24, 24)}, r"a mask of shape \(2, 1, 24"),
        ("Llama", {"position_bias": torch.zeros(1, 4, 24, 24)}, "a position bias"),
        ("Llama", {"output_attentions": True}, "returning the attention weights"),
        ("Llama", {"a_later_option": 2}, "the option a_later_option"),
    ],
)
def test_what_it_cannot_honour_is_an_error(name, given, message):
    with pytest.raises((ValueError, AttributeError), match=message):
        tiny(name)[0](TOKENS, **given)


@pytest.mark.parametrize(
    "overlay",
    [
        {"or_mask_function": lambda _, __, query, key: key < 4},
        {"or_mask_function": lambda _, __, query, key: (query == 20) & (key == 21)},
        {"and_mask_function": lambda _, __, query, key: (query - key < 5) | (key == 0)},
        {"and_mask_function": lambda _, __, query, key: (query != 22) | (key != 0)},
    ],
    ids=["prefix", "one-more", "first-token", "one-less"],
)
def test_a_mask_that_is_off_by_any_element_is_an_error(overlay, monkeypatch):
    model, _ = tiny("Llama")
    monkeypatch.setattr(hf_masks, "_STRIP_ELEMENTS", 2 * 24 * 5)
    create = pytest.importorskip("transformers.masking_utils").create_causal_mask
    mask = create(model.config, torch.zeros(2, 24, 64), None, None, **overlay)
    with pytest.raises(ValueError, match="mask is none of them"):
        model(TOKENS, attention_mask=mask, use_cache=True)
