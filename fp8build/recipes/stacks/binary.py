"""The base of the stacks whose PyTorch fp8build installs from binary packages."""

from __future__ import annotations

from typing import Any

from fp8build.host.prefix import Prefix
from fp8build.patches import bugs
from fp8build.patches.bugs import Bug, TorchEnvironment
from fp8build.patches.catalog import CatalogPatch
from fp8build.recipes.render import Recipe, render
from fp8build.recipes.stacks.base import Stack


class BinaryStack(Stack):
    is_binary = True

    def find_bug(self, patch: CatalogPatch, prefix: Prefix) -> Bug | None:
        root = prefix.install_folder(self.entry.module)
        sites = [*root.glob("lib/python*/site-packages"), *root.glob("env/lib/*/site-packages")]
        # Python patches are applied at installation. A toolchain's Python needs its module loaded.
        if patch.is_python or not sites or self.toolchain:
            return None
        python = prefix.install_folder(self.python) / "bin" / "python"
        return bugs.by_reproducer(patch, TorchEnvironment(python, sites))

    def _pytorch_recipe(self, template: str, origin: str, **files: Any) -> Recipe:
        built_for = f"CUDA {self.torch.cuda}" if self.torch.cuda else "the CPU"
        return render(
            template,
            self.entry.module,
            dependencies=[self.python],
            patches=[patch.applied for patch in self.patches if patch.is_python],
            homepage="https://pytorch.org/",
            description=f"PyTorch from {origin}, built for {built_for}",
            moduleclass="ai",
            before_5=False,
            pip_check=True,
            **files,
        )
