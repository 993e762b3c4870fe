"""The modules that one package needs for one PyTorch entry, from the host's compiler up."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import Version

from fp8build.host import easybuild
from fp8build.host.cuda import Architecture, distinct, newest_gcc
from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import CMake, Cuda, Gcc, Python, ToolRequirement
from fp8build.host.tools import HostTools
from fp8build.host.torch_build import TorchBuild, oldest_gcc
from fp8build.matrix.cells import Matrix, Target
from fp8build.matrix.environment import Environment
from fp8build.patches.bugs import Bug
from fp8build.patches.catalog import CatalogPatch, covering, load_catalog
from fp8build.patches.package import apply_series
from fp8build.patches.prove import UnpatchedTorch
from fp8build.patches.releases import Releases
from fp8build.recipes.dependencies import Dependencies, versions_of
from fp8build.recipes.locks import LockFolders, LockSpec
from fp8build.recipes.render import Recipe
from fp8build.recipes.site_recipes import SiteRecipes
from fp8build.recipes.source import PinnedSource
from fp8build.sources import pypi
from fp8build.sources.locks import PackageLock, ToolchainLock, Wheel
from fp8build.sources.tree import SourceTree
from fp8build.sources.wheels import TargetPython
from fp8build.util.errors import BadInput, Unavailable
from fp8build.util.records import fingerprint


class Stack(abc.ABC):
    """An entry's modules and locks. Most properties read the locks, so check `is_locked` first."""

    pip_check = False  # whether `pip check` can pass on the packages of its PyTorch
    is_binary = False  # whether its PyTorch was compiled for another host's C library
    has_setuptools = False
    toolchain_key = "toolchain"  # the entry's key that names it
    easybuild_version: str | None = None  # if its recipes need an older EasyBuild
    hotfix_module: Module | None = None
    for_any_site = False  # whether its recipes are for version control, and ignore this site
    requires: Sequence[Stack] = ()  # those of the packages that it needs, in build order

    def __init__(self, matrix: Matrix, target: Target, prefix: Prefix) -> None:
        self.matrix, self.target, self.locks = matrix, target, LockFolders(matrix, prefix)
        self.package, self.entry, self.arch = target.package, target.entry, target.arch
        self.module, self.toolchain = target.module, target.entry.toolchain
        self.source = PinnedSource(self.package, self.module, self.locks)

    # What each kind of entry says of its PyTorch.

    @property
    @abc.abstractmethod
    def torch(self) -> TorchBuild: ...

    @property
    @abc.abstractmethod
    def provided(self) -> dict[str, str]:
        """The versions of the Python packages that come with its PyTorch."""

    @abc.abstractmethod
    def find_bug(self, patch: CatalogPatch, prefix: Prefix) -> Bug | None:
        """Return the evidence, if its installed PyTorch has or may have the patch's bug."""

    def remedy(self, patch: CatalogPatch, bug: Bug) -> tuple[bool, str]:
        """Return whether the bug is fixed already, and how it is or can be."""
        return False, f"Build it from source with {patch.name}."

    def check_patches(self, prefix: Prefix) -> None:
        """Raise Failed if a patch does not apply to the PyTorch that has been fetched."""
        return

    def unpatched_torch(self, tools: HostTools) -> AbstractContextManager[UnpatchedTorch]:
        raise Unavailable("only wheels and interpreters give a torch without the patch")

    @property
    def torch_files(self) -> list[Path]:
        """Files that show if its PyTorch has changed, although its module has not."""
        return []

    def pytorch_locks(self) -> list[LockSpec[Any]]:
        return []

    def portable_pytorch_recipes(self) -> list[Recipe]:
        return []

    def host_pytorch_recipes(self, releases: Releases) -> list[Recipe]:
        """Return PyTorch's recipes that contain this host's paths."""
        return []

    def why_not_replaced(self, prefix: Prefix) -> str | None:
        """Return why the prefix's PyTorch module must not be replaced without --rebuild."""
        return None

    def why_not_for_arch(self, *, offline: bool) -> str | None:
        """Return why there is no such PyTorch for its processor, which is not this host's."""
        return None

    def why_not_exported(self) -> str | None:
        return "it does not depend on an easyconfig with a toolchain"

    # Locks.

    def lock_specs(self) -> Iterator[LockSpec[Any]]:
        """Yield the entry's locks. Some are known only once those before them have been made."""
        sources = (stack.source.spec for stack in (*self.requires, self))
        first: list[LockSpec[Any]] = [s for s in (*sources, self._toolchain_spec) if s]
        first += self.pytorch_locks()
        yield from first
        if not all(map(self.locks.find, first)):
            return
        for stack in (*self.requires, self):
            if package := stack._dependencies.of_package:
                yield package
                if not stack.locks.find(package):
                    return
        yield from filter(None, [self._tests_spec])

    @property
    def is_locked(self) -> bool:
        return all(map(self.locks.find, self.lock_specs()))

    def lock(self, tools: HostTools) -> None:
        """Make the missing locks, which downloads. The caller holds the prefix's lock."""
        if (prefix := tools.prefix.for_arch(self.arch)) is not tools.prefix:
            tools = HostTools(prefix, offline=tools.offline)
        for spec in self.lock_specs():
            self.locks.provide(spec, tools)

    @property
    def toolchain_lock(self) -> ToolchainLock | None:
        return self.locks.get(self._toolchain_spec) if self._toolchain_spec else None

    @property
    def package_lock(self) -> PackageLock | None:
        spec = self._dependencies.of_package
        return self.locks.get(spec) if spec else None

    @property
    def test_wheels(self) -> tuple[Wheel, ...]:
        return self.locks.get(spec).wheels if (spec := self._tests_spec) else ()

    @property
    def _toolchain_spec(self) -> LockSpec[ToolchainLock] | None:
        def resolve(tools: HostTools) -> ToolchainLock:
            return self.site_recipes(tools).resolve(self.entry.python, None)

        if self.toolchain is None:
            return None
        name = f"{self.toolchain}-Python-{self.entry.python}.json"
        return LockSpec(name, ToolchainLock, resolve, needs_network=False)

    @functools.cached_property
    def _dependencies(self) -> Dependencies:
        python = f"-cp{self.entry.python.replace('.', '')}" if self.entry.python else ""
        return Dependencies(
            self.package,
            self.matrix.packages,
            self.source,
            self.module,
            self.python.version,
            {**self.provided, "torch": self.entry.version},
            self._from_required(),
            self.arch,
            self.target_python,
            f"{python}-{self.arch}.json",
        )

    def _from_required(self) -> dict[str, str]:
        """Return the versions of the required packages, and of the wheels in their modules."""
        found: dict[str, tuple[str, str]] = {}
        for stack in self.requires:
            wheels = stack.package_lock.wheels if stack.package_lock else ()
            own = {
                **versions_of(wheels),
                canonicalize_name(stack.source.project): stack.module.version,
            }
            for name, version in own.items():
                first, owner = found.setdefault(name, (version, stack.package.name))
                if first != version:
                    cause = f"{owner} brings {name} {first}, and {stack.package.name} {version}."
                    advice = f'Give both the same, as in dependencies = ["{name}=={first}"].'
                    raise self.package.key_error(["requires"], f"{cause}\n{advice}")
        return {name: version for name, (version, _) in found.items()}

    @functools.cached_property
    def _tests_spec(self) -> LockSpec[PackageLock] | None:
        return self._dependencies.of_tests(self.test_dependencies, self.package_lock)

    def site_recipes(self, tools: HostTools) -> SiteRecipes:
        assert self.toolchain
        return SiteRecipes(tools, self.toolchain.module, self.toolchain_key, self.key_error)

    def key_error(self, key: str, message: str) -> BadInput:
        return self.matrix.key_error(["pytorch", self.entry.index, key], message)

    # The package.

    @functools.cached_property
    def patches(self) -> list[CatalogPatch]:
        """The patches whose range covers this PyTorch."""
        return covering(load_catalog(self.matrix.folder), self.entry.release)

    @functools.cached_property
    def environment(self) -> Environment:
        return self.package.environment(self.entry)

    @functools.cached_property
    def inputs(self) -> str:
        """A checksum of the package and those that it requires, which is equal for all entries."""
        table, archive = self.package.table, self.package_lock and self.package_lock.sdist
        settings = table.dependencies, table.capabilities, Environment(table, {}).public
        below = [stack.inputs for stack in self.requires]
        return fingerprint([self.package.checksums, archive and archive.sha256, settings, below])

    @property
    def is_prebuilt(self) -> bool:
        """Whether the index has only a wheel of the package, so that nothing is compiled."""
        return bool(self.package_lock and self.package_lock.wheel)

    @property
    def libraries(self) -> list[Module]:
        source, suffix = self.package.source, self.entry.cuda_suffix
        return [Module(name, source.version, suffix, self.toolchain) for name in source.libraries]

    def fetched_files(self, prefix: Prefix) -> SourceTree | None:
        """Return the patched files of a remote package, once it has been fetched."""
        archive = self.package_lock and self.package_lock.archive
        files = archive and pypi.files_of(archive, prefix.sources / self.module.folder)
        patches = self.package.source.tar.patches
        return apply_series(patches, files, archive.filename) if archive and files else None

    # The tools that build it.

    @property
    def python(self) -> Module:
        lock = self.toolchain_lock
        return lock.python if lock else Python(self.entry.python).module

    @property
    def python_minor(self) -> str:
        return ".".join(self.python.version.split(".")[:2])

    def python_program(self, tools: HostTools) -> Path:
        """Return a Python of this version, to resolve wheels with."""
        return tools.provide(Python(self.python_minor)).program

    def target_python(self, tools: HostTools) -> TargetPython:
        return TargetPython(self.python_program(tools), self.arch)

    @property
    def test_tools(self) -> Module:
        """The module with setuptools and pytest, for building and testing. Users never load it."""
        suffix = f"-Python-{self.python.version}{self.python.suffix}"
        return Module("fp8build-tools", "1", suffix, self.toolchain)

    @property
    def test_dependencies(self) -> Module:
        """The module for the matrix's `test_dependencies`. Users never load it."""
        return replace(self.module, name=f"{self.module.name}-tests")

    @property
    def test_modules(self) -> list[Module]:
        """The modules that a cell loads before the package's. A later one shadows an earlier."""
        return [self.test_tools, *([self.test_dependencies] if self.test_wheels else [])]

    @property
    def host_cuda(self) -> Cuda | None:
        return Cuda(self.entry.cuda) if self.entry.cuda and not self.is_prebuilt else None

    @property
    def toolkit(self) -> Module | None:
        return self.host_cuda.module if self.host_cuda else None

    @functools.cached_property
    def capabilities(self) -> tuple[Architecture, ...]:
        """What to build for: the matrix's own, else the site's, else the entry's defaults."""
        toolkit = self.entry.cuda
        if toolkit and self.package.table.capabilities:
            return distinct(self.package.table.capabilities)
        if toolkit is None or self.for_any_site:
            return self.entry.capabilities
        listed = easybuild.site_capabilities()
        suffixes = "af" if self.package.source.libraries else "a"  # torch's extensions know no f
        listed = [
            a if a.suffix in suffixes and a.builds_with(toolkit) else Architecture(a.capability)
            for a in listed
        ]
        usable = [item for item in listed if item.builds_with(toolkit)]
        gpus = filter(None, (node.capability for node in self.matrix.nodes))
        lacking = [g for g in gpus if g.builds_with(toolkit) and not g.runs(a.sm for a in usable)]
        return distinct(
            [*usable, *map(Architecture, lacking)] if usable else self.entry.capabilities
        )

    @property
    def host_cmake(self) -> CMake:
        return CMake.for_suffixes({item.suffix for item in self.capabilities})

    @property
    def cmake(self) -> Module:
        own, host = self.toolchain_lock and self.toolchain_lock.cmake, self.host_cmake
        return own if own and Version(own.version) >= Version(host.oldest) else host.module

    def gcc_range(self, cxx_standard: int | None = None) -> Gcc:
        """Return the compilers that suit nvcc and the standard, by default torch's."""
        oldest = oldest_gcc(cxx_standard or self.torch.cxx_standard)
        return Gcc(oldest, newest_gcc(self.entry.cuda) if self.entry.cuda else None)

    @property
    def compiler(self) -> Gcc | None:
        """The host's compiler, unless there is a toolchain or nothing to compile."""
        return None if self.toolchain or self.is_prebuilt else self.gcc_range()

    @property
    def library_compiler(self) -> Gcc | None:
        return None if self.toolchain else self.gcc_range(14)

    @property
    def nvcc_refuses_gcc(self) -> bool:
        """Whether its toolchain's GCC is newer than its nvcc takes, as in upstream's foss/2022b."""
        gcc, toolkit = self.toolchain_lock and self.toolchain_lock.gcc, self.entry.cuda
        return bool(gcc and toolkit and Version(gcc).major > newest_gcc(toolkit))

    def why_no_compiler(self) -> str | None:
        entry, gcc = self.entry, self.gcc_range()
        if gcc.oldest > (gcc.newest or gcc.oldest):
            cause = f"PyTorch {entry.version} needs GCC {gcc.oldest}, and CUDA {entry.cuda}"
            return f"{cause} takes none after {gcc.newest}.\nChoose a newer toolkit."
        has = self.toolchain_lock and self.toolchain_lock.gcc
        if has and not gcc.oldest <= Version(has).major <= (gcc.newest or 999):
            return f"it has GCC {has}, and this entry needs {gcc}.\nChoose another toolchain."
        return None

    @property
    def host_tools(self) -> list[ToolRequirement]:
        stacks = (*self.requires, self)
        return list(dict.fromkeys(tool for stack in stacks for tool in stack._own_tools() if tool))

    def _own_tools(self) -> list[ToolRequirement | None]:
        python, cmake = Python(self.entry.python), self.host_cmake
        return [
            python if python.module == self.python else None,
            self.gcc_range() if self.hotfix_module else self.compiler,
            self.host_cuda,
            self.library_compiler if self.libraries else None,
            cmake if self.libraries and cmake.module == self.cmake else None,
        ]
