"""The stack of an entry with from = "easyconfig". Its recipe brings Python and CUDA too."""

from __future__ import annotations

from pathlib import Path

from packaging.version import Version

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.host.torch_build import TorchBuild
from fp8build.matrix.cells import Matrix, Target
from fp8build.matrix.entries.easyconfig import EasyconfigEntry
from fp8build.patches import bugs
from fp8build.patches.bugs import Bug
from fp8build.patches.catalog import CatalogPatch
from fp8build.recipes.locks import LockSpec
from fp8build.recipes.site_recipes import SiteRecipes
from fp8build.recipes.stacks.base import Stack
from fp8build.sources.locks import ToolchainLock

# Upstream takes new recipes for its six newest toolchain generations, as of EasyBuild 5.4.
OLDEST_GENERATION, _OLDEST_GCC = "2023a", 12


class EasyconfigStack(Stack):
    entry: EasyconfigEntry
    pip_check, toolchain_key = True, "easyconfig"

    def __init__(self, matrix: Matrix, target: Target, prefix: Prefix) -> None:
        super().__init__(matrix, target, prefix)
        entry = self.entry
        self.easybuild_version, self.has_setuptools = entry.easybuild, bool(entry.toolchain)

    @property
    def _toolchain_spec(self) -> LockSpec[ToolchainLock]:
        def resolve(tools: HostTools) -> ToolchainLock:
            return self.site_recipes(tools).resolve("", self.entry.cuda)

        name = f"{self.entry.module.stem}.json"
        return LockSpec(name, ToolchainLock, resolve, needs_network=False)

    @property
    def toolchain_lock(self) -> ToolchainLock:
        return self.locks.get(self._toolchain_spec)

    def site_recipes(self, tools: HostTools) -> SiteRecipes:
        entry, key = self.entry, self.toolchain_key
        return SiteRecipes(tools, entry.module, key, self.key_error, entry.folder, entry.easybuild)

    @property
    def torch(self) -> TorchBuild:
        release = Version(self.entry.release).release  # the site chooses the architectures
        standard = 14 if release < (2, 0) else 17 if release < (2, 14) else 20
        return TorchBuild(cuda=self.entry.cuda, architectures=(), cxx_standard=standard)

    @property
    def provided(self) -> dict[str, str]:
        return {"numpy": self.toolchain_lock.numpy} if self.toolchain_lock.numpy else {}

    @property
    def host_cuda(self) -> None:
        return None

    @property
    def toolkit(self) -> Module | None:
        return self.toolchain_lock.cuda

    def why_no_compiler(self) -> None:
        """Return None: the compiler that builds its PyTorch also builds the package."""

    def find_bug(self, patch: CatalogPatch, prefix: Prefix) -> Bug | None:
        root = prefix.install_folder(self.entry.module)  # eb keeps each patch that it has applied
        copies = (root / "easybuild" / name for name in (patch.name, *patch.table.same_as))
        if not root.exists() or any(map(Path.exists, copies)):
            return None
        site = next(root.glob("lib/python*/site-packages"), None)
        if patch.is_python and site:
            return bugs.in_python_files(patch, site)
        return Bug(False, "it was built without the patch")

    def why_not_exported(self) -> str | None:
        if self.toolchain is None:
            return super().why_not_exported()
        version, lock = self.toolchain.version, self.toolchain_lock
        too_old = int((lock.gcc or "0").partition(".")[0]) < _OLDEST_GCC
        too_old = version[:4] < OLDEST_GENERATION[:4] if version.startswith("20") else too_old
        if too_old or self.easybuild_version:
            return f"upstream takes nothing for toolchains before {OLDEST_GENERATION}"
        lacks_cmake = self.libraries and not self.cmake.of_site
        return f"its toolchain has no {self.host_cmake}" if lacks_cmake else None
