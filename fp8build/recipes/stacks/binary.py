"""What the stacks share whose PyTorch fp8build installs from binary packages."""

from __future__ import annotations

from typing import Any

from fp8build.host.prefix import Prefix
from fp8build.patches import faults
from fp8build.patches.catalog import CatalogPatch
from fp8build.patches.faults import Fault
from fp8build.patches.reproducer import TorchEnvironment
from fp8build.recipes.render import Recipe, render
from fp8build.recipes.stacks.base import Stack


class BinaryStack(Stack):
    is_binary = True

    def find_fault(self, patch: CatalogPatch, prefix: Prefix) -> Fault | None:
        root = prefix.install_folder(self.entry.module)
        sites = [*root.glob("lib/python*/site-packages"), *root.glob("env/lib/*/site-packages")]
        # Python files are patched as they are installed. A toolchain's runs only in its module.
        if patch.is_python or not sites or self.toolchain:
            return None
        python = prefix.install_folder(self.python) / "bin" / "python"
        return faults.by_reproducer(patch, TorchEnvironment(python, sites))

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
