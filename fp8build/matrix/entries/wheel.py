"""from = "wheel": PyTorch's binary wheels, from pip's index."""

from __future__ import annotations

from fp8build.host.module import Module
from fp8build.matrix.entries.base import EntryTable, PyTorchEntry


class WheelEntry(PyTorchEntry):
    origin, keys = "wheel", ("python", "cuda", "toolchain")

    @classmethod
    def load(cls, table: EntryTable) -> WheelEntry:
        return cls(**table.common_fields(table.full_version(), table.required("python")))

    @property
    def module(self) -> Module:
        return Module("PyTorch", self.release, f"-{self.name or 'whl'}", self.toolchain)
