"""What a run is asked to do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from fp8build.host.tools import HostTools
from fp8build.matrix.cells import Cell, Matrix, Node, targets_of
from fp8build.matrix.environment import secrets_in_shell
from fp8build.matrix.packages import Package
from fp8build.matrix.pytest_paths import gather_tests
from fp8build.results import CellResult, ExclusionResult, Results
from fp8build.run.checkout import commit_of
from fp8build.sources.tree import tree_checksum
from fp8build.testing.easyconfig import EasyconfigSpec
from fp8build.util.records import fingerprint, now
from fp8build.util.secrets import assignments_in, secrets_in

Mode = Literal["run", "test", "audit"]


@dataclass
class Plan:
    mode: Mode
    tools: HostTools  # of the main install prefix
    matrix: Matrix | None = None  # a pull request may have only easyconfigs
    cells: Sequence[Cell] = ()
    eb_arguments: Sequence[str] = ()
    site: str | None = None
    bench: bool = False
    pull: str | None = None
    commit: str | None = None  # of the pull request
    easyconfigs: list[tuple[EasyconfigSpec, Node]] = field(default_factory=list)
    exclusions: list[ExclusionResult] = field(default_factory=list)  # of the easyconfigs
    settled: list[CellResult] = field(default_factory=list)  # failures known before any job

    @property
    def packages(self) -> list[Package]:
        return list(dict.fromkeys(cell.package for cell in self.cells))

    def checksum(self) -> str:
        """Return the run's identity, which is equal for two commands that ask for the same."""
        prefix, matrix = self.tools.prefix, self.matrix
        tests = (gather_tests(package).files for package in self.packages)
        asked = {
            "mode": self.mode,
            "cells": [str(cell.id) for cell in self.cells],
            "eb": list(self.eb_arguments),
            "bench": self.bench,
            "prefix": [prefix.root, prefix.software, prefix.modules, prefix.naming.settings],
            "matrix": matrix and [matrix.checksum(), *map(tree_checksum, tests)],
            "easyconfigs": [
                [s.recipe, s.capability, s.eb_arguments, n.name, n.options, n.setup, n.prefix]
                for s, n in self.easyconfigs
            ],
            "settled": [[str(cell.id), cell.build and cell.build.error] for cell in self.settled],
        }
        return fingerprint(asked)

    def secrets(self) -> set[str]:
        """Return the secrets in the matrix, which a failed build or a lost job may print."""
        nodes = [*(cell.node for cell in self.cells), *(node for _, node in self.easyconfigs)]
        lines = [line for node in nodes for line in (*node.setup, *node.options)]
        found = secrets_in_shell(lines).union(*map(secrets_in, assignments_in(lines)))
        for target in targets_of(self.matrix.cells if self.matrix else ()):
            found |= target.package.environment(target.entry).masked_in_reports
            found |= origin.secrets if (origin := target.package.source.origin) else set()
        return found

    def blank_results(self) -> Results:
        """Return results in which nothing has run: the matrix's cells, then the easyconfigs'."""
        others = [*(spec.result.model_copy() for spec, _ in self.easyconfigs), *self.settled]
        results = Results(format=1, ended=False, audit=self.mode == "audit", cells=others)
        results.started = now()
        results.package = results.pull = self.pull
        results.commit, results.site = self.commit, self.site
        if matrix := self.matrix:
            results.package = ", ".join(f"{p.name} {p.source.version}" for p in self.packages)
            results.commit, results.dirty = (self.commit, False) if self.pull else commit_of(matrix)
            results.left_out = [cell.id for cell in matrix.cells if cell not in self.cells]
            results.cells[:0] = [
                CellResult(
                    id=cell.id,
                    module=str(cell.target.module),
                    capability=str(cell.node.capability) if cell.node.capability else None,
                    ended=False,
                )
                for cell in self.cells
            ]
        return results
