"""One module for each kind of [[pytorch]] entry."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from fp8build.host.cuda import DEFAULT_CAPABILITIES, Architecture, distinct
from fp8build.matrix.entries.base import EntryTable, PyTorchEntry
from fp8build.matrix.entries.conda import CondaEntry
from fp8build.matrix.entries.easyconfig import EasyconfigEntry
from fp8build.matrix.entries.interpreter import InterpreterEntry
from fp8build.matrix.entries.wheel import WheelEntry
from fp8build.matrix.schema import MatrixFile

_KINDS: list[type[PyTorchEntry]] = [WheelEntry, CondaEntry, InterpreterEntry, EasyconfigEntry]


def load_entry(path: Path, file: MatrixFile, index: int) -> PyTorchEntry:
    table = EntryTable(path, index, file.pytorch[index])
    kind = next(kind for kind in _KINDS if kind.origin == table.keys.origin)
    if table.keys.name == "host":
        message = "this name marks the wrappers of the host's tools.\nChoose another."
        raise table.key_error("name", message)
    for key in (key for other in _KINDS for key in other.keys if key not in kind.keys):
        if getattr(table.keys, key):
            origins = " or ".join(f'"{other.origin}"' for other in _KINDS if key in other.keys)
            advice = f"Remove it, or use from = {origins}."
            raise table.key_error(key, f'from = "{kind.origin}" takes no such key.\n{advice}')
    entry = kind.load(table)
    if entry.cuda is None:
        return entry
    if entry.cuda.count(".") > 1:
        cause = f"{entry.cuda} names a CUDA module of the site, which takes wheels on a toolchain."
        minor = entry.cuda.rpartition(".")[0]
        raise table.key_error("cuda", f'{cause}\nFor the host\'s toolkit, write "{minor}".')
    capabilities = _capabilities(file, entry.cuda, entry.release)
    for capability in (item for p in file.packages for item in p.capabilities or capabilities):
        if not capability.builds_with(entry.cuda):
            cause = f"CUDA {entry.cuda} cannot build for capability {capability}."
            advice = "Choose another toolkit, or change package.capabilities or the node"
            raise table.key_error(kind.toolkit_key, f"{cause}\n{advice} that asks for it.")
    return replace(entry, capabilities=capabilities)


def _capabilities(file: MatrixFile, toolkit: str, release: str) -> tuple[Architecture, ...]:
    """Return the defaults and the nodes', for a package that names none."""
    declared = [(node, node.capability) for node in file.nodes.values() if node.capability]
    needed = {gpu for node, gpu in declared if node.takes(release)}
    # Also other entries' nodes, since entries with one toolkit share their libraries.
    optional = {*DEFAULT_CAPABILITIES, *(gpu for _, gpu in declared)}
    needed |= {gpu for gpu in optional if gpu.builds_with(toolkit)}
    return distinct(map(Architecture, needed))
