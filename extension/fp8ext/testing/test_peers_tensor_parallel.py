"""The `tp_plan` of transformers, where that is installed, on real processes."""

import copy

import pytest
import torch

import fp8ext
from fp8ext._native import compat
from fp8ext.testing.parallel import assert_close, gradients, mesh_of

TOO_OLD = compat.why_no_tensor_parallelism()
pytestmark = pytest.mark.skipif(bool(TOO_OLD), reason=str(TOO_OLD))
STYLES = "transformers.distributed.tensor_parallel"


def parallelized(model, mesh):
    """Apply the model's own plan, as from_pretrained does. That would want a GPU for each rank."""
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    for pattern, name in model.config.base_model_tp_plan.items():
        if pattern.startswith("layers."):
            layer = model.model.get_submodule(pattern.replace("*", "0"))
            style = ALL_PARALLEL_STYLES[name]
            for key in list(layer._parameters):
                style.shard_param(layer, key, mesh, config=model.config)
            style.install_forward(layer, mesh, config=model.config)
    return model


def on_rank_plan(scaling, options):
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8}
    sizes.update(num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2)
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, mlp_bias=True))
    tokens, results = torch.arange(16).view(2, 8), []
    for model in (parallelized(copy.deepcopy(plain), mesh_of("cpu")), plain):
        fp8ext.convert(model, fp8ext.Recipe(scaling), **options)
        assert len(fp8ext.stats(model).layers) == 7
        model(tokens, labels=tokens).loss.backward()
        with torch.no_grad():  # then the layers get local tensors in place of DTensors
            logits = model(tokens).logits
            reverted = fp8ext.revert(model)(tokens).logits
        results.append({"logits": logits, "reverted": reverted, **gradients(model)})
    assert_close(*results, 1e-3)  # another order of sums may tip a rounding in the next layer


@pytest.mark.parametrize(("scaling", "options"), [("delayed", {}), ("rowwise", {"weights": "fp8"})])
def test_llama_under_its_tp_plan_equals_one_rank_s(start_ranks, scaling, options):
    pytest.importorskip(STYLES)
    start_ranks(2, "cpu").run(on_rank_plan, scaling, options)
