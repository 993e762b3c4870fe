"""The modules that one PyTorch entry needs, from the host's compiler up to the package."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from fp8build.host.cuda import newest_gcc
from fp8build.host.easybuild import is_before_5
from fp8build.host.module import Module, Toolchain
from fp8build.host.requirements import CMake, Cuda, Gcc, Python, Tool, ToolRequirement
from fp8build.host.torch_build import TorchBuild
from fp8build.matrix.cells import Matrix, PyTorchEntry
from fp8build.patches.catalog import CatalogPatch, covering, load_catalog
from fp8build.patches.hotfix import pack as hotfix
from fp8build.patches.releases import Releases
from fp8build.recipes import package, wrappers
from fp8build.recipes.render import Recipe, render
from fp8build.sources.locks import CondaLock, PackageLock, ToolchainLock, WheelLock, tools_lock

# The oldest GCC that compiles torch's headers under each C++ standard.
_OLDEST_GCC = {14: 8, 17: 9, 20: 11}


def oldest_gcc(standard: int) -> int:
    return _OLDEST_GCC.get(standard, max(_OLDEST_GCC.values()))


@dataclass(frozen=True)
class Stack:
    matrix: Matrix
    entry: PyTorchEntry
    lock: WheelLock | None  # of PyTorch's wheels
    releases: Releases | None = None  # where a hotfix gets its C++ files
    conda: CondaLock | None = None
    base: ToolchainLock | None = None  # with a toolchain or an easyconfig
    package: PackageLock | None = None  # with a source from an index, or dependencies

    @functools.cached_property
    def fixes(self) -> list[CatalogPatch]:
        """The patches whose range covers this PyTorch."""
        return covering(load_catalog(self.matrix.folder), self.entry.release)

    @functools.cached_property
    def hotfix(self) -> Recipe:
        assert self.entry.interpreter
        assert self.releases
        module = self.entry.hotfix_module
        tar, reproducers = hotfix.pack(module, self.entry.interpreter, self.fixes, self.releases)
        return render(
            "host_hotfix",
            module,
            build_dependencies=[self._gcc(self.torch.cxx_standard).module, self.tools],
            dependencies=[self.python, self.entry.module],
            tar=tar,
            homepage="(none)",
            description=f"Patches for {self.entry.module}, which take effect as torch is imported",
            reproducers=reproducers,
        )

    @functools.cached_property
    def torch(self) -> TorchBuild:
        if self.entry.interpreter:
            return self.entry.interpreter.torch_build()
        if self.conda:
            return self.conda.torch
        if self.lock and self.lock.torch:
            return self.lock.torch
        release = Version(self.entry.release).release  # a source build has what the site chose
        standard = 14 if release < (2, 0) else 17 if release < (2, 14) else 20
        return TorchBuild(cuda=self.entry.cuda, architectures=(), cxx_standard=standard)

    @property
    def module(self) -> Module:
        return self.matrix.module_of(self.entry)

    @property
    def toolchain(self) -> Toolchain | None:
        return self.entry.toolchain

    @property
    def env(self) -> dict[str, str]:
        return {**self.matrix.package.env, **dict(self.entry.env)}

    @property
    def is_prebuilt(self) -> bool:
        """Whether the index has only a wheel of the package, so that nothing is compiled."""
        return bool(self.package and self.package.wheel)

    @property
    def python(self) -> Module:
        if self.base:
            return self.base.python
        if self.entry.interpreter:
            tail = "" if self.entry.name else f"-{self.entry.release}"
            return Module("Python", self.entry.python, self.entry.module.suffix + tail)
        return Python(self.entry.python).module

    @property
    def python_minor(self) -> str:
        return ".".join(self.python.version.split(".")[:2])

    @property
    def provided(self) -> dict[str, str]:
        """The Python packages that come with PyTorch's module, and their versions."""
        found = {wheel.name: wheel.version for wheel in self.lock.wheels} if self.lock else {}
        for site in self.entry.interpreter.sites if self.entry.interpreter else ():
            infos = (path.stem.partition("-") for path in Path(site).glob("*-*.dist-info"))
            found = {**{name: version for name, _, version in infos}, **found}
        if self.conda:
            found = {one.name: one.version for one in self.conda.packages if one.name == "numpy"}
        elif self.entry.easyconfig and self.base and self.base.numpy:
            found = {"numpy": self.base.numpy}
        return {**found, "torch": self.entry.version}

    @property
    def tools(self) -> Module:
        """setuptools to build with and pytest to test with. Users never load it."""
        suffix = f"-Python-{self.python.version}{self.python.suffix}"
        return Module("fp8build-tools", "1", suffix, self.toolchain)

    @property
    def libraries(self) -> list[Module]:
        source, suffix = self.matrix.source, self.entry.cuda_suffix
        return [Module(name, source.version, suffix, self.toolchain) for name in source.libraries]

    @property
    def cuda(self) -> Cuda | None:
        """The host's toolkit, unless the easyconfig brings its own."""
        wanted = not (self.entry.easyconfig or self.is_prebuilt)
        return Cuda(self.entry.cuda) if self.entry.cuda and wanted else None

    @property
    def toolkit(self) -> list[Module]:
        # Also at run time, since EasyBuild's sanity check of the device code needs cuobjdump.
        if self.base and self.base.cuda:
            return [self.base.cuda]
        return [self.cuda.module] if self.cuda else []

    @property
    def cmake(self) -> Module:
        return (self.base and self.base.cmake) or CMake().module

    @property
    def gcc_range(self) -> Gcc:
        """The compilers that suit both torch and nvcc."""
        return self._gcc(self.torch.cxx_standard)

    @property
    def compiler(self) -> Gcc | None:
        """The host's, unless there is a toolchain or nothing to compile."""
        return None if self.toolchain or self.is_prebuilt else self.gcc_range

    @property
    def library_compiler(self) -> Gcc | None:
        return None if self.toolchain else self._gcc()

    @property
    def needs(self) -> list[ToolRequirement]:
        cmake = None if self.cmake.of_site else CMake()
        needs = [
            None if self.entry.interpreter or self.base else Python(self.entry.python),
            self.gcc_range if self.entry.hotfix else self.compiler,
            self.cuda,
            *([self.library_compiler, cmake] if self.libraries else []),
        ]
        return list(dict.fromkeys(filter(None, needs)))

    @property
    def site_modules(self) -> list[Module]:
        """Those whose recipes are upstream's or the site's. PyTorch, if it is one, comes last."""
        needed = (one for recipe in self.portable_recipes() for one in recipe.dependencies)
        modules = dict.fromkeys(one for one in needed if one.of_site)
        return sorted(modules, key=lambda one: one.name == "PyTorch")

    def recipes(self, tool_for: Callable[[ToolRequirement], Tool]) -> list[Recipe]:
        """All of them, each after those that it depends on."""
        recipes = [wrappers.wrap_tool(need, tool_for(need)) for need in self.needs]
        if interpreter := self.entry.interpreter:
            recipes.append(wrappers.wrap_python(self.python, interpreter.program))
            recipes.append(wrappers.wrap_environment(self.entry.module, interpreter, self.python))
        *portable, own = self.portable_recipes()
        return [*recipes, *portable, *([self.hotfix] if self.entry.hotfix else []), own]

    def portable_recipes(self) -> list[Recipe]:
        """Those that hold no path, and are the same on every host."""
        tools = render(
            "wheels",
            self.tools,
            dependencies=[self.python],
            wheels=tools_lock().wheels,
            homepage="(none)",
            description="setuptools and pytest, to build and test PyTorch extensions with",
            moduleclass="devel",
            before_5=is_before_5(self.entry.easybuild),
            pip_check=self.base is None,
        )
        libraries = [package.library(self, module) for module in self.libraries]
        pytorch = [self._pytorch()] if self.lock or self.conda else []
        return [*libraries, tools, *pytorch, package.package(self)]

    def _gcc(self, standard: int = 14) -> Gcc:
        return Gcc(oldest_gcc(standard), newest_gcc(self.entry.cuda) if self.entry.cuda else None)

    def _pytorch(self) -> Recipe:
        built = f"CUDA {self.torch.cuda}" if self.torch.cuda else "the CPU"
        origin = "conda-forge" if self.conda else "its binary wheels"
        return render(
            "conda" if self.conda else "wheels",
            self.entry.module,
            dependencies=[self.python],
            wheels=self.lock.wheels if self.lock else (),
            packages=(self.conda.installer, *self.conda.packages) if self.conda else (),
            patches=[fix.applied for fix in self.fixes if fix.is_python],
            homepage="https://pytorch.org/",
            description=f"PyTorch from {origin}, built for {built}",
            moduleclass="ai",
            before_5=False,
            pip_check=True,
        )
