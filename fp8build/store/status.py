"""What users get from a prefix today, and what is known of it."""

from __future__ import annotations

import functools
import socket
from pathlib import Path
from typing import Literal, Optional, Union

from pydantic import BaseModel, Field

from fp8build.host import cuda
from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools, default_modules
from fp8build.results import Verdict, worst
from fp8build.store import defaults, tested
from fp8build.store.builds import BuildStore, Installation
from fp8build.store.dependents import name_of
from fp8build.store.ledger import Ledger
from fp8build.store.tested import LastTest

Unknown = Literal["unknown"]
UNKNOWN: Unknown = "unknown"


class NodeStatus(BaseModel):
    """The last test of a build on a node."""

    node: str
    verdict: Verdict
    date: str
    run: str
    tests: str
    gpu: Optional[str]
    driver: Optional[str]
    changed: list[str]  # since then


class ModuleStatus(BaseModel):
    module: str
    load: str  # the name that `module load` takes, which in a hierarchy lacks the toolchain
    prefix: Path
    root: Path
    default: Union[bool, Unknown]
    rolled_back: bool
    revision: Optional[str]  # None if it is not built from a package's source
    published: str
    verdict: Optional[Union[Verdict, Unknown, Literal["untested"]]]  # None if it has no tests
    nodes: list[NodeStatus]
    parts: Module = Field(exclude=True)


def status_of(prefix: Prefix) -> list[ModuleStatus]:
    """Return the published modules that fp8build has built or tested, the packages first."""
    status = _Status(prefix)
    modules = sorted(tested.known_modules(prefix), key=lambda m: defaults.rank(m.full_version))
    modules.reverse()
    modules.sort(key=lambda module: (not module.is_package, module.name.lower()))
    return [status.of(installed) for installed in map(status.published, modules) if installed]


class _Status:
    def __init__(self, prefix: Prefix) -> None:
        self._prefix, self._store, self._ledger = prefix, BuildStore(prefix), Ledger(prefix)
        self.published = functools.cache(self._store.published)
        self._driver_here = functools.cache(cuda.driver)
        self._last_on = functools.cache(functools.partial(tested.last_on_node, prefix))
        self._defaults = functools.cache(self._ask_for_defaults)

    def _ask_for_defaults(self, *folders: Path) -> set[Path] | None:
        tools = HostTools(self._prefix)
        tool = tools.on_this_host(tools.module_tool)
        return default_modules(tool.program, self._prefix.naming, folders) if tool else None

    def _is_default(self, module: Module) -> bool | Unknown:
        file, prefix = self._prefix.visible_file(module), self._prefix
        own, listed = file.parent.parent, list(map(prefix.naming.entry, prefix.site_modules))
        path = listed if own in listed else [own, *listed]  # as after `module use`
        having = [folder for folder in path if (folder / module.name).is_dir()]
        # The tool would read a whole site's modules, only to rank PyTorch or a compiler.
        marked = self._defaults(*having) if module.is_package or having == [own] else None
        return UNKNOWN if marked is None else own / name_of(file) in marked

    def of(self, installed: Installation) -> ModuleStatus:
        module, by = installed.module, self._ledger.published_by(installed)
        build = self._store.build_of(installed)
        nodes = list(map(self._on_node, tested.last_tests(self._prefix, installed)))
        revision, absent = build.record.revision if build else None, "untested" if by else UNKNOWN
        verdict = worst(node.verdict for node in nodes) if nodes else absent
        return ModuleStatus(
            module=str(module),
            load=self._prefix.naming.name(module),
            prefix=self._prefix.root,
            root=installed.root,
            default=self._is_default(module),
            rolled_back=installed in self._ledger.taken_back,
            revision=revision or (UNKNOWN if module.is_package else None),
            published=by.date if by else UNKNOWN,
            verdict=verdict if module.is_package else None,
            nodes=nodes,
            parts=module,
        )

    def _on_node(self, test: LastTest) -> NodeStatus:
        below, files = test.installations[:-1], test.torch_files
        changed = [str(each.module) for each in below if self._has_changed(each)]
        if any(tested.stamp(path) != stamp for path, stamp in files.items()):
            changed.append("the environment's torch")
        # Only a job can ask another node, so its driver is the one that was last seen there.
        last = self._last_on(test.cell.node) or test
        driver = self._driver_here() if last.host == socket.gethostname() else last.cell.driver
        if driver != test.cell.driver:
            changed.append(f"driver {test.cell.driver or 'none'} to {driver or 'none'}")
        facts = test.cell.model_dump(include={"node", "verdict", "tests", "gpu", "driver"})
        return NodeStatus(**facts, date=test.date, run=test.run, changed=changed)

    def _has_changed(self, installed: Installation) -> bool:
        now = self.published(installed.module)
        # A site's module may only be off this shell's MODULEPATH.
        is_out_of_sight = now is None and installed.module.of_site and installed.root.exists()
        return now != installed and not is_out_of_sight
