"""The properties of a PyTorch build, read from its files. fp8build never imports torch."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Optional

from pydantic import BaseModel, ConfigDict


class TorchBuild(BaseModel):
    model_config = ConfigDict(frozen=True)

    cuda: Optional[str]
    architectures: tuple[str, ...]  # as torch.cuda.get_arch_list() gives them; () if unknown
    cxx_standard: int


def version_field(version_py: str, name: str) -> str | None:
    match = re.search(rf"""^{name}\b[^=\n]*= *["']([^"']+)["']""", version_py, re.MULTILINE)
    return match[1] if match else None


def read_torch_build(read: Callable[[str], bytes]) -> TorchBuild:
    """Read the properties. `read` returns a file of the torch package, or b"" if it is absent."""
    cuda = version_field(read("version.py").decode(), "cuda")
    standard = re.search(rb"CXX_STANDARD (\d+)", read("share/cmake/Torch/TorchConfig.cmake"))
    # The list is compiled into this library as one string.
    library = read("lib/libtorch_python.so") if cuda else b""
    lists = re.findall(rb"\0(sm_\d+[a-z]?(?: (?:sm|compute)_\d+[a-z]?)*)(?=\0)", library)
    return TorchBuild(
        cuda=cuda,
        architectures=tuple(max(lists, key=len, default=b"").decode().split()),
        cxx_standard=int(standard[1]) if standard else 17,
    )


def oldest_gcc(cxx_standard: int) -> int:
    """Return the oldest GCC that compiles torch's headers under this standard."""
    return {14: 8, 17: 9}.get(cxx_standard, 11)
