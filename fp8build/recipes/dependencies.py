"""The wheels that a package and its tests need besides PyTorch's, and their locks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from fp8build.host.module import Module
from fp8build.host.tools import HostTools
from fp8build.matrix.packages import Package, refuse_private_copies
from fp8build.recipes.locks import LockSpec
from fp8build.recipes.source import PinnedSource
from fp8build.sources import pypi
from fp8build.sources.locks import PackageLock, Wheel, tools_lock
from fp8build.sources.wheels import TargetPython
from fp8build.util.errors import Failed, Unavailable

Versions = Mapping[str, str]  # by canonical name


@dataclass
class Dependencies:
    """The dependencies for one entry."""

    package: Package
    others: Sequence[Package]  # of its matrix
    source: PinnedSource
    module: Module
    python: str  # its version
    with_pytorch: Mapping[str, str]  # the versions of the packages that its PyTorch brings
    with_required: Versions  # and those that the modules of the required packages bring
    arch: str
    target_python: Callable[[HostTools], TargetPython]
    lock_suffix: str

    @functools.cached_property
    def _provided(self) -> Versions:
        provided: dict[str, str] = {canonicalize_name(n): v for n, v in self.with_pytorch.items()}
        # A build has the pinned setuptools, and before 3.12 each Python module has one too.
        has_one = self.package.metadata.version_plugins or Version(self.python) < Version("3.12")
        if has_one and "setuptools" not in _names(self.package.table.dependencies):
            provided.setdefault("setuptools", versions_of(tools_lock().wheels)["setuptools"])
        return {**provided, **self.with_required}

    @functools.cached_property
    def _declared(self) -> list[Requirement]:
        """What the source declares and the modules below it do not provide."""
        plugins = [Requirement(p.name) if _name(p) in self._provided else p for p in self._plugins]
        return self._unmet([*self.package.metadata.requirements, *plugins])

    def _unmet(self, requirements: Iterable[Requirement]) -> list[Requirement]:
        python = {"python_version": ".".join(self.python.split(".")[:2])}
        python.update(python_full_version=self.python, platform_machine=self.arch)
        listed, unmet = _names(self.package.table.dependencies), []
        for needed in requirements:
            try:
                if needed.marker and not needed.marker.evaluate(python):
                    continue
            except ValueError:
                cause = f"it requires {needed}, with a condition that means nothing."
                raise self.package.key_error(["source"], cause) from None
            if _is_met(needed, self._provided) or (needed.url and _name(needed) in listed):
                continue
            if needed.url:
                cause = f"the source needs {needed.name} from an address, and a lock holds none."
                advice = f'List a release on the index, as in dependencies = ["{needed.name}"].'
                raise self.package.key_error(["dependencies"], f"{cause}\n{advice}")
            unmet.append(needed)
        refuse_private_copies(self.package, self.others, map(_name, unmet))
        return unmet

    @property
    def _plugins(self) -> list[Requirement]:
        listed = _names(self.package.table.dependencies)
        return [
            plugin
            for plugin in self.package.metadata.version_plugins
            if _name(plugin) not in listed
        ]

    @functools.cached_property
    def of_package(self) -> LockSpec[PackageLock] | None:
        source, listed = self.package.source, tuple(self.package.table.dependencies)
        asked = (*listed, *map(str, self._declared))
        clashes = [needed for needed in self._declared if _name(needed) in self._provided]

        def resolve(tools: HostTools) -> PackageLock:
            for needed in clashes:
                has = f"{needed.name} {self._provided[_name(needed)]}"
                advice = "Use another entry, or change that requirement with package.patches."
                raise Failed(f"The source needs {needed}, and this entry has {has}.\n{advice}")
            python, folder = self.target_python(tools), tools.prefix.sources / self.module.folder
            known = self._provided, python, folder, self._unmet
            lock = pypi.resolve(self.source.remote, source.version, asked, *known)
            refuse_private_copies(self.package, self.others, versions_of(lock.wheels))
            return lock

        def is_current(lock: PackageLock) -> bool:
            has_all = all(_is_met(needed, versions_of(lock.wheels)) for needed in self._declared)
            is_asked = lock.dependencies == asked or (lock.dependencies == listed and has_all)
            pinned = self.source.lock and self.source.lock.filename
            is_pinned = not pinned or (lock.sdist and lock.sdist.filename) == pinned
            return is_asked and is_pinned and self._copies_none(lock)

        if not (source.is_remote or asked):
            return None
        name = f"{self.module.stem}{self.lock_suffix}"
        return LockSpec(name, PackageLock, resolve, not clashes, is_current)

    def of_tests(self, module: Module, package: PackageLock | None) -> LockSpec[PackageLock] | None:
        """Return the lock of `module`, which has what the package's own wheels lack."""
        listed, source = self.package.table.test_dependencies, self.package.source
        own = {**versions_of(package.wheels if package else ())}
        asked = (*listed, *(f"{name}=={version}" for name, version in own.items()))
        own[canonicalize_name(self.source.project)] = source.version

        def resolve(tools: HostTools) -> PackageLock:
            python, folder = self.target_python(tools), tools.prefix.sources / module.folder
            pinned, fixed = versions_of(tools_lock().wheels), {**self._provided, **own}
            try:
                return pypi.resolve(None, "", asked, {**pinned, **fixed}, python, folder)
            except Unavailable:  # they may need another pytest
                of_pytest = {"pytest", "pluggy", "iniconfig"}.difference(own)
                others = {name: v for name, v in fixed.items() if name not in of_pytest}
                return pypi.resolve(None, "", asked, others, python, folder)

        def is_current(lock: PackageLock) -> bool:
            return lock.dependencies == asked and self._copies_none(lock)

        if not listed:
            return None
        name = f"{module.stem}{self.lock_suffix}"
        return LockSpec(name, PackageLock, resolve, True, is_current)

    def _copies_none(self, lock: PackageLock) -> bool:
        """Return whether it has no wheel that would shadow a required package's."""
        return self.with_required.keys().isdisjoint(versions_of(lock.wheels))


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def _names(requirements: Sequence[str]) -> set[str]:
    return {_name(Requirement(text)) for text in requirements}


def versions_of(wheels: Sequence[Wheel]) -> Versions:
    return {canonicalize_name(wheel.name): wheel.version for wheel in wheels}


def _is_met(needed: Requirement, versions: Versions) -> bool:
    version = versions.get(_name(needed))
    return version is not None and needed.specifier.contains(version, prereleases=True)
