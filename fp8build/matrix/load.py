"""Loads a matrix: checks its tables against each other, and reads the files that they name."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from fp8build.host.arch import host_arch
from fp8build.host.prefix import Prefix
from fp8build.matrix.cells import Cell, Matrix, Node, canonical_name
from fp8build.matrix.entries import load_entry
from fp8build.matrix.packages import load_packages
from fp8build.matrix.schema import FORMAT, MAX_CELLS, SCHEDULER_KEYS, MatrixFile, NodeTable
from fp8build.util.errors import BadInput
from fp8build.util.toml import key_error, read_toml


def parse(path: Path) -> MatrixFile:
    return read_toml(MatrixFile, path, FORMAT)


def load_nodes(path: Path) -> list[Node]:
    return [_node(path, name, table) for name, table in parse(path).nodes.items()]


def _at_site(file: MatrixFile, site: MatrixFile) -> MatrixFile:
    """Return a pull request's matrix with the site's nodes, and with its exclusions added."""
    nodes = {name.lower() for name in site.nodes}
    theirs = [rule for rule in file.exclusions if rule.node is None or rule.node.lower() in nodes]
    packages = {"", *(package.name.lower() for package in file.packages)}
    ours = (rule for rule in site.exclusions if (rule.package or "").lower() in packages)
    added = [rule for rule in ours if rule not in theirs]
    return file.model_copy(update={"nodes": site.nodes, "exclusions": [*theirs, *added]})


def _with_names_as_declared(file: MatrixFile) -> MatrixFile:
    names = {"node": list(file.nodes), "package": [package.name for package in file.packages]}
    exclusions = []
    for rule in file.exclusions:
        given = {key: name for key in names if (name := getattr(rule, key))}
        update = {key: canonical_name(name, names[key]) for key, name in given.items()}
        exclusions.append(rule.model_copy(update=update))
    return file.model_copy(update={"exclusions": exclusions})


def load_matrix(path: Path, site: Path | None = None, only: Sequence[int] = ()) -> Matrix:
    """Load it. A node takes `only` its own entries, since another's Python may not run there."""
    file = _at_site(parse(path), parse(site)) if site else parse(path)
    file = _with_names_as_declared(file)
    if (count := len(file.packages) * len(file.pytorch) * len(file.nodes)) > MAX_CELLS:
        message = f"with its entries, that makes {count} cells, and the limit is {MAX_CELLS}."
        raise key_error(site or path, ["nodes"], f"{message}\nSplit the matrix.")
    packages = load_packages(path, file)
    entries = tuple(load_entry(path, file, index) for index in only or range(len(file.pytorch)))
    for number, entry in enumerate(entries):
        for other in entries[:number]:
            if other.id == entry.id or other.module == entry.module:
                advice = 'Give one of them a name of its own, as in name = "lab".'
                message = f"entry {other.index + 1} is also called {other.id}.\n{advice}"
                raise key_error(path, ["pytorch", entry.index], message)
    cells, nodes = [], [_node(site or path, *item) for item in file.nodes.items()]
    for node, (name, table) in zip(nodes, file.nodes.items()):
        taken = [entry for entry in entries if table.takes(entry.release)]
        if not (taken or site or only):
            releases = ", ".join(entry.release for entry in entries)
            message = f"{table.pytorch} matches none of {releases}.\nWiden it, or remove the node."
            raise key_error(path, ["nodes", name, "pytorch"], message)
        for package in (p for p in packages if node.capability and not p.table.gpu_tests):
            cause = f"nodes.{name} has a GPU, but nothing says which tests prove that it was used."
            advice = 'Write, for example: gpu_tests = "*cuda*"'
            raise package.key_error(["gpu_tests"], f"{cause}\n{advice}")
        cells += [Cell(package, entry, node) for entry in taken for package in packages]
    for entry in entries:
        if all(cell.entry is not entry for cell in cells) and not (site and cells):
            message = f"no node takes {entry.id}.\nAdd [nodes.local], or remove the entry."
            raise key_error(path, ["pytorch", entry.index], message)
    cells.sort(key=lambda cell: (packages.index(cell.package), cell.entry.index))
    for index, exclusion in enumerate(file.exclusions):
        if exclusion.node is not None:
            _check_node_of(path, file, index)
        if exclusion.package not in (None, *(names := [package.name for package in packages])):
            message = f"there is no package {exclusion.package}.\nUse one of {', '.join(names)}."
            raise key_error(path, ["exclusions", index, "package"], message)
    exclusions, extra = tuple(file.exclusions), tuple(file.extra_recipes)
    return Matrix(path, packages, entries, tuple(nodes), tuple(cells), exclusions, site, extra)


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
    setup, arch = tuple(table.setup), table.arch or host_arch()
    return Node(name, table.capability, scheduler, options, prefix, setup, *waits, arch)


def _check_node_of(path: Path, file: MatrixFile, index: int) -> None:
    exclusion, key = file.exclusions[index], ("exclusions", index, "node")
    node = file.nodes.get(exclusion.node or "")
    if node is None:
        message = f"there is no node {exclusion.node}.\nUse one of {', '.join(file.nodes)}."
        raise key_error(path, key, message)
    if exclusion.suite == "pytorch" and node.capability is None:
        message = "a source build knows a node only by its GPU.\nGive the node a capability."
        raise key_error(path, key, message)
