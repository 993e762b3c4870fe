"""Loads a matrix: checks its tables against each other, and reads the files that they name."""

from __future__ import annotations

import os
from pathlib import Path

from fp8build.host.prefix import Prefix
from fp8build.matrix.cells import Cell, Matrix, Node, canonical_name
from fp8build.matrix.entries import load_entry
from fp8build.matrix.schema import FORMAT, MAX_CELLS, SCHEDULER_KEYS, MatrixFile, NodeTable
from fp8build.patches.package import patched, with_dependency_patches
from fp8build.sources.kinds import open_source
from fp8build.sources.metadata import Metadata
from fp8build.sources.package import PackageSource, SourceError, SourceRequest
from fp8build.util.errors import BadInput
from fp8build.util.toml import key_error, read_toml

# Modules that fp8build makes besides the package's own.
_RESERVED = {"cmake", "cuda", "fp8build-tools", "gcc", "python", "pytorch", "pytorch-hotfix"}


def parse(path: Path) -> MatrixFile:
    return read_toml(MatrixFile, path, FORMAT)


def load_nodes(path: Path) -> list[Node]:
    return [_node(path, name, table) for name, table in parse(path).nodes.items()]


def _at_site(file: MatrixFile, site: MatrixFile) -> MatrixFile:
    """Return a pull request's matrix with the site's nodes, and with its exclusions added."""
    nodes = {name.lower() for name in site.nodes}
    theirs = [rule for rule in file.exclusions if rule.node is None or rule.node.lower() in nodes]
    added = [rule for rule in site.exclusions if rule not in theirs]
    return file.model_copy(update={"nodes": site.nodes, "exclusions": [*theirs, *added]})


def _with_nodes_as_declared(file: MatrixFile) -> MatrixFile:
    exclusions = [
        rule.model_copy(update={"node": rule.node and canonical_name(rule.node, list(file.nodes))})
        for rule in file.exclusions
    ]
    return file.model_copy(update={"exclusions": exclusions})


def load_matrix(path: Path, site: Path | None = None) -> Matrix:
    file = _at_site(parse(path), parse(site)) if site else parse(path)
    file = _with_nodes_as_declared(file)
    if (count := len(file.pytorch) * len(file.nodes)) > MAX_CELLS:
        message = f"with its entries, that makes {count} cells, and the limit is {MAX_CELLS}."
        raise key_error(site or path, ["nodes"], f"{message}\nSplit the matrix.")
    source = _source(path, file)
    entries = tuple(load_entry(path, file, index) for index in range(len(file.pytorch)))
    for entry in entries:
        for other in entries[: entry.index]:
            if other.id == entry.id or other.module == entry.module:
                advice = 'Give one of them a name of its own, as in name = "lab".'
                message = f"entry {other.index + 1} is also called {other.id}.\n{advice}"
                raise key_error(path, ["pytorch", entry.index], message)
    cells = []
    for name, table in file.nodes.items():
        node = _node(site or path, name, table)
        taken = [entry for entry in entries if table.takes(entry.release)]
        if not taken and not site:
            releases = ", ".join(entry.release for entry in entries)
            message = f"{table.pytorch} matches none of {releases}.\nWiden it, or remove the node."
            raise key_error(path, ["nodes", name, "pytorch"], message)
        if node.capability and not file.package.gpu_tests:
            cause = f"nodes.{name} has a GPU, but nothing says which tests prove that it was used."
            advice = 'Write, for example: gpu_tests = "*cuda*"'
            raise key_error(path, ["package", "gpu_tests"], f"{cause}\n{advice}")
        cells += [Cell(entry, node) for entry in taken]
    for entry in entries:
        if all(cell.entry is not entry for cell in cells) and not (site and cells):
            message = f"no node takes {entry.id}.\nAdd [nodes.local], or remove the entry."
            raise key_error(path, ["pytorch", entry.index], message)
    cells.sort(key=lambda cell: cell.entry.index)
    for index, exclusion in enumerate(file.exclusions):
        if exclusion.node is not None:
            _check_node_of(path, file, index)
    exclusions, extra = tuple(file.exclusions), tuple(file.extra_recipes)
    return Matrix(path, file.package, source, entries, tuple(cells), exclusions, site, extra)


def _node(path: Path, name: str, table: NodeTable) -> Node:
    prefix = path.absolute().parent / os.path.expanduser(table.prefix) if table.prefix else None
    try:
        prefix = prefix and Prefix.at(prefix).root
    except BadInput as error:
        message = f"{str(error).splitlines()[0]}\nChoose another folder."
        raise key_error(path, ["nodes", name, "prefix"], message) from None
    scheduler = next((key for key in SCHEDULER_KEYS if getattr(table, key) is not None), None)
    options = tuple(getattr(table, scheduler)) if scheduler else ()
    waits = table.queue_timeout, table.drain_timeout
    return Node(name, table.capability, scheduler, options, prefix, tuple(table.setup), *waits)


def _check_node_of(path: Path, file: MatrixFile, index: int) -> None:
    exclusion, key = file.exclusions[index], ("exclusions", index, "node")
    node = file.nodes.get(exclusion.node or "")
    if node is None:
        message = f"there is no node {exclusion.node}.\nUse one of {', '.join(file.nodes)}."
        raise key_error(path, key, message)
    if exclusion.suite == "pytorch" and node.capability is None:
        message = "a source build knows a node only by its GPU.\nGive the node a capability."
        raise key_error(path, key, message)


def _source(path: Path, file: MatrixFile) -> PackageSource:
    package, taken = file.package, set(_RESERVED)
    keys = [("package",), *(("package", "libraries", i) for i in range(len(package.libraries)))]
    for key, name in zip(keys, [package.name, *(library.name for library in package.libraries)]):
        if name.lower() in taken:
            message = f"another module is called {name}.\nChoose another name."
            raise key_error(path, [*key, "name"], message)
        taken.add(name.lower())
    try:
        libraries = {library.name: library.source for library in package.libraries}
        request = SourceRequest(package.name, package.source, package.version, libraries, path)
        source = open_source(request)
        source = patched(source, libraries, [path.parent / name for name in package.patches])
        has_any = Metadata(source.files).requirements or package.dependencies or source.remote
        if package.dependency_patches and not has_any:
            message = "the package has no dependencies.\nList them, or use the key patches."
            raise SourceError(message, "dependency_patches")
        paths = [path.parent / name for name in package.dependency_patches]
        return with_dependency_patches(source, paths)
    except SourceError as error:
        raise key_error(path, ["package", *error.key], str(error)) from None
