"""Times fp8ext's casts against the same arithmetic under torch.compile, in one run.

Needs fp8ext on PyTorch 2.1 or newer. The two sides take turns on the same tensor and threads, both
allocate their results, and their bytes are compared before anything is timed.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Callable, Sequence

import torch
from timing import hardware, median_ms

import fp8ext

Outputs = Sequence[torch.Tensor]
Work = Callable[[], Outputs]


def cast(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def quantize(x: torch.Tensor) -> Outputs:
    amax = x.abs().max().float()
    scale = torch.full_like(amax, 448) / amax.clamp(min=2**-40)
    return cast(x, scale), scale


def cast_with_amax(x: torch.Tensor, scale: torch.Tensor) -> Outputs:
    return cast(x, scale), x.abs().max().float()


def cast_with_transpose(x: torch.Tensor, scale: torch.Tensor) -> Outputs:
    codes = cast(x, scale)
    return codes, codes.t().contiguous(), x.abs().max().float()


def dequantize(codes: torch.Tensor, scale_inv: torch.Tensor, dtype: torch.dtype) -> Outputs:
    return [(codes.float() * scale_inv).to(dtype)]


def cases(x: torch.Tensor) -> dict[str, tuple[Work, Work]]:
    """For each operation, fp8ext's way and torch.compile's."""
    q = fp8ext.quantize(x)

    def ours(*fields: str, **options: object) -> Work:
        def work() -> Outputs:
            result = fp8ext.quantize(x, **options)  # type: ignore[arg-type]
            return [result.transposed().codes if f == "t" else getattr(result, f) for f in fields]

        return work

    def compiled(function: Callable[..., Outputs], *arguments: object) -> Work:
        fast = torch.compile(function, fullgraph=True, dynamic=False)
        return lambda: fast(*arguments)

    return {
        "quantize": (ours("codes", "scale"), compiled(quantize, x)),
        "cast with amax": (
            ours("codes", "amax", scale=q.scale),
            compiled(cast_with_amax, x, q.scale),
        ),
        "cast with transpose": (
            ours("codes", "t", "amax", scale=q.scale, transpose=True),
            compiled(cast_with_transpose, x, q.scale),
        ),
        "dequantize": (
            lambda: [q.dequantize(dtype=x.dtype)],
            compiled(dequantize, q.as_float8(), q.scale_inv, x.dtype),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--size", type=int, default=4096, help="rows and columns")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()
    # Inductor's cache does not tell instruction sets apart, and then gives wrong results.
    cache = tempfile.TemporaryDirectory()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    x = torch.randn(args.size, args.size, device=args.device).to(getattr(torch, args.dtype))

    print(f"{hardware(args.device)}; PyTorch {torch.__version__}")
    print(f"{args.size} x {args.size} {args.dtype}, path {fp8ext.cast_path(args.device)}\n")
    print("| Operation | fp8ext, ms | torch.compile, ms | Ratio |\n|---|--:|--:|--:|")
    for name, (ours, theirs) in cases(x).items():
        if not all(map(torch.equal, ours(), theirs())):
            raise SystemExit(f"{name}: the two sides give different bytes")
        our_ms, their_ms = median_ms([ours, theirs], args.device, args.rounds)
        print(f"| {name} | {our_ms:.3f} | {their_ms:.3f} | {their_ms / our_ms:.2f} |", flush=True)


if __name__ == "__main__":
    main()
