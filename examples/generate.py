"""Generates text with a pretrained model in bfloat16 and with FP8 weights, and compares the two.

Needs fp8ext and transformers. Each FP8 model is exported and loaded again first. It exits with 1 if
a perplexity on Python's own help texts is more than 2% off.
"""

from __future__ import annotations

import argparse
import copy
import functools
import importlib
import sys
import tempfile
from typing import Any

import torch
from finetune import load_text

import fp8ext
from fp8ext.bench.timing import hardware, in_turns


def perplexity(model: Any, sequences: torch.Tensor) -> float:
    losses = [model(part, labels=part).loss for part in sequences.split(4)]
    return float(torch.stack(losses).mean().exp())


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("scalings", nargs="*", default=["current"], metavar="SCALING")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--prompt", default="A compute cluster is")
    parser.add_argument("--tokens", type=int, default=32, help="to generate")
    parser.add_argument("--length", type=int, default=128, help="of the 32 texts for perplexity")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    transformers: Any = importlib.import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    plain = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    models = {"bfloat16": plain.to(args.device)}
    for scaling in args.scalings:
        with tempfile.TemporaryDirectory() as folder:
            narrow = fp8ext.convert(copy.deepcopy(plain), fp8ext.Recipe(scaling), weights="fp8")
            fp8ext.save_pretrained(narrow, folder)
            models[f"FP8, {scaling}"] = fp8ext.load_pretrained(folder, device=args.device)

    prompt = tokenizer(args.prompt, return_tensors="pt").to(args.device)
    options = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens, "do_sample": False}
    works = [functools.partial(model.generate, **prompt, **options) for model in models.values()]
    print(f"{hardware(args.device)}; {args.model}\n\n{tokenizer.decode(works[1]()[0])}\n")
    timings = in_turns(works, args.device, args.rounds, seconds_each=600)
    held_out = load_text(tokenizer, args.length)[1].to(args.device)
    found = [perplexity(model, held_out) for model in models.values()]
    print("| Weights | Tokens a second | MB | Perplexity |\n|---|--:|--:|--:|")
    for (name, model), timing, value in zip(models.items(), timings, found):
        size = sum(param.numel() * param.element_size() for param in model.parameters()) / 1e6
        print(f"| {name} | {args.tokens / timing.median * 1e3:.1f} | {size:.0f} | {value:.2f} |")
    return int(not all(abs(value / found[0] - 1) <= 0.02 for value in found))


if __name__ == "__main__":
    sys.exit(main())
