"""Tiny models of transformers' architectures: what is converted, and that it computes the same."""

import copy

import pytest
import torch

import fp8ext
from fp8ext.testing.models import sgd, warm_graph

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
MIXTURE = {**LLAMA, "num_local_experts": 4, "num_experts_per_tok": 2}
FINE = {**LLAMA, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
ROUTED |= {"intermediate_size": 96, "moe_intermediate_size": 32, "num_key_value_heads": 4}
MODELS = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma2", "olmo2", "cohere"], LLAMA),
    **dict.fromkeys(["phi", "phi3", "starcoder2", "stablelm", "granite"], LLAMA),
    **{kind: {"intermediate_size": 96} for kind in ("gpt_neox", "bert")},
    **{kind: {} for kind in ("gpt2", "bloom", "falcon", "mpt")},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "gptj": {"rotary_dim": 8},
    **dict.fromkeys(["mixtral", "gpt_oss", "granitemoe", "phimoe", "minimax"], MIXTURE),
    **dict.fromkeys(["qwen3_moe", "olmoe"], FINE),
    "qwen2_moe": {**FINE, "shared_expert_intermediate_size": 32},
    "deepseek_v3": {**ROUTED, **LATENT, "v_head_dim": 16, "first_k_dense_replace": 1},
    "nemotron_h": {**ROUTED, "head_dim": 16, "layers_block_type": ["attention", "moe"]},
    "llama4_text": {**MIXTURE, "intermediate_size_mlp": 96},
    "jetmoe": {"intermediate_size": 96, "num_key_value_heads": 2, "kv_channels": 16},
    "mamba": {"state_size": 16},
}
# The architectures that stay under 95%, and what `stats` must then say.
EXCUSED = {
    "jetmoe": "JetMoeParallelExperts does not use the experts interface of transformers",
    "mamba": "MambaMixer uses it directly, and not through a linear layer",
}
OUTSIDE = {"embedding", "output head", "router", "convolution", "bias"}
TOKENS = torch.arange(24).view(2, 12) * 7 % 61 + 3


def tiny(kind, **options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **MODELS[kind], **options})
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    return model.eval()


def logits(model, device="cpu"):
    return model(TOKENS.to(device), use_cache=False).logits


def error(found, wanted):
    return float((found - wanted).detach().norm() / wanted.detach().norm())


def assert_95_percent_or_a_reason(device_type, kind):
    plain = tiny(kind).to(device_type)
    every = dict(plain.named_parameters(remove_duplicate=False))
    sizes = {name.removesuffix(".weight"): p.numel() for name, p in every.items() if p.dim() > 1}
    for weights in (None, "fp8"):
        model = fp8ext.convert(copy.deepcopy(plain), weights=weights)
        ours = logits(model, device_type)
        found = fp8ext.stats(model)
        assert sorted([*(layer.name for layer in found.layers), *found.left_alone]) == sorted(sizes)
        counted = sum(
            size for name, size in sizes.items() if found.left_alone.get(name) not in OUTSIDE
        )
        in_fp8 = sum(sizes[layer.name] for layer in found.layers if layer.backend != "not run")
        if kind in EXCUSED:
            assert in_fp8 < 0.95 * counted
            assert set(found.left_alone.values()) - OUTSIDE == {EXCUSED[kind]}
        else:
            assert in_fp8 >= 0.95 * counted
        assert 0 < error(ours, logits(plain, device_type)) < 0.15
    by_its_own_code = logits(fp8ext.revert(model), device_type)
    assert error(by_its_own_code, ours) < 1e-5


@pytest.mark.filterwarnings("ignore:fp8ext.convert converted only")
@pytest.mark.parametrize("kind", [kind for kind in MODELS if kind != "mamba"])
def test_95_percent_run_in_fp8_or_stats_says_why(device_type, kind):
    assert_95_percent_or_a_reason(device_type, kind)


def test_stats_says_what_mamba_reads_by_itself():
    """On the CPU: a simulated GPU has no depthwise convolution."""
    assert_95_percent_or_a_reason("cpu", "mamba")


def test_mixtral_s_blocks_take_at_most_0_27_of_their_bytes(scaling):
    def held(model):
        return sum(x.numel() * x.element_size() for x in model.model.layers.state_dict().values())

    model = tiny("mixtral", hidden_size=128, intermediate_size=448, num_local_experts=8)
    before = held(model)
    assert held(fp8ext.convert(model, fp8ext.Recipe(scaling), weights="fp8")) <= 0.27 * before


def test_the_warning_names_the_experts_that_were_missed():
    with pytest.warns(UserWarning, match=rf"weights \(8 left alone: {EXCUSED['jetmoe']}, 9\d%"):
        fp8ext.convert(tiny("jetmoe"))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "nemotron_h"])
def test_experts_have_the_gradients_of_transformers(device_type, scaling, kind):
    plain = tiny(kind).to(device_type)
    plain = next(module for name, module in plain.named_modules() if name.endswith(".experts"))
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    ours = fp8ext.convert(copy.deepcopy(plain), fp8ext.Recipe(scaling))
    x, grad = torch.randn(2, 24, 64, device=device_type)
    weights, index = torch.rand(24, 3, device=device_type).topk(2)  # the last expert gets none
    results = []
    for module in (ours, plain):
        leaves = [x.requires_grad_(), weights.requires_grad_(), *module.parameters()]
        out = module(x, index, weights)
        results.append([out, *torch.autograd.grad(out, leaves, grad)])
    assert max(map(error, *results)) < 0.2


def llama_4_experts(device):
    plain = tiny("llama4_text").model.layers[0].feed_forward.experts.to(device)
    return plain, torch.randn(4 * 6, 64, device=device, requires_grad=True)


def test_llama_4_s_experts_have_its_gradients(device_type, scaling):
    plain, x = llama_4_experts(device_type)
    x.data[6:12] = 0  # as it passes for an expert without tokens
    ours, grad, results = fp8ext.convert(copy.deepcopy(plain), fp8ext.Recipe(scaling)), x + 1, []
    for module in (ours, plain):
        out = module(x)
        results.append([out, *torch.autograd.grad(out, [x, *module.parameters()], grad)])
    assert all(0 < found < 0.2 for found in map(error, *results))
    with pytest.raises(ValueError, match="23 rows cannot be shared equally by 4 experts"):
        ours(x[1:])


@pytest.mark.parametrize("weights", [None, "fp8"])
def test_llama_4_s_experts_compile_and_are_captured(device_type, weights):
    plain, x = llama_4_experts(device_type)
    experts, results = fp8ext.convert(plain, weights=weights), []
    if device_type == "cuda":
        with torch.no_grad():
            graph = warm_graph(lambda: results.append(experts(x)))
            x.normal_()
            graph.replay()
            assert torch.equal(results[-1], experts(x))
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), experts(x))


@pytest.mark.parametrize("weights", [None, "fp8"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_lora_adapts_the_experts(kind, weights):
    peft, recipe = pytest.importorskip("peft"), fp8ext.Recipe("delayed", history=4)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    config = peft.LoraConfig(**targets, init_lora_weights=False)
    model = fp8ext.convert(peft.get_peft_model(tiny(kind), config), recipe, weights=weights)
    keys, ours = set(model.state_dict()), logits(model)
    ours.square().mean().backward()
    assert set(model.state_dict()) == keys
    plain = fp8ext.revert(copy.deepcopy(model))
    logits(plain).square().mean().backward()
    pairs = zip(*([p.grad for p in m.parameters() if p.requires_grad] for m in (model, plain)))
    assert max(error(*pair) for pair in pairs) < (1e-4 if weights else 0.5)
    sgd(model, lr=10).step()
    assert error(logits(model), ours) > 0.01


def test_offloaded_experts_are_stored_as_fp8():
    accelerate = pytest.importorskip("accelerate")
    model = fp8ext.convert(accelerate.cpu_offload(tiny("gpt_oss"), "cpu"), weights="fp8")
    assert torch.equal(logits(model), logits(fp8ext.convert(tiny("gpt_oss"), weights="fp8")))


@pytest.mark.parametrize("scaling", ["current", "rowwise", "blockwise"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_only_one_scale_lets_later_tokens_move_earlier_logits(kind, scaling):
    model, changed = fp8ext.convert(tiny(kind), fp8ext.Recipe(scaling)), TOKENS.clone()
    changed[:, 6:] = TOKENS[:, 6:].flip(0, 1) - 1
    moved = error(model(changed).logits[:, :6], logits(model)[:, :6])
    assert moved > 1e-3 if scaling == "current" else moved < 1e-5
