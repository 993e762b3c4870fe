"""from = "interpreter": the torch of an environment that the site has already."""

from __future__ import annotations

from dataclasses import dataclass

from fp8build.host.interpreter import Interpreter, inspect_interpreter
from fp8build.host.module import Module
from fp8build.matrix.entries.base import EntryTable, PyTorchEntry


@dataclass(frozen=True)
class InterpreterEntry(PyTorchEntry):
    origin, keys = "interpreter", ("python", "cuda", "interpreter", "hotfix")
    interpreter: Interpreter
    hotfix: bool

    @classmethod
    def load(cls, table: EntryTable) -> InterpreterEntry:
        try:
            found = inspect_interpreter(table.file("interpreter"))
        except ValueError as error:
            raise table.key_error("interpreter", str(error)) from None
        fields = table.common_fields(found.torch_version, found.python)
        if table.keys.python not in (None, found.python):
            message = f"the interpreter is {found.python}.\nCorrect the key or remove it."
            raise table.key_error("python", message)
        return cls(**fields, interpreter=found, hotfix=table.keys.hotfix)

    @property
    def module(self) -> Module:
        return Module("PyTorch", self.release, f"-{self.name or 'env'}")
