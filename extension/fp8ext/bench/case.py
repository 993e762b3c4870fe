"""What a benchmark consists of."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fp8ext._native import compat

EAGER, COMPILED, COPY = "eager", "torch.compile", "copy"
TORCHAO, TORCHAO_COMPILED, TRANSFORMER_ENGINE = "torchao", "torchao compiled", "TransformerEngine"
FLOAT32, BFLOAT16, UNPACKED = "float32", "bfloat16", "unpacked"
LOOP, TRANSFORMERS = "loop", "transformers"  # for experts; the first is over converted layers


class Settings(NamedTuple):
    """The sizes to measure. Each group has its own default for what is None or empty."""

    device: torch.device
    dtypes: Sequence[torch.dtype] = ()
    size: int | None = None
    tokens: int | None = None
    lengths: Sequence[int] = ()
    heads: int = 8
    dim: int = 64
    times: int = 1  # as much work as the sizes say

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def has_fp8_cores(self) -> bool:
        return self.on_gpu and torch.cuda.get_device_capability(self.device) >= (8, 9)

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes[0] if self.dtypes else torch.bfloat16

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.randn(shape, device=self.device).to(dtype or self.dtype)


class Side(NamedTuple):
    """One way to do a case's work."""

    work: Callable[[], Any]
    moved: int = 0  # bytes read and written, where a copy is the limit
    memory: int | None = None  # bytes, of what the case's `memory` names
    is_exact: bool = False  # its tensors must have the bytes of fp8ext's
    kernel_calls: int | None = None
    input_casts: int | None = None


class Target(NamedTuple):
    """A bound on one of fp8ext's sides, against the best of some peers."""

    side: str
    measure: str  # "speed" has a lower bound; "time", "memory" and the counts an upper one
    peers: Sequence[str]
    bound: float


class Case(NamedTuple):
    """Work that fp8ext and its peers do. Sides are made only when they are timed."""

    shape: str
    ours: Mapping[str, Callable[[], Side]]
    peers: Mapping[str, Callable[[], Side]]
    targets: Sequence[Target] = ()
    memory: str = ""


class UnavailableError(Exception):
    """A peer cannot run here; the message says why."""


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bytes_of(*tensors: torch.Tensor) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    def held(x: Any) -> int:
        if hasattr(x, "__tensor_flatten__"):  # torchao wraps several tensors in one
            return sum(held(getattr(x, name)) for name in x.__tensor_flatten__()[0])
        return bytes_of(x) if isinstance(x, torch.Tensor) else 0

    return sum(held(x) for state in optimizer.state.values() for x in state.values())


def copy_of(*tensors: torch.Tensor) -> Side:
    pairs = [(torch.zeros_like(tensor), tensor) for tensor in tensors]
    return Side(lambda: [to.copy_(tensor) for to, tensor in pairs], 2 * bytes_of(*tensors))


def float8() -> torch.dtype:
    found: torch.dtype | None = getattr(torch, "float8_e4m3fn", None)
    if found is None:
        raise UnavailableError("this PyTorch has no float8 type")
    return found


def compiled(function: Any, device: torch.device) -> Any:
    if not compat.CAN_COMPILE:
        raise UnavailableError("this PyTorch is older than 2.4")
    if device.type == "cpu" and compat.compiles_without_vectors():
        raise UnavailableError(
            "it would make scalar code here, as it does when it links to a system's other libtorch"
        )
    importlib.import_module("torch._dynamo").reset()  # or its limit on recompiling is soon reached
    return torch.compile(function, fullgraph=True, dynamic=False)


def peer_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UnavailableError(f"{error.name} is not installed") from None


def transformer_engine(settings: Settings) -> Any:
    if not settings.has_fp8_cores:
        raise UnavailableError("it needs a GPU with FP8 cores")
    return peer_module("transformer_engine.pytorch")
