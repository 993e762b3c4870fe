"""Holds this GPU's cuBLASLt against the double's arithmetic, bit for bit: `ci/gpu-check double`.

It prints the share of equal results for several intervals at which sums might move to float32. If
the double's is not the one at 100%, change it, and PROMOTION_INTERVAL of the suite's bound.
"""

from __future__ import annotations

import itertools
import sys
import tempfile
from pathlib import Path

import torch

import fp8ext
from tensor_core_model import Operand, TensorCores

SIDE = 2048  # gives every multiprocessor a tile, so that cuBLASLt has no reason to split K
DEPTH = 4096
COMPARED = 128  # rows and columns


def modelled(cores: TensorCores, x: torch.Tensor, weight: torch.Tensor, chain: int) -> torch.Tensor:
    """Powers of two as scales round nothing, so only the sums matter."""
    major, minor = torch.cuda.get_device_capability()
    a, b = (fp8ext.quantize(one.cpu(), power_of_two=True) for one in (x, weight))
    values = [(q.dequantize() * q.scale)[:COMPARED] for q in (a, b)]
    total = torch.zeros(COMPARED, COMPARED)
    for k in range(0, DEPTH, chain):
        left, right = (Operand.at(one[:, k:].data_ptr(), COMPARED, DEPTH, "e4m3") for one in values)
        sums = torch.zeros_like(total)
        cores.accumulate(left, right, chain, 10 * major + minor, sums.data_ptr())
        total += sums
    return total * a.scale_inv * b.scale_inv


@torch.no_grad()
def main(folder: Path) -> int:
    cores, differs = TensorCores(folder), False
    chains = [32, 64, 128, 256, 512, DEPTH]
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}: equal results, if sums move to float32 every")
    print(" " * 30 + "".join(f"{chain:8}" for chain in chains))
    for signs, fast in itertools.product(["mixed", "positive"], [False, True]):
        recipe = fp8ext.Recipe(power_of_two=True, fast_accumulation=fast)
        layer = fp8ext.Linear(DEPTH, SIDE, False, "cuda", recipe=recipe)
        x = torch.randn(SIDE, DEPTH, device="cuda")
        if signs == "positive":
            layer.weight.abs_()
            x.abs_()
        with fp8ext.force_gemm("cublaslt"):
            found = layer(x)[:COMPARED, :COMPARED].cpu()
        equal = {chain: found == modelled(cores, x, layer.weight, chain) for chain in chains}
        shares = "".join(f"{one.float().mean():8.1%}" for one in equal.values())
        print(f"{signs + ' signs':15}{'fast' if fast else 'not fast':15}{shares}")
        differs |= not equal[DEPTH if fast else cores.promotion_interval].all()
    print("cuBLASLt differs from the double." if differs else "cuBLASLt equals the double.")
    return int(differs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
