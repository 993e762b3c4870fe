"""The spec of a cell's job. Once it is written, the job reads neither matrix nor source."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal, Optional

from pydantic import BaseModel

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix import exclusions
from fp8build.matrix.cells import Cell
from fp8build.matrix.pytest_paths import gather_tests
from fp8build.recipes.stacks.base import Stack
from fp8build.results import CellResult
from fp8build.sources.tree import tree_checksum
from fp8build.store.builds import Installation
from fp8build.store.publish import StagedBuild
from fp8build.testing.workdir import write_workdir


class Exclusion(BaseModel):
    tests: str
    reason: str
    capabilities: list[str]


class CellSpec(BaseModel):
    kind: Literal["cell"] = "cell"
    result: CellResult  # the fields that are known beforehand
    prefix: Prefix
    lmod: Optional[Path]  # the module tool's command, which may be Environment Modules'
    installations: list[Installation]
    python: Module
    load: list[Module]  # the last is the package
    arguments: list[str]
    files: str  # a checksum of the test files
    installed: list[str]  # the import names that must come from the package's module
    paths: list[str] = []  # where pytest looks for tests
    left_out: list[str] = []  # files of their source that pytest does not see
    env: dict[str, str]
    secrets: dict[str, Optional[str]] = {}  # their names, with any checksums
    timeout: float
    retries: int
    gpu_tests: Optional[str]
    expected_skips: list[tuple[str, str]] = []  # globs on a test's id and on its reason
    exclusions: list[Exclusion]
    audit: bool
    node: list[str] = []  # checksums of the node's setup lines and scheduler options
    bench: Optional[str] = None  # a shell command for after the tests
    bench_timeout: float = 3600
    has_new_tests: bool = False  # the test files have changed since those of `failed_before`

    def root(self, module: Module) -> Path:
        return next(item.root for item in self.installations if item.module == module)

    def tests_the_same_as(self, other: CellSpec) -> bool:
        """Return whether the other spec's results are also valid for this one."""
        keys = "result", "timeout", "retries", "lmod", "bench_timeout", "has_new_tests"
        ignored: dict[str, Any] = dict.fromkeys(keys, True)
        ignored["prefix"] = {"site_modules": True, "parent": {"site_modules"}}
        return self.model_dump(exclude=ignored) == other.model_dump(exclude=ignored)


def prepare(
    stack: Stack,
    prefix: Prefix,
    staged: StagedBuild,
    cell: Cell,
    result: CellResult,
    folder: Path,
    *,
    audit: bool,
) -> CellSpec:
    """Copy the test files into the cell's folder, and return the cell's spec."""
    matrix, installations, tools = stack.matrix, staged.installations, HostTools(prefix)
    table = stack.package.table
    suite = gather_tests(stack.package, stack.fetched_files(prefix))
    work = write_workdir(suite, installations[-1].root, folder / "work")
    module_tool = tools.as_built(tools.module_tool)
    toolchain = stack.toolchain if prefix.naming.hierarchical else None
    return CellSpec(
        result=result,
        prefix=prefix,
        lmod=module_tool.program if module_tool else None,
        installations=installations,
        python=stack.python,
        # What is loaded last is found first, so the tools shadow nothing that users get.
        load=[*([toolchain.module] if toolchain else []), *stack.test_modules, stack.module],
        arguments=list(map(stack.environment.concealed, work.arguments)),
        files=tree_checksum(suite.files),
        installed=work.installed,
        paths=work.paths,
        left_out=work.left_out,
        env=stack.environment.public,
        secrets={n: stack.environment.checksums.get(n) for n in stack.environment.secret_names},
        timeout=table.timeout,
        retries=table.retries,
        gpu_tests=table.gpu_tests,
        expected_skips=[
            (rule.tests, rule.reason)
            for rule in table.expected_skips
            if not rule.capability or cell.node.capability in rule.capability
            if rule.pytorch is None or cell.entry.release in rule.pytorch
        ],
        exclusions=[
            Exclusion(tests=e.tests, reason=e.reason, capabilities=list(map(str, e.capability)))
            for e in matrix.exclusions
            if e.suite == "package" and exclusions.may_apply(e, cell)
            if audit or not exclusions.is_expired(e)
        ],
        audit=audit,
        bench_timeout=table.bench_timeout,
    )
