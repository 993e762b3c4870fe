"""Times fp8ext beside eager torch, torch.compile, other FP8 libraries and a plain copy."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

import fp8ext
from fp8ext._native.cast_paths import why_unavailable
from fp8ext.bench import (
    attention,
    block,
    case,
    casts,
    experts,
    layers,
    measure,
    optimizer,
    report,
    weights,
)
from fp8ext.bench.chart import chart
from fp8ext.bench.timing import hardware

GROUPS = {
    "casts": casts.cases,
    "linear": layers.training,
    "host": layers.host,
    "weights": weights.cases,
    "attention": attention.cases,
    "block": block.cases,
    "experts": experts.cases,
    "optimizer": optimizer.cases,
}
PEERS = (
    *(case.EAGER, case.FLOAT32, case.BFLOAT16, case.COMPILED, case.COPY),
    *(case.TORCHAO, case.TORCHAO_COMPILED, case.TRANSFORMER_ENGINE, case.UNPACKED),
    *(case.LOOP, case.TRANSFORMERS),
)
LEGEND = (
    "Times are medians in ms, ± half the distance between the quartiles. In brackets: how many\n"
    "times as fast fp8ext is, or its share of the copy's bytes per second."
)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _device(text: str) -> torch.device:
    kind, _, index = text.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    if kind == "cuda" and (reason := why_unavailable("integer")):
        raise argparse.ArgumentTypeError(reason)
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"there is no {text}")
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)


def _output(text: str) -> Path:
    """Return the path if it can be written, so that no run is lost to a mistyped folder."""
    path = Path(text).expanduser()
    if text != "-" and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"cannot write a file at {path}")
    return path


def _arguments(given: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m fp8ext.bench", description=__doc__)
    add, best = parser.add_argument, "cpu" if why_unavailable("integer") else "cuda"
    add("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}; by default all")
    add("--device", type=_device, default=best, help="by default a GPU, if there is one")
    add("--peers", nargs="+", choices=PEERS, default=[], metavar="PEER", help=", ".join(PEERS))
    add("--dtype", "--dtypes", nargs="+", choices=["bfloat16", "float16", "float32"], default=[])
    add("--size", type=_positive, help="of a matrix's side; by default that of the targets")
    add("--tokens", type=_positive, help="for linear, block and weights")
    add("--lengths", type=_positive, nargs="+", default=[], help="for attention")
    add("--heads", type=_positive, default=8, help="for attention")
    add("--dim", type=_positive, default=64, help="of a head")
    add("--threads", type=_positive, default=torch.get_num_threads())
    add("--rounds", type=_positive, default=40, help="turns of each side; slow ones take fewer")
    add("--growth", action="store_true", help="time fp8ext alone, at once and ten times the work")
    add("--json", type=_output, metavar="FILE", help="with -, the tables go to standard error")
    add("--chart", type=_output, metavar="FILE", help="an SVG picture of the ratios")
    args = parser.parse_args(given)
    if unknown := [name for name in args.groups if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]!r}. Choose from {', '.join(GROUPS)}.")
    if len(args.dtype) > 1 and args.groups != ["attention"]:
        parser.error("only the attention group takes several types")
    if args.growth and args.chart:
        parser.error("--growth has no peers, and so no chart")
    return args


def _run(args: argparse.Namespace) -> None:
    device, dtypes = args.device, [getattr(torch, name) for name in args.dtype]
    settings = case.Settings(
        device, dtypes, args.size, args.tokens, args.lengths, args.heads, args.dim
    )
    setting = {
        "hardware": hardware(device),
        "threads": args.threads,
        "path": fp8ext.cast_path(device),
        "torch": str(torch.__version__),
        "fp8ext": fp8ext.__version__,
    }
    title = "{hardware}; threads: {threads}; path: {path}; PyTorch {torch}".format(**setting)

    def show(text: str) -> None:
        is_taken = Path("-") in (args.json, args.chart)
        print(text, end="\n\n", file=sys.stderr if is_taken else sys.stdout, flush=True)

    show(title if args.growth else f"{title}\n{LEGEND}")
    results: list[measure.Measured] = []
    growths: list[measure.Growth] = []
    try:
        for group in (GROUPS[name] for name in dict.fromkeys(args.groups or GROUPS)):
            if args.growth:
                large = group(settings._replace(times=10))
                growths += measure.growth(group(settings), large, device, args.rounds)
            else:
                new = [measure.measure(c, device, args.rounds, args.peers) for c in group(settings)]
                show(report.times(new))
                results += new
        show(report.growths(growths) if args.growth else report.targets(results))
    finally:  # what was measured is kept
        _write(args.json, json.dumps(report.document(setting, results, growths), indent=2) + "\n")
        _write(args.chart, chart(title, report.ratios(results)))


def _write(path: Path | None, text: str) -> None:
    if path == Path("-"):
        sys.stdout.write(text)
    elif path:
        path.write_text(text, encoding="utf-8")


def main(given: Sequence[str] | None = None) -> int:
    args = _arguments(given)
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that measures memory is chatty
    if args.device.type == "cuda":
        torch.cuda.set_device(args.device)
    # Inductor's cache does not tell instruction sets apart, and then gives wrong results.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        try:
            _run(args)
        except measure.DifferentBytesError as error:
            print(error, file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
