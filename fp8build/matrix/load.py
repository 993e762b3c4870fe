"""Checks how the tables of a matrix fit together, and looks at what they point to."""

from __future__ import annotations

import os
from pathlib import Path

from fp8build.cuda import DEFAULT_CAPABILITIES, Capability
from fp8build.errors import BadInput
from fp8build.host.interpreter import inspect_interpreter
from fp8build.matrix.cells import Cell, Entry, Matrix, Node
from fp8build.matrix.parse import mistake, parse
from fp8build.matrix.schema import MatrixFile, NodeTable, PyTorchTable
from fp8build.sources.package import PackageSource, SourceError, open_source

# Modules that fp8build makes besides the package's own.
_RESERVED = {"cmake", "cuda", "fp8build-tools", "gcc", "python", "pytorch"}


def load_matrix(path: Path) -> Matrix:
    file = parse(path)
    source = _source(path, file)
    entries = tuple(_entry(path, file, index) for index in range(len(file.pytorch)))
    for entry in entries:
        for other in entries[: entry.index]:
            if other.id == entry.id or other.module == entry.module:
                raise mistake(
                    path,
                    ["pytorch", entry.index],
                    f"entry {other.index + 1} is also called {other.id}.\n"
                    'Give one of them a name of its own, as in name = "lab".',
                )
    cells = []
    for name, table in file.nodes.items():
        node = Node(name, table.capability, None if table.sbatch is None else tuple(table.sbatch))
        taken = [entry for entry in entries if _takes(table, entry.release)]
        if not taken:
            releases = ", ".join(entry.release for entry in entries)
            message = f"{table.pytorch} matches none of {releases}.\nWiden it, or remove the node."
            raise mistake(path, ["nodes", name, "pytorch"], message)
        if node.capability and not file.package.gpu_tests:
            raise mistake(
                path,
                ["package", "gpu_tests"],
                f"nodes.{name} has a GPU, but nothing says which tests prove that it was used.\n"
                'Write, for example: gpu_tests = "*cuda*"',
            )
        cells += [Cell(entry, node) for entry in taken]
    for entry in entries:
        if all(cell.entry is not entry for cell in cells):
            message = f"no node takes {entry.id}.\nAdd [nodes.local], or remove the entry."
            raise mistake(path, ["pytorch", entry.index], message)
    cells.sort(key=lambda cell: cell.entry.index)
    return Matrix(path, file.package, source, entries, tuple(cells))


def _takes(node: NodeTable, release: str) -> bool:
    return node.pytorch is None or release in node.pytorch


def _source(path: Path, file: MatrixFile) -> PackageSource:
    package, taken = file.package, set(_RESERVED)
    keys = [("package",), *(("package", "libraries", i) for i in range(len(package.libraries)))]
    for key, name in zip(keys, [package.name, *(library.name for library in package.libraries)]):
        if name.lower() in taken:
            message = f"another module is called {name}.\nChoose another name."
            raise mistake(path, [*key, "name"], message)
        taken.add(name.lower())
    try:
        libraries = {library.name: library.source for library in package.libraries}
        return open_source(package.name, package.source, package.version, libraries, path)
    except SourceError as error:
        raise mistake(path, ["package", *error.key], str(error)) from None


def _entry(path: Path, file: MatrixFile, index: int) -> Entry:
    table = file.pytorch[index]

    def wrong(key: str, message: str) -> BadInput:
        return mistake(path, ["pytorch", index, key], message)

    def required(key: str) -> str:
        value: str | None = getattr(table, key)
        if value is None:
            way_out = PyTorchTable.model_fields[key].description
            raise wrong(key, f'from = "{table.origin}" needs this key.\n{way_out}')
        return value

    if table.name == "host":
        raise wrong("name", "this name marks the wrappers of the host's tools.\nChoose another.")
    if table.origin == "wheel":
        if table.interpreter:
            raise wrong("interpreter", 'wheels need none.\nRemove it, or use from = "interpreter".')
        interpreter, version, python = None, required("version"), required("python")
    else:
        try:
            program = path.absolute().parent / os.path.expanduser(required("interpreter"))
            interpreter = inspect_interpreter(program)
        except ValueError as error:
            raise wrong("interpreter", str(error)) from None
        version, python = interpreter.torch_version, interpreter.python
        if table.version not in (None, version, version.partition("+")[0]):
            raise wrong("version", f"the interpreter has {version}.\nCorrect the key or remove it.")
        if table.python not in (None, python):
            raise wrong("python", f"the interpreter is {python}.\nCorrect the key or remove it.")

    capabilities = _capabilities(file, table.cuda, version) if table.cuda else ()
    for capability in capabilities:
        if table.cuda and not capability.builds_with(table.cuda):
            raise wrong(
                "cuda",
                f"CUDA {table.cuda} cannot build for capability {capability}.\nChoose another "
                "toolkit, or change package.capabilities or the node that asks for it.",
            )
    return Entry(index, table.name, version, python, table.cuda, capabilities, interpreter)


def _capabilities(file: MatrixFile, toolkit: str, version: str) -> tuple[Capability, ...]:
    """Those that the matrix names, or else the defaults and the nodes'."""
    if file.package.capabilities:
        return tuple(sorted(set(file.package.capabilities)))
    declared = [(node, node.capability) for node in file.nodes.values() if node.capability]
    needed = {one for node, one in declared if _takes(node, version.partition("+")[0])}
    # Also other entries' nodes, since entries with one toolkit share their libraries.
    welcome = {*DEFAULT_CAPABILITIES, *(one for _, one in declared)}
    return tuple(sorted(needed | {one for one in welcome if one.builds_with(toolkit)}))
