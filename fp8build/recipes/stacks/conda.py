"""The stack of an entry with from = "conda"."""

from __future__ import annotations

from fp8build.host.tools import HostTools
from fp8build.host.torch_build import TorchBuild
from fp8build.matrix.entries.conda import CondaEntry
from fp8build.recipes.locks import LockSpec
from fp8build.recipes.render import Recipe
from fp8build.recipes.stacks.binary import BinaryStack
from fp8build.sources import conda
from fp8build.sources.locks import CondaLock, lock_name


class CondaStack(BinaryStack):
    entry: CondaEntry

    def pytorch_locks(self) -> list[LockSpec[CondaLock]]:
        entry = self.entry

        def resolve(tools: HostTools) -> CondaLock:
            folder = tools.prefix.sources / entry.module.folder
            cache = tools.prefix.state / "host/.cache/index"
            return conda.resolve(entry.version, entry.python, entry.build, self.arch, folder, cache)

        build = entry.build.rstrip("*").replace("*", "-")
        name = f"conda-{build}-{lock_name(entry.version, entry.python, self.arch)}"
        return [LockSpec(name, CondaLock, resolve)]

    @property
    def _lock(self) -> CondaLock:
        return self.locks.get(*self.pytorch_locks())

    @property
    def torch(self) -> TorchBuild:
        return self._lock.torch

    @property
    def provided(self) -> dict[str, str]:
        return {item.name: item.version for item in self._lock.packages if item.name == "numpy"}

    def portable_pytorch_recipes(self) -> list[Recipe]:
        packages = (self._lock.installer, *self._lock.packages)
        return [self._pytorch_recipe("conda", "conda-forge", packages=packages)]
