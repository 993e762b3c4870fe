"""Times a layer's forward and backward pass against nn.Linear, and torchao if it is installed."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
from typing import Any

import torch
from timing import hardware, median_ms
from torch import nn

import fp8ext


def torchao_layer(size: int, device: torch.device) -> nn.Module:
    """Eager, as fp8ext is here. Without tensor cores torchao can only emulate."""
    float8: Any = importlib.import_module("torchao.float8")
    emulate = device.type == "cpu" or torch.cuda.get_device_capability(device) < (8, 9)
    model = nn.Sequential(nn.Linear(size, size)).to(device, torch.bfloat16)
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=emulate))
    return model


def saved_share(layer: nn.Module, x: torch.Tensor) -> float:
    """The bytes that backward holds on to, parameters aside, over those of `x` in bfloat16."""
    saved: list[torch.Tensor] = []

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        layer(x)
    own = {parameter.data_ptr() for parameter in layer.parameters()}
    plain = [getattr(tensor, "_data", tensor) for tensor in saved]  # torchao wraps its tensors
    return sum(one.nbytes for one in plain if one.data_ptr() not in own) / (2 * x.numel())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--size", type=int, default=1024, help="inputs and outputs")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    size, device = args.size, args.device

    layers: dict[str, nn.Module] = {
        f"nn.Linear, {name}": nn.Linear(size, size).to(device, getattr(torch, name))
        for name in ("float32", "bfloat16")
    }
    if importlib.util.find_spec("torchao"):
        layers["torchao"] = torchao_layer(size, device)
    for scaling in ("current", "delayed", "rowwise", "blockwise"):
        layer = fp8ext.Linear(size, size, recipe=fp8ext.Recipe(scaling))
        layers[f"fp8ext, {scaling}"] = layer.to(device, torch.bfloat16)

    values = torch.randn(2, args.tokens, size, device=device)
    works, shares = [], []
    for module in layers.values():
        x, grad = (part.to(next(module.parameters()).dtype, copy=True) for part in values)
        inputs = [x.requires_grad_(), *module.parameters()]

        def work(module: nn.Module = module, inputs: Any = inputs, grad: Any = grad) -> object:
            return torch.autograd.grad(module(inputs[0]), inputs, grad)

        work()
        fp8ext.step(module)  # so that delayed scaling has its scales
        works.append(work)
        shares.append(saved_share(module, x))

    times = median_ms(works, device, args.rounds)
    backend = fp8ext.stats(layer).layers[0].backend
    print(f"{hardware(device)}; PyTorch {torch.__version__}")
    print(f"{size} x {size} on {args.tokens} tokens, products through {backend}\n")
    print("| Layer | ms | Over the faster nn.Linear | Saved for backward |\n|---|--:|--:|--:|")
    for name, taken, share in zip(layers, times, shares):
        print(f"| {name} | {taken:.2f} | {taken / min(times[:2]):.2f} | {share:.3f} |")


if __name__ == "__main__":
    main()
