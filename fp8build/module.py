"""The name of an environment module, and EasyBuild's paths for it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import PurePath


@dataclass(frozen=True)
class Module:
    name: str
    version: str
    suffix: str = ""

    def __str__(self) -> str:
        return f"{self.name}/{self.full_version}"

    @property
    def full_version(self) -> str:
        return self.version + self.suffix

    @property
    def stem(self) -> str:
        return f"{self.name}-{self.full_version}"

    @property
    def folder(self) -> PurePath:
        """Where its recipes and its sources lie in upstream's layout."""
        first = self.name[0].lower()
        return PurePath(first if first.isalpha() else "0", self.name)

    @property
    def recipe_path(self) -> PurePath:
        return self.folder / f"{self.stem}.eb"
