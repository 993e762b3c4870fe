"""What every [[pytorch]] entry has, whatever its `from` key says."""

from __future__ import annotations

import abc
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from fp8build.host.cuda import Architecture
from fp8build.host.module import Module, Toolchain
from fp8build.host.torch_releases import last_of
from fp8build.matrix.schema import PyTorchTable
from fp8build.util.errors import BadInput
from fp8build.util.toml import key_error


@dataclass(frozen=True)
class EntryTable:
    """A [[pytorch]] table, with its place for error messages."""

    path: Path
    index: int
    keys: PyTorchTable

    def key_error(self, key: str, message: str) -> BadInput:
        return key_error(self.path, ["pytorch", self.index, key], message)

    def required(self, key: str) -> str:
        value: str | None = getattr(self.keys, key)
        if value is None:
            advice = PyTorchTable.model_fields[key].description
            raise self.key_error(key, f'from = "{self.keys.origin}" needs this key.\n{advice}')
        return value

    def file(self, key: str) -> Path:
        return self.path.absolute().parent / os.path.expanduser(self.required(key))

    def full_version(self) -> str:
        """Return the `version` key. "2.7" stands for its last patch release."""
        given = self.required("version")
        version = given if given.count(".") > 1 else last_of(given)
        if version is None:
            message = f'fp8build knows no release of {given}.\nWrite it in full, as in "{given}.0".'
            raise self.key_error("version", message)
        return version

    def common_fields(self, version: str, python: str, **overrides: Any) -> dict[str, Any]:
        """Return the fields of PyTorchEntry. The `version` key must agree with `version`."""
        keys = self.keys
        found, given = (f"{text.replace('+', '.')}." for text in (version, keys.version or version))
        if not found.startswith(given):
            message = f"the {keys.origin} has {version}.\nCorrect the key or remove it."
            raise self.key_error("version", message)
        fields = keys.model_dump(include={"name", "cuda"})
        fields.update(index=self.index, version=version, python=python, capabilities=())
        return {**fields, "toolchain": keys.toolchain, "env": tuple(keys.env.items()), **overrides}


@dataclass(frozen=True)
class PyTorchEntry(abc.ABC):
    origin: ClassVar[str]  # the value of `from`
    keys: ClassVar[tuple[str, ...]]  # the keys that only some kinds of entry accept
    toolkit_key: ClassVar[str] = "cuda"  # the key that chooses its CUDA toolkit

    index: int
    name: str | None
    version: str
    python: str  # "" if only its lock has the version
    cuda: str | None
    capabilities: tuple[Architecture, ...]  # unless a package or the site has others
    toolchain: Toolchain | None  # None is EasyBuild's SYSTEM
    env: tuple[tuple[str, str], ...]

    @classmethod
    @abc.abstractmethod
    def load(cls, table: EntryTable) -> PyTorchEntry: ...

    @property
    @abc.abstractmethod
    def module(self) -> Module:
        """The module of its PyTorch."""

    @property
    def id(self) -> str:
        return self.name or self.release

    @property
    def release(self) -> str:
        """The version without a local part such as "+cpu"."""
        return self.version.partition("+")[0]

    @property
    def cuda_suffix(self) -> str:
        return f"-CUDA-{self.cuda}" if self.cuda else ""

    @property
    def package_suffix(self) -> str:
        """The version suffix of a package that is built for it."""
        return f"-PyTorch-{self.release}{self.module.suffix}{self.cuda_suffix}"
