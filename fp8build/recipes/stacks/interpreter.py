"""The stack of an entry with from = "interpreter". Its modules wrap the environment."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from pathlib import Path

from fp8build.host.module import Module
from fp8build.host.naming import root_in
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.host.torch_build import TorchBuild
from fp8build.matrix.cells import Matrix, Target
from fp8build.matrix.entries.interpreter import InterpreterEntry
from fp8build.patches import bugs
from fp8build.patches.bugs import Bug, TorchEnvironment
from fp8build.patches.catalog import CatalogPatch
from fp8build.patches.hotfix.pack import pack
from fp8build.patches.prove import UnpatchedTorch
from fp8build.patches.releases import Releases
from fp8build.recipes import wrappers
from fp8build.recipes.render import PACKED_BY_FETCH, Recipe, render
from fp8build.recipes.stacks.base import Stack


class InterpreterStack(Stack):
    entry: InterpreterEntry

    def __init__(self, matrix: Matrix, target: Target, prefix: Prefix) -> None:
        super().__init__(matrix, target, prefix)
        entry = self.entry
        self._interpreter = entry.interpreter
        if entry.hotfix:
            self.hotfix_module = Module("PyTorch-hotfix", entry.release, entry.module.suffix)

    @functools.cached_property
    def torch(self) -> TorchBuild:
        return self._interpreter.torch_build()

    @property
    def torch_files(self) -> list[Path]:
        return [self._interpreter.torch / name for name in ("version.py", "lib/libtorch_cpu.so")]

    @property
    def provided(self) -> dict[str, str]:
        return self._interpreter.packages()

    @property
    def python(self) -> Module:
        release = "" if self.entry.name else f"-{self.entry.release}"
        return Module("Python", self.entry.python, self.entry.module.suffix + release)

    def python_program(self, tools: HostTools) -> Path:
        return self._interpreter.program

    def host_pytorch_recipes(self, releases: Releases) -> list[Recipe]:
        pytorch = self.entry.module
        recipes = [
            wrappers.wrap_python(self.python, self._interpreter.program),
            wrappers.wrap_environment(pytorch, self._interpreter, self.python),
        ]
        if self.hotfix_module is None:
            return recipes
        tar, reproducers = pack(self.hotfix_module, self._interpreter, self.patches, releases)
        hotfix = render(
            "host_hotfix",
            self.hotfix_module,
            build_dependencies=[self.gcc_range().module, self.test_tools],
            dependencies=[self.python, pytorch],
            tar=tar,
            homepage="(none)",
            description=f"Patches for {pytorch}, which take effect as torch is imported",
            reproducers=reproducers,
            source_urls=(),
            download_instructions=PACKED_BY_FETCH,
        )
        return [*recipes, hotfix]

    def why_not_for_arch(self, *, offline: bool) -> str:
        return f"the Python of entry {self.entry.id} runs on this host, and so not on {self.arch}"

    def why_not_replaced(self, prefix: Prefix) -> str | None:
        module, root = self.entry.module, root_in(prefix.visible_file(self.entry.module))
        if root is None or not wrappers.wraps_another(root, self._interpreter):
            return None
        cause = f"{module} wraps another environment than {self._interpreter.program}"
        advice = 'Give the entry another name, or replace it with "-- --rebuild".'
        return f"{cause}, and others may use it.\n{advice}"

    def find_bug(self, patch: CatalogPatch, prefix: Prefix) -> Bug | None:
        if patch.is_python:
            return bugs.in_python_files(patch, self._interpreter.torch.parent)
        return bugs.by_reproducer(patch, TorchEnvironment(self._interpreter.program))

    def remedy(self, patch: CatalogPatch, bug: Bug) -> tuple[bool, str]:
        if not (bug.certain and (patch.is_python or patch.table.hotfix)):
            return super().remedy(patch, bug)
        if self.hotfix_module:
            return True, f"{self.hotfix_module} fixes it."
        return False, "Give its entry hotfix = true."

    def unpatched_torch(self, tools: HostTools) -> AbstractContextManager[UnpatchedTorch]:
        return UnpatchedTorch.of(self._interpreter)
