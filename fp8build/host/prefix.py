"""The software tree: where modules, sources and fp8build's own files lie."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Optional

import platformdirs
from pydantic import Field

from fp8build.host.module import Module
from fp8build.host.naming import ModuleNaming, root_in
from fp8build.util.errors import BadInput
from fp8build.util.files import is_writable
from fp8build.util.lock import DirectoryLock


def user_folder() -> Path:
    return platformdirs.user_data_path("fp8build")


@dataclass(frozen=True)
class Prefix:
    root: Path
    software: Path
    modules: Path  # the folder that holds all/
    sources: Path
    build: Path
    # For a node's own prefix: the state folder of the main prefix, which has the tools and locks.
    shared_state: Annotated[Optional[Path], Field(alias="main")] = None
    # For a pull request's scratch prefix: the site's prefix, which it only reads.
    parent: Annotated[Optional[Prefix], Field(alias="below")] = None
    naming: Annotated[ModuleNaming, Field(alias="style")] = field(default_factory=ModuleNaming)
    # The tops of other module trees, in which a toolchain and its PyTorch may lie.
    site_modules: tuple[Path, ...] = field(default=(), repr=False, compare=False)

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
        """Of the build that users load. A rebuild lies elsewhere than the first build."""
        return root_in(self.visible_file(module)) or self.software / str(module)

    def module_file(self, module: Module) -> Path:
        return self.naming.file(self.module_path, module)

    @property
    def module_paths(self) -> list[Path]:
        return [self.module_path, *([self.parent.module_path] if self.parent else [])]

    @property
    def all_module_paths(self) -> list[Path]:
        return list(dict.fromkeys([*self.module_paths, *self.site_modules]))

    def visible_file(self, module: Module) -> Path:
        """The module's file in this tree, or else in the one below, or in another of the site."""
        tops = self.all_module_paths if module.of_site else self.module_paths
        files = (self.naming.file(top, module) for top in tops)
        return next((file for file in files if file.exists()), None) or self.module_file(module)

    def scratch(self, folder: Path) -> Prefix:
        own = Prefix.at(folder)
        return replace(own, parent=self, naming=self.naming, site_modules=self.site_modules)

    def for_node(self, folder: Path | None) -> Prefix:
        """A node's own tree. It shares this one's sources and downloaded tools."""
        if folder is None:
            return self
        if self.parent:
            site = self.parent.for_node(folder)
            name = f"{zlib.crc32(os.fsencode(site.root)):08x}"
            own = replace(
                site.scratch(self.root / name), sources=self.sources, shared_state=self.state
            )
            return self if site is self.parent else own
        own = replace(Prefix.at(folder), naming=self.naming)
        return (
            self
            if own.root == self.root
            else replace(own, sources=self.sources, shared_state=self.state)
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """To fetch and build: keeps every other fp8build from doing so."""
        if not is_writable(self.state):
            raise BadInput(f"{self.root}: cannot write there.\nChoose a folder with --prefix.")
        self.state.mkdir(parents=True, exist_ok=True)
        if not (self.root / ".fp8build").exists():
            (self.root / ".fp8build").touch()  # so that it is never taken for part of a source
        with DirectoryLock(self.state / "building").held(str(self.root)):
            yield

    @contextlib.contextmanager
    def publishing(self) -> Iterator[None]:
        """Keeps other fp8builds from changing what users load, unless the tree is read-only."""
        lock = DirectoryLock(self.state / "publishing")
        can_lock = self.state.is_dir() and is_writable(self.state)
        with lock.held(str(self.root)) if can_lock else contextlib.nullcontext():
            yield
