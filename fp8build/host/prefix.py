"""The install prefix: the folders of modules, software, sources and fp8build's own files."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Optional

import platformdirs
from pydantic import Field

from fp8build.host.arch import host_arch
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
    # The site's other module paths, which may have a toolchain and its PyTorch.
    site_modules: tuple[Path, ...] = field(default=(), repr=False, compare=False)

    def __post_init__(self) -> None:
        for path in (self.root, self.software, self.modules, self.sources, self.build):
            if illegal := re.search(r"[^\w/.+@=-]", str(path)):
                cause = f"EasyBuild cannot work in a path with {illegal[0]!r} in it."
                raise BadInput(f"{path}: {cause}\nChoose another folder with --prefix.")

    @classmethod
    def at(cls, folder: Path) -> Prefix:
        root = Path(os.path.realpath(folder))
        return cls(root, root / "software", root / "modules", root / "sources", root / "build")

    @classmethod
    def of_site(cls, config: Mapping[str, str]) -> Prefix:
        """Return the prefix in EasyBuild's configuration, or else the user's own."""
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
    def history(self) -> Path:
        return self.state / "history"

    @property
    def module_path(self) -> Path:
        return self.modules / "all"

    @property
    def host_recipes(self) -> Path:
        """The folder for easyconfigs that contain this host's paths, and are never committed."""
        return self.state / "host-recipes"

    def install_folder(self, module: Module) -> Path:
        """Return the published module's installation folder. A rebuild has one of its own."""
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
        """Return the module's file in this prefix, its parent, or the site's other paths."""
        tops = self.all_module_paths if module.of_site else self.module_paths
        files = (self.naming.file(top, module) for top in tops)
        return next((file for file in files if file.exists()), None) or self.module_file(module)

    def scratch(self, folder: Path) -> Prefix:
        own = Prefix.at(folder)
        return replace(own, parent=self, naming=self.naming, site_modules=self.site_modules)

    def for_arch(self, arch: str) -> Prefix:
        """Return it with the sources of that architecture, whose files may have the same names."""
        if arch in (host_arch(), self.sources.name):
            return self
        parent = self.parent and self.parent.for_arch(arch)
        return replace(self, sources=self.sources / arch, parent=parent)

    def for_node(self, folder: Path | None) -> Prefix:
        """Return a node's own prefix, which shares this one's sources and downloaded tools."""
        if folder is None:
            return self
        shared = functools.partial(replace, sources=self.sources, shared_state=self.state)
        if self.parent:
            site = self.parent.for_node(folder)
            own = site.scratch(self.root / f"{zlib.crc32(os.fsencode(site.root)):08x}")
            return self if site is self.parent else shared(own)
        own = replace(Prefix.at(folder), naming=self.naming)
        return self if own.root == self.root else shared(own)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock for fetching and building in this prefix."""
        if not is_writable(self.state):
            raise BadInput(f"{self.root}: cannot write there.\nChoose a folder with --prefix.")
        self.state.mkdir(parents=True, exist_ok=True)
        if not (self.root / ".fp8build").exists():
            (self.root / ".fp8build").touch()  # so that it is never taken for part of a source
        with DirectoryLock(self.state / "building").held(str(self.root)):
            yield

    @contextlib.contextmanager
    def publishing(self) -> Iterator[None]:
        """Hold the lock for publishing modules, unless the prefix is read-only."""
        lock = DirectoryLock(self.state / "publishing")
        can_lock = self.state.is_dir() and is_writable(self.state)
        with lock.held(str(self.root)) if can_lock else contextlib.nullcontext():
            yield
