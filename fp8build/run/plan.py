"""What a run is asked to do."""

from __future__ import annotations

import datetime
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fp8build.build.trees import inputs_of
from fp8build.matrix.cells import Cell, Node
from fp8build.matrix.pytest_paths import gather_tests
from fp8build.results import CellResult, ExclusionResult, Results
from fp8build.run.checkout import commit_of
from fp8build.testing.easyconfig import EasyconfigSpec
from fp8build.util.scrub import secrets_in, secrets_in_shell
from fp8build.workspace import Workspace

Mode = Literal["run", "test", "audit"]


@dataclass
class Plan:
    mode: Mode
    workspace: Workspace | None = None
    cells: Sequence[Cell] = ()
    eb_arguments: Sequence[str] = ()
    recipes: list[tuple[EasyconfigSpec, Node]] = field(default_factory=list)
    settled: list[CellResult] = field(default_factory=list)  # known before anything runs
    package: str | None = None
    commit: str | None = None
    dirty: bool = False
    pull: str | None = None
    site: str | None = None
    exclusions: list[ExclusionResult] = field(default_factory=list)  # of the recipes
    bench: bool = False

    @classmethod
    def of(
        cls, mode: Mode, workspace: Workspace, cells: Sequence[Cell], site: str | None = None
    ) -> Plan:
        matrix = workspace.matrix
        plan = cls(mode, workspace, cells, package=matrix.title, site=site)
        plan.commit, plan.dirty = commit_of(matrix)
        return plan

    def add_bench(self) -> None:
        if self.workspace and not self.workspace.matrix.package.bench:
            message = "--bench needs a command here.\nAdd one that prints ratios as JSON."
            raise self.workspace.matrix.mistake(["package", "bench"], message)
        self.bench = True

    def checksum(self) -> str:
        """Equal for two commands that ask for the same run."""
        asked: list[object] = [self.mode, [cell.id for cell in self.cells], list(self.eb_arguments)]
        asked += [self.recipes, self.settled, *(["bench"] if self.bench else [])]
        if workspace := self.workspace:
            tests = sorted(gather_tests(workspace.matrix)[1].items())
            asked += [inputs_of(workspace.matrix), workspace.prefix, tests]
        return hashlib.sha256(ascii(asked).encode()).hexdigest()

    def tree_of(self, cell: Cell) -> Path | None:
        return self.workspace.for_node(cell.node).prefix.root if self.workspace else None

    def secrets(self) -> set[str]:
        """Those that stand in the matrix. A failed build or a lost job may show them."""
        nodes = [*(cell.node for cell in self.cells), *(node for _, node in self.recipes)]
        found = secrets_in_shell(line for node in nodes for line in node.setup)
        return found | secrets_in(self.workspace.matrix.package.env if self.workspace else {})

    def blank_results(self) -> Results:
        """The matrix's cells come first, and then the recipes'."""
        matrix = self.workspace.matrix if self.workspace else None
        cells = [
            CellResult(
                id=cell.id,
                module=str(matrix.module_of(cell.entry)),
                capability=str(cell.node.capability) if cell.node.capability else None,
                ended=False,
            )
            for cell in self.cells
            if matrix
        ]
        return Results(
            format=1,
            package=self.package,
            started=datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
            ended=False,
            audit=self.mode == "audit",
            commit=self.commit,
            dirty=self.dirty,
            pull=self.pull,
            site=self.site,
            left_out=[c.id for c in matrix.cells if c not in self.cells] if matrix else [],
            cells=[
                *cells,
                *(order.result.model_copy() for order, _ in self.recipes),
                *self.settled,
            ],
        )
