"""What fast accumulation costs on the real activations of pretrained models.

Each layer gets the input that it has in the unconverted model on Python's help texts. Its error is
the norm of its difference from the exact GEMM of the same FP8 operands, over that GEMM's.
`make bench-accumulation` runs this on a simulated H100. It also runs on a real one.
"""

from __future__ import annotations

import argparse
import copy
import importlib
import statistics
from typing import Any

import torch
from finetune import load_text
from torch import nn

import fp8ext

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "openai-community/gpt2",
    "facebook/bart-large-cnn",
]


def errors(layer: Any, x: torch.Tensor) -> list[float]:
    """Return the errors without and with fast accumulation, and that of rounding to FP8."""
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()
    a, b = (fp8ext.quantize(operand).dequantize().double() for operand in (x, weight))
    exact, results = a @ b.t(), []
    for fast in (False, True):
        twin = copy.deepcopy(layer).cuda()
        twin.bias = None
        fp8ext.convert(twin, fp8ext.Recipe(fast_accumulation=fast))
        with fp8ext.force_gemm("cublaslt"):
            results.append(twin(x.cuda()).cpu())
    results.append(x @ weight.t())
    return [float((result - exact).norm() / exact.norm()) for result in results]


@torch.no_grad()
def report(name: str, length: int) -> None:
    transformers: Any = importlib.import_module("transformers")
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    inputs: dict[nn.Module, torch.Tensor] = {}
    kinds = nn.Linear, transformers.pytorch_utils.Conv1D
    hooks = [
        layer.register_forward_pre_hook(lambda layer, given: inputs.update({layer: given[0][0]}))
        for layer in model.modules()
        if isinstance(layer, kinds)
    ]
    model(load_text(transformers.AutoTokenizer.from_pretrained(name), length)[1][:1])
    for hook in hooks:
        hook.remove()
    columns = zip(*(errors(layer, x) for layer, x in inputs.items()))
    cells = "".join(f"{statistics.median(column):10.3%} {max(column):7.3%}" for column in columns)
    print(f"{name:36}{max(x.shape[1] for x in inputs.values()):6}{cells}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--length", type=int, default=128, help="of the text, in tokens")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}: the error of the median and of the worst layer")
    print(f"{'':36}{'K':>6}{'default':>18}{'fast':>18}{'FP8 rounding':>18}")
    for name in args.models:
        report(name, args.length)


if __name__ == "__main__":
    main()
