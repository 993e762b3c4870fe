"""The host's time for a tiny layer's forward and backward on a simulated GPU, over nn.Linear's.

Run it through `make bench-host`. Our kernels and cuBLASLt's GEMMs are launched and not run.
Backward stays on the calling thread, since handing it to the device's costs both sides the same.
nn.Linear's ops pay for the simulation, so it is also timed on the CPU, in its fastest type.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

import fp8ext
import simulated_gpu
from fp8ext.bench.timing import hardware, in_turns

SIZE = 16
CPU = torch.device("cpu")


def passes(
    layer: torch.nn.Module, device: str, dtype: torch.dtype = torch.bfloat16
) -> Callable[[], object]:
    layer.to(device, dtype)
    x, grad = (torch.randn(SIZE, SIZE).to(device, dtype) for _ in range(2))
    inputs = [x.requires_grad_(), *layer.parameters()]
    return lambda: torch.autograd.grad(layer(x), inputs, grad)


def main() -> None:
    torch.set_num_threads(1)
    sides = {
        "nn.Linear": passes(torch.nn.Linear(SIZE, SIZE), "cuda"),
        "CPU, float32": passes(torch.nn.Linear(SIZE, SIZE), "cpu", torch.float32),
    }
    for scaling in ("current", "delayed", "rowwise", "blockwise"):
        layer = fp8ext.Linear(SIZE, SIZE, recipe=fp8ext.Recipe(scaling))
        sides[f"fp8ext, {scaling}"] = passes(layer, "cuda")
    print(f"{torch.cuda.get_device_name()} on {hardware(CPU)}; PyTorch {torch.__version__}")
    print(f"{'':18}{'us':>6}{'ratio':>10}{'over CPU':>11}{'kernels':>9}{'GEMMs':>7}{'torch':>7}")
    with simulated_gpu.idle(), torch.autograd.set_multithreading_enabled(False):
        for work in sides.values():
            work()
        times = [timing.median * 1e3 for timing in in_turns(list(sides.values()), CPU, 300)]
        for (name, work), time in zip(sides.items(), times):
            with simulated_gpu.counting() as counts:
                work()
            ratios = f"{time / times[0]:10.2f}{time / times[1]:11.2f}"
            print(f"{name:18}{time:6.0f}{ratios}{counts.launches:9}{counts.gemms:7}", end="")
            print(f"{counts.torch_ops:7}")


if __name__ == "__main__":
    main()
