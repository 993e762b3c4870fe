"""The software trees of a run, and the build of each, here or in a job on its own kind of node."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Optional

from pydantic import BaseModel

from fp8build.build import fetch
from fp8build.build.builder import Builder
from fp8build.host.permissions import adopt_permissions
from fp8build.host.prefix import Prefix
from fp8build.matrix.cells import Cell, Matrix, Node, PyTorchEntry
from fp8build.matrix.load import load_matrix
from fp8build.patches.catalog import load_catalog
from fp8build.results import BuildResult
from fp8build.store.builds import BuildStore
from fp8build.store.publish import StagedBuild
from fp8build.util.errors import Unavailable
from fp8build.workspace import Workspace, entries_of


@dataclass
class PrefixCells:
    workspace: Workspace
    cells: list[Cell]
    node: Node | None  # on which it is built, unless that is this host as it stands

    @property
    def entries(self) -> list[PyTorchEntry]:
        return entries_of(self.cells)

    @property
    def name(self) -> str:
        return self.cells[0].node.name


class BuildSpec(BaseModel):
    kind: Literal["build"] = "build"
    matrix: Path
    site: Optional[Path] = None
    inputs: str
    prefix: Prefix
    entries: list[str]
    eb_arguments: list[str]
    offline: bool


class StagedBuilds(BaseModel):
    entries: dict[str, StagedBuild]

    @classmethod
    def nothing(cls, tree: PrefixCells, why: str) -> StagedBuilds:
        lost = StagedBuild(result=BuildResult(status="not-run", error=f"It was not built. {why}"))
        return cls(entries=dict.fromkeys((entry.id for entry in tree.entries), lost))


def trees_of(workspace: Workspace, cells: Sequence[Cell]) -> list[PrefixCells]:
    trees: dict[Path, PrefixCells] = {}
    for cell in cells:
        own, node = workspace.for_node(cell.node), cell.node
        tree = trees.setdefault(own.prefix.root, PrefixCells(own, [], None))
        tree.cells.append(cell)
        if node.prefix and (node.sbatch is not None or node.setup):
            tree.node = tree.node or node
    return list(trees.values())


def inputs_of(matrix: Matrix) -> str:
    """Changes with the matrix, the source and the patches."""
    tars = [matrix.source.tar, *matrix.source.libraries.values()]
    patches = [patch for patch, _ in matrix.source.patches]
    patches += [fix.patch for fix in load_catalog(matrix.folder)]
    sums = "".join(item.sha256 for item in tars) + "".join(patch.sha256 for patch in patches)
    texts = b"".join(path.read_bytes() for path in (matrix.path, matrix.site) if path)
    return hashlib.sha256(texts + sums.encode()).hexdigest()


def stage(
    workspace: Workspace,
    entries: Sequence[PyTorchEntry],
    logs: Callable[[], Path],
    eb_arguments: Sequence[str],
) -> StagedBuilds:
    adopt_permissions(workspace.prefix)
    builder = Builder(workspace, logs, eb_arguments)
    with workspace.prefix.locked():
        with workspace.prefix.unchanging(), contextlib.suppress(PermissionError):
            BuildStore(workspace.prefix).prune()
        return StagedBuilds(entries={entry.id: builder.stage(entry) for entry in entries})


def order_for(main: Workspace, tree: PrefixCells, eb_arguments: Sequence[str]) -> BuildSpec:
    """Fetches first, since a compute node may have no network."""
    adopt_permissions(main.prefix)
    fetch.fetch(main, tree.entries, tree.workspace)
    return BuildSpec(
        matrix=main.matrix.path.absolute(),
        site=main.matrix.site.absolute() if main.matrix.site else None,
        inputs=inputs_of(main.matrix),
        prefix=tree.workspace.prefix,
        entries=[entry.id for entry in tree.entries],
        eb_arguments=list(eb_arguments),
        offline=main.offline,
    )


def execute(order: BuildSpec, folder: Path, cores: int) -> StagedBuilds:
    matrix = load_matrix(order.matrix, order.site)
    if inputs_of(matrix) != order.inputs:
        raise Unavailable("The matrix, the source or a patch has changed since the run began.")
    workspace = Workspace(matrix, order.prefix, offline=order.offline)
    entries = [entry for entry in matrix.entries if entry.id in order.entries]
    limit = [f"--parallel={cores}"] if "SLURM_JOB_ID" in os.environ else []
    return stage(workspace, entries, lambda: folder, [*limit, *order.eb_arguments])
