"""Makes an entry of a [[pytorch]] table. Each origin has keys of its own."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from fp8build.host.cuda import DEFAULT_CAPABILITIES, Capability
from fp8build.host.interpreter import inspect_interpreter
from fp8build.host.module import Module
from fp8build.matrix.cells import PyTorchEntry
from fp8build.matrix.schema import MatrixFile, Origin, PyTorchTable
from fp8build.util.errors import BadInput
from fp8build.util.toml import mistake
from fp8build.util.versions import last_of

# The keys that only some origins take.
_KEYS: dict[str, tuple[Origin, ...]] = {
    "interpreter": ("interpreter",),
    "hotfix": ("interpreter",),
    "build": ("conda",),
    "toolchain": ("wheel",),
    "easyconfig": ("easyconfig",),
    "easybuild": ("easyconfig",),
    "python": ("wheel", "conda", "interpreter"),
    "cuda": ("wheel", "conda", "interpreter"),
}


@dataclass(frozen=True)
class _Table:
    path: Path
    index: int
    keys: PyTorchTable

    def wrong(self, key: str, message: str) -> BadInput:
        return mistake(self.path, ["pytorch", self.index, key], message)

    def required(self, key: str) -> str:
        value: str | None = getattr(self.keys, key)
        if value is None:
            way_out = PyTorchTable.model_fields[key].description
            raise self.wrong(key, f'from = "{self.keys.origin}" needs this key.\n{way_out}')
        return value

    def file(self, key: str) -> Path:
        return self.path.absolute().parent / os.path.expanduser(self.required(key))

    def entry(self, version: str, python: str) -> PyTorchEntry:
        keys = self.keys
        if not f"{version.replace('+', '.')}.".startswith(
            f"{(keys.version or version).replace('+', '.')}."
        ):
            raise self.wrong(
                "version", f"the {keys.origin} has {version}.\nCorrect the key or remove it."
            )
        entry = PyTorchEntry(
            self.index, keys.name, version, python, keys.cuda, (), None, keys.hotfix
        )
        return replace(entry, toolchain=keys.toolchain, env=tuple(keys.env.items()))


def load_entry(path: Path, file: MatrixFile, index: int) -> PyTorchEntry:
    table = _Table(path, index, file.pytorch[index])
    origin = table.keys.origin
    if table.keys.name == "host":
        message = "this name marks the wrappers of the host's tools.\nChoose another."
        raise table.wrong("name", message)
    for key, origins in _KEYS.items():
        if getattr(table.keys, key) and origin not in origins:
            others = " or ".join(f'"{one}"' for one in origins)
            message = f'from = "{origin}" takes no such key.\nRemove it, or use from = {others}.'
            raise table.wrong(key, message)
    entry = {"interpreter": _interpreter, "easyconfig": _easyconfig}.get(origin, _prebuilt)(table)
    if entry.cuda is None:
        return entry
    capabilities = _capabilities(file, entry.cuda, entry.release)
    for capability in capabilities:
        if not capability.builds_with(entry.cuda):
            raise table.wrong(
                "easyconfig" if entry.easyconfig else "cuda",
                f"CUDA {entry.cuda} cannot build for capability {capability}.\nChoose another "
                "toolkit, or change package.capabilities or the node that asks for it.",
            )
    return replace(entry, capabilities=capabilities)


def _prebuilt(table: _Table) -> PyTorchEntry:
    keys, given = table.keys, table.required("version")
    version = given if given.count(".") > 1 else last_of(given)
    if version is None:
        message = f'fp8build knows no release of {given}.\nWrite it in full, as in "{given}.0".'
        raise table.wrong("version", message)
    entry = table.entry(version, table.required("python"))
    if keys.origin == "conda":
        return replace(entry, build=keys.build or ("cuda*" if keys.cuda else "cpu*"))
    return entry


def _interpreter(table: _Table) -> PyTorchEntry:
    program = table.file("interpreter")
    try:
        interpreter = inspect_interpreter(program)
    except ValueError as error:
        raise table.wrong("interpreter", str(error)) from None
    entry = table.entry(interpreter.torch_version, interpreter.python)
    if table.keys.python not in (None, entry.python):
        message = f"the interpreter is {entry.python}.\nCorrect the key or remove it."
        raise table.wrong("python", message)
    return replace(entry, interpreter=interpreter)


def _easyconfig(table: _Table) -> PyTorchEntry:
    """Its name tells all but its Python and its CMake."""
    name, path = table.required("easyconfig"), table.file("easyconfig")
    module = Module.of_easyconfig(path.name)
    if not module or module.name != "PyTorch" or not re.fullmatch(r"\d+(\.\d+){2}", module.version):
        way_out = PyTorchTable.model_fields["easyconfig"].description
        message = f"{path.name} is not named as a recipe of PyTorch is.\n{way_out}"
        raise table.wrong("easyconfig", message)
    if Version(module.version) < Version("1.11"):
        message = f"{module.version} is older than 1.11, the oldest that fp8build supports."
        raise table.wrong("easyconfig", f"{message}\nName a newer one.")
    if "/" in name and not os.path.isfile(path):
        message = f"{path} is not a file.\nCorrect the path, or give only the name of upstream's."
        raise table.wrong("easyconfig", message)
    cuda = re.search(r"-CUDA-(\d+\.\d+)", module.suffix)
    return replace(
        table.entry(module.version, ""),
        cuda=cuda[1] if cuda else None,
        toolchain=module.toolchain,
        easyconfig=path if os.path.isfile(path) else Path(name),
        easybuild=table.keys.easybuild,
    )


def _capabilities(file: MatrixFile, toolkit: str, release: str) -> tuple[Capability, ...]:
    """Those that the matrix names, or else the defaults and the nodes'."""
    if file.package.capabilities:
        return tuple(sorted(set(file.package.capabilities)))
    declared = [(node, node.capability) for node in file.nodes.values() if node.capability]
    needed = {one for node, one in declared if node.takes(release)}
    # Also other entries' nodes, since entries with one toolkit share their libraries.
    welcome = {*DEFAULT_CAPABILITIES, *(one for _, one in declared)}
    return tuple(sorted(needed | {one for one in welcome if one.builds_with(toolkit)}))
