"""PyTorch's builds on conda-forge: solves for one, locks its packages, and downloads them."""

from __future__ import annotations

import importlib
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import requests

from fp8build.host.conda import CHANNEL_VARIABLE, channel, run_and_exit, subdir, virtual_packages
from fp8build.host.torch_build import TorchBuild, read_torch_build
from fp8build.sources.download import download, lacking
from fp8build.sources.locks import CondaLock, CondaPackage, numpy_for
from fp8build.util import progress
from fp8build.util.errors import Unavailable
from fp8build.util.process import capture, stderr_tail


def resolve(
    version: str, python: str, build: str, arch: str, folder: Path, cache: Path
) -> CondaLock:
    """Solve for this PyTorch, download the packages into `folder`, and return their lock."""
    specs = [f"pytorch =={version} {build}", f"python {python}.*", numpy_for(version)]
    with progress.step(f"Finding PyTorch {version} on conda-forge"):
        # In a process of its own, because a download in rattler cannot be interrupted.
        command = [sys.executable, "-m", __name__, str(cache), subdir(arch), *specs]
        result = capture(command, env=os.environ, timeout=None)
    if result.returncode:
        cause = f"conda-forge gave no PyTorch {version} {build} for Python {python} on {arch}"
        advice = "Check version, python and build in the matrix, or name a mirror"
        raise Unavailable(f"{cause}:\n{stderr_tail(result, 12)}\n{advice} in {CHANNEL_VARIABLE}.")
    installer, *packages = (CondaPackage(**fields) for fields in json.loads(result.stdout))
    fetch([installer, *packages], arch, folder, offline=False)
    torch = _torch_build(packages, folder)
    return CondaLock(format=1, torch=torch, installer=installer, packages=tuple(packages))


def fetch(packages: Sequence[CondaPackage], arch: str, folder: Path, *, offline: bool) -> None:
    names = lacking(packages, folder, offline=offline)
    missing = [package for package in packages if package.filename in names]
    if not missing:
        return
    import rattler

    top = rattler.Channel(channel()).base_url.rstrip("/")
    megabytes = sum(package.size for package in missing) / 1e6
    title = f"Downloading {len(missing)} packages from conda-forge, {megabytes:,.0f} MB"
    with progress.step(title) as update, requests.Session() as session:
        for number, package in enumerate(missing, start=1):
            update(f"{number} of {len(missing)}, {package.name}")
            address = f"{top}/{'noarch' if package.noarch else subdir(arch)}/{package.filename}"
            download(session, address, folder / package.filename, package.sha256)


def _torch_build(packages: Sequence[CondaPackage], folder: Path) -> TorchBuild:
    from rattler.package_streaming import extract

    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial") as name:
        scratch = Path(name)
        for package in packages:
            if package.name in ("pytorch", "libtorch"):
                extract(folder / package.filename, scratch / package.name)
        homes = [*scratch.glob("pytorch/lib/*/site-packages/torch"), *scratch.glob("*torch")]

        def read(path: str) -> bytes:
            found = next((home / path for home in homes if (home / path).is_file()), None)
            return found.read_bytes() if found else b""

        return read_torch_build(read)


async def _solve(cache: Path, platform: str, specs: Sequence[str]) -> list[dict[str, Any]]:
    rattler: Any = importlib.import_module("rattler")  # its types differ between its releases
    host = virtual_packages({} if " cpu" in specs[0] else {"__cuda": "99"})
    gateway, platforms = rattler.Gateway(cache_dir=cache), [platform, "noarch"]
    records = await rattler.solve(
        [channel()], specs, gateway=gateway, platforms=platforms, virtual_packages=host
    )
    # micromamba is one static program, and its .tar.bz2 is an archive that Python can unpack.
    (installers,) = await gateway.query([channel()], [platform], ["micromamba>=2"], recursive=False)
    plain = [record for record in installers if record.file_name.endswith(".tar.bz2")]
    installer = max(plain, key=lambda record: (record.version, record.build_number))
    return [
        {
            "filename": record.file_name,
            "sha256": record.sha256.hex(),
            "size": record.size,
            "noarch": record.subdir == "noarch",
        }
        for record in [installer, *sorted(records, key=lambda record: record.file_name)]
        if record.sha256
    ]


if __name__ == "__main__":
    run_and_exit(_solve(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
