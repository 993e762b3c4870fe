"""Builds each install prefix of a run: on this host, or as a job on its own kind of node."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fp8build.build import builder, fetch
from fp8build.build.builder import BuildSpec, StagedBuilds
from fp8build.host import easybuild
from fp8build.host.arch import host_arch
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.jobs.dispatcher import Dispatcher
from fp8build.jobs.job import JobDir, JobSecrets
from fp8build.jobs.schedulers.base import JobEnd
from fp8build.matrix.cells import Cell, Matrix, Node, targets_of
from fp8build.recipes.stacks import stacks_of
from fp8build.recipes.stacks.base import Stack
from fp8build.results import BuildResult
from fp8build.run.rundir import RunDir
from fp8build.store.publish import StagedBuild
from fp8build.util.errors import BadInput
from fp8build.util.files import is_writable
from fp8build.util.records import read_record


@dataclass(eq=False)
class PrefixCells:
    """The cells whose modules are in one install prefix."""

    prefix: Prefix
    cells: list[Cell] = field(default_factory=list)
    build_node: Node | None = None  # None for this process

    @property
    def name(self) -> str:
        return self.cells[0].node.name


def by_prefix(matrix: Matrix, main: Prefix, cells: Sequence[Cell]) -> list[PrefixCells]:
    groups: dict[Path, PrefixCells] = {}
    for cell in cells:
        node, prefix = cell.node, cell.node.prefix_in(main)
        if node.arch != host_arch():
            _require_own_prefix(matrix, node, main)
        group = groups.setdefault(prefix.root, PrefixCells(prefix))
        group.cells.append(cell)
        if node.prefix and (node.scheduler or node.setup or node.arch != host_arch()):
            group.build_node = group.build_node or node
    return list(groups.values())


def _require_own_prefix(matrix: Matrix, node: Node, main: Prefix) -> None:
    """Raise BadInput if a node of another architecture shares its prefix with what is not."""
    own = node.prefix or main.root
    users = [(main.root, host_arch()), *((other.prefix, other.arch) for other in matrix.nodes)]
    for arch in (arch for prefix, arch in users if prefix == own and arch != node.arch):
        cause = f"modules for {node.arch} cannot share {own} with those for {arch}."
        advice = f'Give the node a prefix of its own, as in prefix = "/apps/{node.arch}".'
        raise matrix.key_error(["nodes", node.name, "prefix"], f"{cause}\n{advice}")


class PrefixBuilds:
    def __init__(
        self,
        matrix: Matrix,
        cells: Sequence[Cell],
        tools: HostTools,
        run_dir: RunDir,
        eb_arguments: Sequence[str],
    ) -> None:
        self._matrix, self._tools, self._run_dir = matrix, tools, run_dir
        self._eb_arguments = list(eb_arguments)
        self.groups = by_prefix(matrix, tools.prefix, cells)
        self.stacks = {stack.target: stack for stack in stacks_of(matrix, tools.prefix, cells)}
        self.jobs: dict[JobDir, PrefixCells] = {}

    def require_writable(self) -> None:
        for group in self.groups:
            if group.build_node and not is_writable(folder := group.prefix.modules):
                cause = f"{folder}: cannot write there from this host, which publishes the modules."
                advice = "Start fp8build on a host that can write to the prefix"
                raise BadInput(f"{cause}\n{advice} of nodes.{group.name}.")

    def submit(self, dispatcher: Dispatcher) -> None:
        """Submit the builds that need a node. Fetch first, since a node may have no network."""
        matrix = self._matrix
        for group in self.groups:
            if group.build_node is None:
                continue
            job = JobDir(self._run_dir.prefix_build(group.name))
            if not job.spec.exists():
                fetch.fetch_stacks(self._stacks_of(group), self._tools, group.prefix)
                spec = BuildSpec(
                    matrix=matrix.path.absolute(),
                    site=matrix.site.absolute() if matrix.site else None,
                    inputs=matrix.checksum(),
                    prefix=group.prefix,
                    entries=[target.id for target in targets_of(group.cells)],
                    indexes=sorted({cell.entry.index for cell in group.cells}),
                    eb_arguments=self._eb_arguments,
                    offline=self._tools.offline,
                )
                job.create(spec, group.build_node)
            self.jobs[job], env = group, easybuild.site_variables()
            # The job reads the matrix itself, and lacks only what that merely names.
            names = (name for cell in group.cells for name in cell.package.table.secrets)
            named = {name: os.environ[name] for name in names if name in os.environ}
            secrets = JobSecrets(variables=named)
            dispatcher.submit(job, f"build for {group.name}", group.build_node, env, secrets)

    def collect(self, ending: JobEnd) -> dict[str, StagedBuild]:
        if staged := read_record(ending.job.result, StagedBuilds):
            return staged.entries
        result = BuildResult(status="not-run", error=f"It was not built. {ending.failure}")
        return {cell.target.id: StagedBuild(result=result) for cell in self.jobs[ending.job].cells}

    def build_here(self, group: PrefixCells) -> dict[str, StagedBuild]:
        own = builder.Builder(self._tools_of(group), self._run_dir.build_logs, self._eb_arguments)
        return own.stage(self._stacks_of(group))

    def as_published(self, group: PrefixCells) -> dict[str, StagedBuild]:
        tools = self._tools_of(group)
        return {s.target.id: builder.as_published(s, tools) for s in self._stacks_of(group)}

    def _stacks_of(self, group: PrefixCells) -> list[Stack]:
        return [self.stacks[target] for target in targets_of(group.cells)]

    def _tools_of(self, group: PrefixCells) -> HostTools:
        is_main = group.prefix is self._tools.prefix
        return self._tools if is_main else HostTools(group.prefix, offline=self._tools.offline)
