"""Lock files: the names and checksums of what an entry depends on. They name no index."""

from __future__ import annotations

import functools
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Optional, TypeVar

from packaging.version import Version
from pydantic import BaseModel, ConfigDict, Field

from fp8build.host import data
from fp8build.host.module import Module
from fp8build.host.torch_build import TorchBuild, read_torch_build
from fp8build.util.errors import BadInput
from fp8build.util.files import TooLarge, sha256
from fp8build.util.records import describe, read_json

MAX_BYTES = 4 * 2**20

_Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
_Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]
_Archive = Annotated[str, Field(pattern=r"^\w[\w.+!-]*\.(tar(\.(gz|bz2|xz))?|tgz|zip)$")]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Wheel(_Frozen):
    filename: str = Field(pattern=r"^\w[\w.]*-[\w.+!]+(-\d[\w.]*)?(-[\w.]+){3}\.whl$")
    sha256: _Sha256
    size: int
    unpacked_size: int
    imports: Optional[str] = Field(pattern=r"^\w+$")  # the module for the sanity check

    @property
    def name(self) -> str:
        return self.filename.split("-")[0]

    @property
    def version(self) -> str:
        return self.filename.split("-")[1]


class Sdist(_Frozen):
    filename: _Archive
    sha256: _Sha256
    imports: Optional[str] = Field(pattern=r"^\w+$")


class CondaPackage(_Frozen):
    filename: str = Field(pattern=r"^\w[\w.+-]*-[\w.+!]+-[\w.+]+\.(conda|tar\.bz2)$")
    sha256: _Sha256
    size: int
    noarch: bool

    @property
    def name(self) -> str:
        return self.filename.rsplit("-", 2)[0]

    @property
    def version(self) -> str:
        return self.filename.rsplit("-", 2)[1]


class LockFile(_Frozen):
    format: Literal[1]

    def text(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


class WheelLock(LockFile):
    torch: Optional[TorchBuild] = None
    wheels: tuple[Wheel, ...]


class CondaLock(LockFile):
    torch: TorchBuild
    installer: CondaPackage
    packages: tuple[CondaPackage, ...]

    def text(self) -> str:
        """Return the JSON, with one line for each package."""
        return re.sub(r'\n {6}(?=")|\n {4}(?=})', " ", super().text())


class ToolchainLock(LockFile):
    """The dependencies of a toolchain, or of upstream's easyconfig for PyTorch."""

    python: Module
    cmake: Optional[Module]
    cuda: Optional[Module]
    gcc: Optional[str]
    numpy: Optional[str]


class SourceLock(LockFile):
    """What was at a source's address, for all entries alike."""

    source: str  # without a login
    commit: Optional[_Commit] = None
    submodules: dict[str, _Commit] = {}  # by path
    filename: _Archive
    sha256: _Sha256
    # What the easyconfig must know of its files.
    project: Optional[str]
    version_variables: tuple[Annotated[str, Field(pattern=r"^\w+$")], ...]
    takes_data_from_git: bool


class PackageLock(LockFile):
    """The archive of a package that is fetched, and the wheels that a package depends on."""

    dependencies: tuple[str, ...]  # as the matrix and the source had them
    description: Optional[str]
    homepage: Optional[str]
    sdist: Optional[Sdist]
    wheel: Optional[Wheel]  # only if there is no sdist
    wheels: tuple[Wheel, ...]
    device_code: tuple[str, ...]  # the libraries in `wheels` that have any

    @property
    def archive(self) -> Sdist | Wheel | None:
        return self.sdist or self.wheel


Model = TypeVar("Model", bound=LockFile)


def numpy_for(torch: str) -> str:
    return "numpy<2" if Version(torch) < Version("2.3") else "numpy"


def lock_name(version: str, python: str, arch: str) -> str:
    return f"torch-{version}-cp{python.replace('.', '')}-{arch}.json"


def read_lock(model: type[Model], path: Path) -> Model:
    advice = "Restore the file, or delete it to lock anew."
    if path.stat().st_size > MAX_BYTES:
        raise TooLarge(path, MAX_BYTES, advice)
    try:
        return model.model_validate(read_json(path))
    except ValueError as error:
        raise BadInput(f"{path}: {describe(error)}.\n{advice}") from None


def tools_lock() -> WheelLock:
    """Return the lock of setuptools and pytest, whose wheels work with every Python."""
    return read_lock(WheelLock, data.LOCKS / "tools.json")


def lock_of(paths: Iterable[Path]) -> WheelLock:
    """Return a lock for the wheels at `paths`."""
    wheels, torch = [], None
    for path in sorted(paths, key=lambda path: (path.name.startswith("torch-"), path.name.lower())):
        with zipfile.ZipFile(path) as archive:
            name = re.sub(r"\W", "_", path.name.split("-")[0]).lower()
            members = set(archive.namelist())
            importable = {f"{name}/__init__.py", f"{name}.py"} & members
            wheel = Wheel(
                filename=path.name,
                sha256=sha256(path),
                size=path.stat().st_size,
                unpacked_size=sum(member.file_size for member in archive.infolist()),
                imports=name if importable else None,
            )
            wheels.append(wheel)
            if name == "torch":
                torch = read_torch_build(functools.partial(_read_torch_file, archive))
    return WheelLock(format=1, torch=torch, wheels=tuple(wheels))


def _read_torch_file(wheel: zipfile.ZipFile, path: str) -> bytes:
    return wheel.read(f"torch/{path}") if f"torch/{path}" in wheel.namelist() else b""
