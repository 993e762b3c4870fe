"""Resolves and downloads wheels with pip, which obeys the site's index and proxy settings."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from fp8build.host.arch import GLIBC_MINOR
from fp8build.sources.download import lacking
from fp8build.sources.locks import Wheel, WheelLock, lock_of, numpy_for
from fp8build.util import progress
from fp8build.util.errors import Failed, Unavailable
from fp8build.util.process import Command, capture, stderr_tail


@dataclass(frozen=True)
class TargetPython:
    """What wheels are chosen for."""

    program: Path  # of its version, on this host
    arch: str


def resolve(version: str, python: TargetPython, folder: Path) -> WheelLock:
    """Download torch and its dependencies into `folder`, and return their lock."""
    requirements = [f"torch=={version}", numpy_for(version)]
    return lock_of(download(f"PyTorch {version}", requirements, python, folder, {}))


def download(
    what: str,
    requirements: Sequence[str],
    python: TargetPython,
    folder: Path,
    provided: Mapping[str, str],
) -> list[Path]:
    """Download the wheels for `requirements`, except the `provided`, and return their paths."""
    tags = [*(f"_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1)), "2014", "2010", "1"]
    machine = python.arch
    platforms = [*(f"manylinux{tag}_{machine}" for tag in tags), f"linux_{machine}"]
    folder.mkdir(parents=True, exist_ok=True)
    with (
        progress.step(f"Finding the wheels of {what}"),
        tempfile.TemporaryDirectory(dir=folder, prefix=".partial") as name,
    ):
        # pip evaluates environment markers for the Python that runs it, hence the venv,
        # which is told of the processor.
        scratch = Path(name)
        versions = {canonicalize_name(name): version for name, version in provided.items()}
        stubs = [_stub_wheel(scratch / "provided", *item) for item in versions.items()]
        result = capture([python.program, "-I", "-m", "venv", scratch / "venv"])
        if result.returncode == 0:
            line = f"import platform; platform.machine = lambda: {machine!r}\n"
            (next(scratch.glob("venv/lib/*/site-packages")) / "machine.pth").write_text(line)
            options = [*(f"--platform={tag}" for tag in platforms), *requirements]
            result = _download(scratch / "venv/bin/python", scratch, [*stubs, *options])
        if result.returncode:
            wanted = f"{what} for {python.program} on {machine}"
            cause = f"pip found no wheels of {wanted}:\n{stderr_tail(result)}"
            advice = "Check the versions in the matrix, and pip's index settings."
            raise Unavailable(f"{cause}\n{advice}")
        real = [p for p in scratch.glob("*.whl") if all(p.name != stub.name for stub in stubs)]
        return [path.replace(folder / path.name) for path in real]


def _stub_wheel(folder: Path, name: str, version: str) -> Path:
    """Write an empty wheel, so that pip considers its package satisfied."""
    stem = f"{name.replace('-', '_')}-{version}"
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    return path


def fetch(wheels: Sequence[Wheel], python: str, folder: Path, *, offline: bool) -> None:
    """Download the wheels that are not in `folder`, and verify all checksums."""
    names = lacking(wheels, folder, offline=offline)
    missing = [wheel for wheel in wheels if wheel.filename in names]
    if not missing:
        return
    folder.mkdir(parents=True, exist_ok=True)
    megabytes = sum(wheel.size for wheel in missing) / 1e6
    title = f"Downloading {len(missing)} wheels up to {missing[-1].name} {missing[-1].version}"
    with progress.step(f"{title}, {megabytes:,.0f} MB") as update:
        for number, wheel in enumerate(missing, start=1):
            update(f"{number} of {len(missing)}, {wheel.name}")
            _fetch_one(wheel, python, folder)


def _fetch_one(wheel: Wheel, python: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial") as name:
        scratch = Path(name)
        # The hash makes pip choose this very file where an index has several for the version.
        requirement = scratch / "requirement.txt"
        requirement.write_text(f"{wheel.name}==={wheel.version} --hash=sha256:{wheel.sha256}\n")
        platforms = wheel.filename.removesuffix(".whl").split("-")[-1].split(".")
        options = [f"--python-version={python}", *(f"--platform={tag}" for tag in platforms)]
        result = _download(sys.executable, scratch, [*options, "--no-deps", "-r", requirement])
        if "DO NOT MATCH THE HASHES" in result.stderr:
            cause = f"The index's {wheel.filename} does not have the checksum in its lock"
            raise Failed(f"{cause}, {wheel.sha256}.\nCheck pip's index settings.")
        downloaded = next(scratch.glob("*.whl"), None)
        if result.returncode or downloaded is None:
            cause = f"pip could not download {wheel.filename}:\n{stderr_tail(result)}"
            advice = f"Check pip's index settings, or put the file into {folder}."
            raise Unavailable(f"{cause}\n{advice}")
        downloaded.replace(folder / wheel.filename)


def _download(
    python: str | Path, scratch: Path, arguments: Command
) -> subprocess.CompletedProcess[str]:
    # The lock decides the versions, so a site's constraints are ignored. /tmp may be too small.
    env = {**os.environ, "PIP_REQUIRE_VIRTUALENV": "0", "PIP_CONSTRAINT": os.devnull}
    env["TMPDIR"] = str(scratch)
    options = ["--quiet", "--no-input", "--no-cache-dir", "--disable-pip-version-check"]
    command = [python, "-m", "pip", "download", "--only-binary=:all:", *options, "--dest", scratch]
    return capture([*command, *arguments], env=env, timeout=None)
