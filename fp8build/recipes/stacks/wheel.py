"""The stack of an entry with from = "wheel"."""

from __future__ import annotations

import contextlib
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import Cuda
from fp8build.host.tools import HostTools
from fp8build.host.torch_build import TorchBuild
from fp8build.matrix.entries.wheel import WheelEntry
from fp8build.patches.bugs import TorchEnvironment
from fp8build.patches.prove import UnpatchedTorch
from fp8build.patches.snapshot import Archive
from fp8build.recipes.locks import LockSpec
from fp8build.recipes.render import Recipe
from fp8build.recipes.stacks.binary import BinaryStack
from fp8build.sources import wheels
from fp8build.sources.download import Index
from fp8build.sources.locks import WheelLock, lock_name, tools_lock
from fp8build.util import progress
from fp8build.util.errors import BadInput, Unavailable


class WheelStack(BinaryStack):
    entry: WheelEntry
    pip_check = True

    def pytorch_locks(self) -> list[LockSpec[WheelLock]]:
        def resolve(tools: HostTools) -> WheelLock:
            folder = tools.prefix.sources / self.entry.module.folder
            return wheels.resolve(self.entry.version, self.target_python(tools), folder)

        name = lock_name(self.entry.version, self.entry.python, self.arch)
        return [LockSpec(name, WheelLock, resolve)]

    @property
    def _lock(self) -> WheelLock:
        return self.locks.get(*self.pytorch_locks())

    @property
    def torch(self) -> TorchBuild:
        if self._lock.torch is None:
            name = self.pytorch_locks()[0].filename
            raise BadInput(f"{name}: it has no torch.\nDelete the file to lock anew.")
        return self._lock.torch

    @property
    def provided(self) -> dict[str, str]:
        return {wheel.name: wheel.version for wheel in self._lock.wheels}

    @property
    def host_cuda(self) -> Cuda | None:
        return None if self.entry.site_cuda else super().host_cuda

    @property
    def toolkit(self) -> Module | None:
        return super().toolkit or (None if self.is_prebuilt else self.entry.site_cuda)

    def why_not_for_arch(self, *, offline: bool) -> str | None:
        if offline or all(map(self.locks.find, self.pytorch_locks())):
            return None
        try:
            names = Index().files("torch")
        except Unavailable:  # then pip will tell, perhaps from another of its sources
            return None
        start = f"torch-{self.entry.version}-cp{self.entry.python.replace('.', '')}-"
        own = [name for name in names if name.startswith(start) and "linux" in name]
        if not own or any(name.endswith(f"_{self.arch}.whl") for name in own):
            return None
        wanted = f"PyTorch {self.entry.version} for Python {self.entry.python}"
        return f"pip's index has no wheel of {wanted} on {self.arch}"

    def portable_pytorch_recipes(self) -> list[Recipe]:
        return [self._pytorch_recipe("wheels", "its binary wheels", wheels=self._lock.wheels)]

    def check_patches(self, prefix: Prefix) -> None:
        patches = [patch for patch in self.patches if patch.is_python]
        for wheel in self._lock.wheels if patches else ():
            path = prefix.for_arch(self.arch).sources / self.entry.module.folder / wheel.filename
            if wheel.name == "torch" and path.exists() and path.stat().st_size == wheel.size:
                snapshot = Archive(path).read({name for patch in patches for name in patch.paths})
                for patch in patches:
                    patch.check(snapshot).require(patch.patch, path.name).apply_to(snapshot.files)

    @contextlib.contextmanager
    def unpatched_torch(self, tools: HostTools) -> Iterator[UnpatchedTorch]:
        """Unpack a fresh copy, since the installed one is patched."""
        prefix, paths = tools.prefix, []
        with prefix.locked():
            self.lock(tools)
            python = self.python_program(tools)
            for module, lock in ((self.test_tools, tools_lock()), (self.entry.module, self._lock)):
                folder = prefix.sources / module.folder
                wheels.fetch(lock.wheels, self.entry.python, folder, offline=tools.offline)
                paths += [folder / wheel.filename for wheel in lock.wheels]
        prefix.build.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=prefix.build) as site:
            with progress.step(f"Unpacking the wheels of PyTorch {self.entry.version}"):
                for path in paths:
                    with zipfile.ZipFile(path) as archive:
                        archive.extractall(site)
            torch = TorchEnvironment(python, [Path(site)])
            yield UnpatchedTorch(torch, Path(site, "torch"), self.torch.cxx_standard)
