"""The modules that one PyTorch entry needs, from the host's compiler up to the package."""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from fp8build.cuda import newest_gcc
from fp8build.host.needs import CMake, Cuda, Gcc, Need, Python, Tool
from fp8build.matrix import Entry, Matrix
from fp8build.module import Module
from fp8build.recipes import wrappers
from fp8build.recipes.render import Recipe, render
from fp8build.sources.locks import Lock, tools_lock
from fp8build.sources.torch_build import TorchBuild

# The oldest GCC that compiles torch's headers under each C++ standard.
_OLDEST_GCC = {14: 8, 17: 9, 20: 11}


@dataclass(frozen=True)
class Stack:
    matrix: Matrix
    entry: Entry
    lock: Lock | None  # None for an interpreter

    @functools.cached_property
    def torch(self) -> TorchBuild:
        if self.entry.interpreter:
            return self.entry.interpreter.torch_build()
        assert self.lock
        assert self.lock.torch
        return self.lock.torch

    @property
    def module(self) -> Module:
        return self.matrix.module_of(self.entry)

    @property
    def python(self) -> Module:
        if self.entry.interpreter:
            tail = "" if self.entry.name else f"-{self.entry.release}"
            return Module("Python", self.entry.python, self.entry.module.suffix + tail)
        return Python(self.entry.python).module

    @property
    def tools(self) -> Module:
        """setuptools to build with and pytest to test with. Users never load it."""
        return Module("fp8build-tools", "1", f"-Python-{self.python.full_version}")

    @property
    def libraries(self) -> list[Module]:
        source = self.matrix.source
        return [Module(name, source.version, self.entry.cuda_suffix) for name in source.libraries]

    @property
    def cuda(self) -> Cuda | None:
        return Cuda(self.entry.cuda) if self.entry.cuda else None

    @property
    def compiler(self) -> Gcc:
        return self._gcc(self.torch.cxx_standard)

    @property
    def needs(self) -> list[Need]:
        needs = [
            None if self.entry.interpreter else Python(self.entry.python),
            self.compiler,
            self.cuda,
            *([self._gcc(), CMake()] if self.libraries else []),
        ]
        return list(dict.fromkeys(filter(None, needs)))

    def recipes(self, tool_for: Callable[[Need], Tool]) -> list[Recipe]:
        """All of them, each after those that it depends on."""
        recipes = [wrappers.wrap_tool(need, tool_for(need)) for need in self.needs]
        if interpreter := self.entry.interpreter:
            recipes.append(wrappers.wrap_python(self.python, interpreter.program))
            recipes.append(wrappers.wrap_environment(self.entry.module, interpreter, self.python))
        return [*recipes, *self.portable_recipes()]

    def portable_recipes(self) -> list[Recipe]:
        """Those that hold no path, and are the same on every host."""
        recipes = [
            *map(self._library, self.libraries),
            render(
                "wheels",
                self.tools,
                dependencies=[self.python],
                wheels=tools_lock().wheels,
                homepage="(none)",
                description="setuptools and pytest, to build and test PyTorch extensions with",
                moduleclass="devel",
            ),
        ]
        if self.lock:
            built = f"CUDA {self.torch.cuda}" if self.torch.cuda else "the CPU"
            pytorch = render(
                "wheels",
                self.entry.module,
                dependencies=[self.python],
                wheels=self.lock.wheels,
                homepage="https://pytorch.org/",
                description=f"PyTorch from its binary wheels, built for {built}",
                moduleclass="ai",
            )
            recipes.append(pytorch)
        return [*recipes, self._package()]

    def _gcc(self, standard: int = 14) -> Gcc:
        oldest = _OLDEST_GCC.get(standard, max(_OLDEST_GCC.values()))
        return Gcc(oldest, newest_gcc(self.entry.cuda) if self.entry.cuda else None)

    def _toolkit(self) -> list[Module]:
        # Also at run time, since EasyBuild's sanity check of the device code needs cuobjdump.
        return [self.cuda.module] if self.cuda else []

    def _library(self, module: Module) -> Recipe:
        source = self.matrix.source
        return render(
            "library",
            module,
            build_dependencies=[self._gcc().module, CMake().module],
            dependencies=self._toolkit(),
            tar=source.libraries[module.name],
            homepage=source.homepage,
            description=f"The part of {self.module.name} that does not depend on PyTorch",
            capabilities=self.entry.capabilities,
        )

    def _package(self) -> Recipe:
        package, source = self.matrix.package, self.matrix.source
        return render(
            "package",
            self.module,
            build_dependencies=[self.compiler.module, self.tools],
            dependencies=[self.python, *self._toolkit(), self.entry.module, *self.libraries],
            tar=source.tar,
            homepage=source.homepage,
            description=" ".join(source.description.split()),
            capabilities=self.entry.capabilities,
            exports=[f"export {k}={shlex.quote(value)} && " for k, value in package.env.items()],
            imports=self._import_name(),
            pip_check=self.entry.interpreter is None,
            sanity=package.sanity,
        )

    def _import_name(self) -> str | None:
        """The Python package in the source that has the project's name, if there is one."""
        name = re.sub(r"\W", "_", self.module.name)
        for path in self.matrix.source.files:
            if match := re.fullmatch(rf"(?:src/)?({name})(/__init__)?\.py", path, re.IGNORECASE):
                return match[1]
        return None
