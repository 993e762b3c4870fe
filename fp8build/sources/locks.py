"""Locks: the names and checksums of a set of wheels. They hold no addresses."""

from __future__ import annotations

import platform
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Optional

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fp8build import data
from fp8build.errors import BadInput
from fp8build.files import sha256
from fp8build.sources.torch_build import TorchBuild, read_torch_build


class Wheel(BaseModel):
    model_config = ConfigDict(frozen=True)

    filename: str = Field(pattern=r"^\w[\w.]*-[\w.+!]+(-\d[\w.]*)?(-[\w.]+){3}\.whl$")
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size: int
    unpacked_size: int
    imports: Optional[str] = Field(pattern=r"^\w+$")  # what proves that it is installed

    @property
    def name(self) -> str:
        return self.filename.split("-")[0]

    @property
    def version(self) -> str:
        return self.filename.split("-")[1]


class Lock(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal[1]
    torch: Optional[TorchBuild] = None
    wheels: tuple[Wheel, ...]

    def text(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


def lock_name(version: str, python: str) -> str:
    return f"torch-{version}-cp{python.replace('.', '')}-{platform.machine()}.json"


def read_lock(path: Path) -> Lock:
    try:
        return Lock.model_validate_json(path.read_bytes())
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"])) or "not a lock"
        raise BadInput(
            f"{path}: {key}: {detail['msg']}.\nRestore the file, or delete it to lock anew."
        ) from None


def tools_lock() -> Lock:
    """setuptools and pytest, as wheels that serve every Python."""
    return read_lock(data.LOCKS / "tools.json")


def lock_of(paths: Iterable[Path]) -> Lock:
    """A lock for the wheels at `paths`."""
    wheels, torch = [], None
    for path in sorted(paths, key=lambda path: (path.name.startswith("torch-"), path.name.lower())):
        with zipfile.ZipFile(path) as archive:
            name = re.sub(r"\W", "_", path.name.split("-")[0]).lower()
            members = set(archive.namelist())
            importable = {f"{name}/__init__.py", f"{name}.py"} & members
            wheels.append(
                Wheel(
                    filename=path.name,
                    sha256=sha256(path),
                    size=path.stat().st_size,
                    unpacked_size=sum(member.file_size for member in archive.infolist()),
                    imports=name if importable else None,
                )
            )
            if name == "torch":
                torch = _torch_build(archive)
    return Lock(format=1, torch=torch, wheels=tuple(wheels))


def _torch_build(archive: zipfile.ZipFile) -> TorchBuild:
    members = set(archive.namelist())
    return read_torch_build(
        lambda path: archive.read(f"torch/{path}") if f"torch/{path}" in members else b""
    )
