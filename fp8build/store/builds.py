"""The builds in an install prefix: staged, published and replaced ones.

A build is never changed or moved, so a running job keeps its files. It is published by putting a
copy of its module file into modules/.
"""

from __future__ import annotations

import itertools
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Optional

from pydantic import BaseModel

from fp8build.host.module import Module
from fp8build.host.naming import ModuleNaming, module_root_of, root_in
from fp8build.host.prefix import Prefix
from fp8build.util.files import remove_tree
from fp8build.util.records import read_record, write_record

_RECORD = "build.json"
SANITY_RECORD = "sanity.json"


@dataclass(frozen=True)
class Installation:
    module: Module
    root: Path
    built: int  # the mtime of its module file, which tells it from an earlier build in that root

    @classmethod
    def of(cls, module: Module, file: Path) -> Installation | None:
        try:
            built, root = int(file.stat().st_mtime), root_in(file)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return cls(module, root, built) if root else None


class BuildRecord(BaseModel):
    module: Module
    root: Path
    finished: bool = False
    used: float = 0  # when a run last used it, or when it was replaced
    against: list[Installation] = []  # the dependencies that it was built against
    architectures: Optional[list[str]] = None
    revision: Optional[str] = None  # of the package's source
    inputs: Optional[str] = None  # a checksum of what the matrix gives the package, for any entry


@dataclass
class Build:
    """A folder with the record, and with the module file as eb wrote it."""

    folder: Path
    record: BuildRecord
    naming: ModuleNaming = field(default_factory=ModuleNaming)

    @property
    def modules(self) -> Path:
        return self.folder / "modules"

    @property
    def file(self) -> Path:
        return self.naming.file(self.modules / "all", self.record.module)

    @property
    def installation(self) -> Installation | None:
        return Installation.of(self.record.module, self.file)

    def save(self) -> None:
        self.record.used = time.time()
        write_record(self.folder / _RECORD, self.record)


class BuildStore:
    def __init__(self, prefix: Prefix) -> None:
        self._prefix = prefix
        self._folder = prefix.state / "builds"
        self._rebuilds = prefix.software / ".rebuilds"

    def published(self, module: Module) -> Installation | None:
        """Return the installation that users load."""
        return Installation.of(module, self._prefix.visible_file(module))

    def installations(self, module: Module) -> list[Installation]:
        """Return the published one, and then every finished build, the newest first."""
        finished = (build.installation for build in self.builds(module) if build.record.finished)
        return list(filter(None, [self.published(module), *finished]))

    def builds(self, module: Module | None = None) -> Iterator[Build]:
        """Yield the builds of this module or of all, the newest first."""
        for path in sorted(self._folder.glob(f"{module or '*/*'}/*/{_RECORD}"), reverse=True):
            if record := read_record(path, BuildRecord):
                yield Build(path.parent, record, self._prefix.naming)

    def build_of(self, installed: Installation) -> Build | None:
        """Return the build that made an installation, or None if stock eb made it."""
        parent = self._prefix.parent
        in_parent = BuildStore(parent).builds(installed.module) if parent else ()
        builds = itertools.chain(self.builds(installed.module), in_parent)
        return next((build for build in builds if build.installation == installed), None)

    def inputs_of(self, installed: Installation) -> str | None:
        return build.record.inputs if (build := self.build_of(installed)) else None

    def module_file(self, installed: Installation) -> Path | None:
        """Return its module file, preferring the published copy, or None if it was removed."""
        if self.published(installed.module) == installed:
            return self._prefix.visible_file(installed.module)
        build = self.build_of(installed)
        return build.file if build else None

    def module_path(self, installations: Sequence[Installation]) -> list[Path]:
        """Return a MODULEPATH under which exactly these installations are loaded."""
        files = [file for installed in installations if (file := self.module_file(installed))]
        public = self._prefix.module_paths
        if any(installed.module.of_site for installed in installations):
            public += self._prefix.site_modules
        own = [file.parent.parent for file in files]
        staged = [folder for folder in own if module_root_of(folder) not in public]
        if not self._prefix.naming.hierarchical:
            return list(dict.fromkeys([*staged, *public]))
        cores = map(self._prefix.naming.entry, public)
        tops = [*map(module_root_of, staged), *public]  # eb loads a module by its full name
        return list(dict.fromkeys([*staged, *cores, *own, *tops]))

    def begin(self, module: Module, against: Sequence[Installation]) -> Build:
        """Start a build, in EasyBuild's usual folder if it is free. The prefix must be locked."""
        id = _new_id()
        root = self._prefix.software / str(module)
        if root.exists() or any(build.record.root == root for build in self.builds(module)):
            root = self._rebuilds / id / str(module)
        record = BuildRecord(module=module, root=root, against=list(against))
        build = Build(self._folder / str(module) / id, record, self._prefix.naming)
        build.save()
        return build

    def retire(self, module: Module) -> None:
        """Note that users had the published build until now, and keep its module file."""
        if old := Installation.of(module, self._prefix.module_file(module)):
            build = self.build_of(old)
            if build is None:
                record = BuildRecord(module=module, root=old.root, finished=True)
                build = Build(self._folder / str(module) / _new_id(), record)
                file = self._prefix.module_file(module)
                copy = build.modules / file.relative_to(self._prefix.modules)
                copy.parent.mkdir(parents=True)
                shutil.copy2(file, copy)
            build.save()

    def discard(self, build: Build) -> None:
        module, root = build.record.module, build.record.root
        others = [b.record.root for b in self.builds(module) if b.folder != build.folder]
        # Also under the naming scheme that the site may have had before.
        schemes = ModuleNaming(), ModuleNaming(hierarchical=True)
        files = (naming.file(self._prefix.module_path, module) for naming in schemes)
        in_use = root in others or root in map(root_in, files)
        if not in_use and self._prefix.software in root.parents:
            remove_tree(root.parent.parent if self._rebuilds in root.parents else root)
            remove_tree(self._prefix.software / ".locks" / (str(root).replace("/", "_") + ".lock"))
        remove_tree(build.folder)


def _new_id() -> str:
    return time.strftime("%Y%m%d%H%M%S", time.gmtime()) + f"-{uuid.uuid4().hex[:4]}"
