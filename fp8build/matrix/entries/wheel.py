"""from = "wheel": PyTorch's binary wheels, from pip's index."""

from __future__ import annotations

from dataclasses import dataclass

from fp8build.host.module import Module
from fp8build.matrix.entries.base import EntryTable, PyTorchEntry


@dataclass(frozen=True)
class WheelEntry(PyTorchEntry):
    origin, keys = "wheel", ("python", "cuda", "toolchain")
    site_cuda: Module | None  # instead of the host's toolkit

    @classmethod
    def load(cls, table: EntryTable) -> WheelEntry:
        fields = table.common_fields(table.full_version(), table.required("python"))
        cuda = table.keys.cuda
        if not (cuda and cuda.count(".") > 1 and table.keys.toolchain):
            return cls(**fields, site_cuda=None)
        fields["cuda"] = cuda.rpartition(".")[0]
        return cls(**fields, site_cuda=Module("CUDA", cuda, of_site=True))

    @property
    def cuda_suffix(self) -> str:
        return f"-CUDA-{self.site_cuda.version}" if self.site_cuda else super().cuda_suffix

    @property
    def module(self) -> Module:
        return Module("PyTorch", self.release, f"-{self.name or 'whl'}", self.toolchain)
