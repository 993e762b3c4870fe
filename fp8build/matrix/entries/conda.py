"""from = "conda": conda-forge's build of PyTorch."""

from __future__ import annotations

from dataclasses import dataclass

from fp8build.host.module import Module
from fp8build.matrix.entries.base import EntryTable, PyTorchEntry


@dataclass(frozen=True)
class CondaEntry(PyTorchEntry):
    origin, keys = "conda", ("python", "cuda", "build")
    build: str  # a pattern for conda's build string

    @classmethod
    def load(cls, table: EntryTable) -> CondaEntry:
        fields = table.common_fields(table.full_version(), table.required("python"))
        return cls(**fields, build=table.keys.build or ("cuda*" if table.keys.cuda else "cpu*"))

    @property
    def module(self) -> Module:
        return Module("PyTorch", self.release, f"-{self.name or 'conda'}")
