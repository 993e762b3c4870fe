"""The name of an environment module, and EasyBuild's paths for it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Optional

# In an easyconfig's file name. "CUDA-12.1.1" looks the same, but is a version suffix.
_TOOLCHAIN = r"(?!CUDA|Python-)(?P<name>[A-Za-z][A-Za-z-]*)[-/](?P<version>\d[\w.]*)"


@dataclass(frozen=True)
class Toolchain:
    name: str
    version: str

    @classmethod
    def parse(cls, text: str) -> Toolchain:
        """Parse "foss/2023a" or "foss-2023a"."""
        match = re.fullmatch(_TOOLCHAIN, text.strip(), re.ASCII)
        if match is None:
            raise ValueError(f"{text!r} is not a toolchain's name and version.")
        return cls(match["name"], match["version"])

    def __str__(self) -> str:
        return f"{self.name}-{self.version}"

    @property
    def module(self) -> Module:
        return Module(self.name, self.version, of_site=True)


@dataclass(frozen=True)
class Module:
    name: str
    version: str
    suffix: str = ""
    toolchain: Optional[Toolchain] = None  # None is EasyBuild's SYSTEM
    of_site: bool = False  # its easyconfig is upstream's or the site's, not a generated one

    @classmethod
    def of_easyconfig(cls, filename: str) -> Module | None:
        """Parse a file name such as PyTorch-2.1.2-foss-2023a-CUDA-12.1.1.eb."""
        match = re.fullmatch(r"(\w[\w+-]*?)-(\d[\w.]*)((?:-[\w.+]+)*)\.eb", filename, re.ASCII)
        if match is None:
            return None
        name, version, rest = match.groups()
        found = re.match(f"-{_TOOLCHAIN}", rest)
        if found is None or re.search("-(CUDA|Python)$", found["name"]):
            return cls(name, version, rest, of_site=True)
        toolchain = Toolchain(found["name"], found["version"])
        return cls(name, version, rest[found.end() :], toolchain, of_site=True)

    def __str__(self) -> str:
        return f"{self.name}/{self.full_version}"

    @property
    def full_version(self) -> str:
        return self.version + (f"-{self.toolchain}" if self.toolchain else "") + self.suffix

    def is_called(self, name: str) -> bool:
        """Return whether the name is its own: in full, without its toolchain, or with less."""
        start = f"{self.name}/{self.version}"
        return name in (str(self), start + self.suffix, start, self.name)

    @property
    def is_package(self) -> bool:
        """Whether it is a matrix's package, and no library, tool or PyTorch below one."""
        return "-PyTorch-" in self.suffix and not self.name.endswith("-tests")

    @property
    def stem(self) -> str:
        return f"{self.name}-{self.full_version}"

    @property
    def folder(self) -> PurePath:
        """The folder of its easyconfigs and sources in EasyBuild's layout, such as p/PyTorch."""
        first = self.name[0].lower()
        return PurePath(first if first.isalpha() else "0", self.name)

    @property
    def recipe_path(self) -> PurePath:
        return self.folder / f"{self.stem}.eb"
