"""The software tree: where modules, sources and fp8build's own files lie."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import platformdirs

from fp8build import progress
from fp8build.errors import BadInput
from fp8build.files import is_writable
from fp8build.module import Module


def user_folder() -> Path:
    return platformdirs.user_data_path("fp8build")


@dataclass(frozen=True)
class Prefix:
    root: Path
    software: Path
    modules: Path  # the folder that holds all/
    sources: Path
    build: Path

    def __post_init__(self) -> None:
        for path in (self.root, self.software, self.modules, self.sources, self.build):
            if odd := re.search(r"[^\w/.+@=-]", str(path)):
                raise BadInput(
                    f"{path}: EasyBuild cannot work in a path with {odd[0]!r} in it.\n"
                    "Choose another folder with --prefix."
                )

    @classmethod
    def at(cls, folder: Path) -> Prefix:
        root = Path(os.path.realpath(folder))
        return cls(root, root / "software", root / "modules", root / "sources", root / "build")

    @classmethod
    def of_site(cls, config: Mapping[str, str]) -> Prefix:
        """From the EasyBuild settings that a site has changed; else the user's own folder."""
        own = cls.at(Path(config.get("installpath") or config.get("prefix") or user_folder()))

        def chosen(key: str, default: Path) -> Path:
            first = re.split(r"[:,]", config.get(key, ""))[0]
            return Path(os.path.realpath(first)) if first else default

        return cls(
            own.root,
            chosen("installpath-software", own.root / config.get("subdir-software", "software")),
            chosen("installpath-modules", own.root / config.get("subdir-modules", "modules")),
            chosen("sourcepath", own.sources),
            chosen("buildpath", own.build),
        )

    @property
    def state(self) -> Path:
        return self.root / "fp8build"

    @property
    def module_path(self) -> Path:
        return self.modules / "all"

    @property
    def host_recipes(self) -> Path:
        """Recipes that hold this host's paths, and so are never committed."""
        return self.state / "host-recipes"

    def install_folder(self, module: Module) -> Path:
        return self.software / str(module)

    def module_file(self, module: Module) -> Path:
        return self.module_path / f"{module}.lua"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """To change the tree: keeps every other fp8build out."""
        if not is_writable(self.state):
            raise BadInput(f"{self.root}: cannot write there.\nChoose a folder with --prefix.")
        self.state.mkdir(parents=True, exist_ok=True)
        (self.root / ".fp8build").touch()  # so that it is never taken for part of a source
        with (self.state / "lock").open("a") as file:
            self._take(file, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def unchanging(self) -> Iterator[None]:
        """To use the tree, as others may at the same time. It may be read-only."""
        path = self.state / "lock"
        with open(path if path.exists() else os.devnull) as file:
            self._take(file, fcntl.LOCK_SH)
            yield

    def _take(self, file: IO[str], kind: int) -> None:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            with progress.step(f"Waiting for another fp8build in {self.root}"):
                fcntl.flock(file, kind)
        except OSError as error:  # Lustre can be mounted without locks
            progress.say(f"warning: {self.root} cannot be locked: {error.strerror}", "yellow")
