"""from = "easyconfig": a source build of PyTorch, by the site's or upstream's easyconfig."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from fp8build.host.module import Module
from fp8build.matrix.entries.base import EntryTable, PyTorchEntry
from fp8build.matrix.schema import PyTorchTable

_RELEASE = re.compile(r"\d+(\.\d+){2}")


@dataclass(frozen=True)
class EasyconfigEntry(PyTorchEntry):
    """The easyconfig's file name gives everything but its Python and its CMake."""

    origin, keys, toolkit_key = "easyconfig", ("easyconfig", "easybuild"), "easyconfig"
    site_module: Module
    folder: Path | None  # None if the recipe is looked for on the robot path
    easybuild: str | None  # the release of EasyBuild that has the recipe, if it is archived

    @classmethod
    def load(cls, table: EntryTable) -> EasyconfigEntry:
        name, path = table.required("easyconfig"), table.file("easyconfig")
        module = Module.of_easyconfig(path.name)
        if not module or module.name != "PyTorch" or not _RELEASE.fullmatch(module.version):
            advice = PyTorchTable.model_fields["easyconfig"].description
            message = f"{path.name} is not named as a recipe of PyTorch is.\n{advice}"
            raise table.key_error("easyconfig", message)
        if Version(module.version) < Version("1.11"):
            message = f"{module.version} is older than 1.11, the oldest that fp8build supports."
            raise table.key_error("easyconfig", f"{message}\nName a newer one.")
        folder = path.parent if os.path.isfile(path) else None
        if "/" in name and folder is None:
            advice = "Correct the path, or give only the name of upstream's."
            raise table.key_error("easyconfig", f"{path} is not a file.\n{advice}")
        match = re.search(r"-CUDA-(\d+\.\d+)", module.suffix)
        cuda = match[1] if match else None
        fields = table.common_fields(module.version, "", cuda=cuda, toolchain=module.toolchain)
        return cls(**fields, site_module=module, folder=folder, easybuild=table.keys.easybuild)

    @property
    def module(self) -> Module:
        return self.site_module

    @property
    def cuda_suffix(self) -> str:
        """The suffix with the toolkit's full version, as in upstream's easyconfigs."""
        return "".join(re.findall(r"-CUDA-[\d.]+", self.module.suffix)[:1])

    @property
    def package_suffix(self) -> str:
        rest = self.module.suffix.replace(self.cuda_suffix, "")
        return f"-PyTorch-{self.release}{rest}{self.cuda_suffix}"
