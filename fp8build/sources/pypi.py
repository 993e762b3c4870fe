"""A package that is fetched, and the wheels that a package needs besides PyTorch's."""

from __future__ import annotations

import contextlib
import email
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from email.message import Message
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import NormalizedName, canonicalize_name, parse_sdist_filename
from packaging.version import Version

from fp8build.sources import wheels
from fp8build.sources.archive import DamagedArchive, read_archive
from fp8build.sources.download import Index, download, lacking
from fp8build.sources.locks import PackageLock, Sdist, Wheel, lock_of
from fp8build.sources.metadata import Metadata, import_name
from fp8build.sources.package import RemoteSource, SourceError
from fp8build.sources.tree import MAX_CONTENT, SourceTree
from fp8build.util import progress
from fp8build.util.errors import Failed
from fp8build.util.files import contains_all, read_stream, sha256


def resolve(
    remote: RemoteSource | None,
    version: str,
    dependencies: Sequence[str],
    provided: Mapping[str, str],
    python: wheels.TargetPython,
    folder: Path,
    unmet: Callable[[Iterable[Requirement]], Iterable[Requirement]] = list,
) -> PackageLock:
    """Download the wheels into `folder`, except the `provided` packages, and return the lock.

    `unmet` returns those of the fetched source's requirements that pip is to find.
    """
    requirements, declared = list(dependencies), Metadata({})
    project = remote.project if remote else None
    sdist, metadata = None, Message()
    if remote and (path := remote.download(folder, None)):
        files = read(path)
        declared = _declared_in(path, files)
        pkg_info = files["PKG-INFO"].content if "PKG-INFO" in files else b""
        metadata = email.message_from_bytes(pkg_info)
        requirements += map(str, unmet(declared.requirements))
        known = set(map(canonicalize_name, provided))
        plugins = declared.version_plugins
        requirements += [str(p) for p in plugins if canonicalize_name(p.name) not in known]
        imports = import_name(remote.project, files)
        sdist = Sdist(filename=path.name, sha256=sha256(path), imports=imports)
    elif project:
        requirements.append(f"{project}=={version}")
    what = f"what {project or 'the package'} needs"
    paths = wheels.download(what, requirements, python, folder, provided) if requirements else []
    found = {canonicalize_name(path.name.split("-")[0]): path for path in paths}
    own = found.pop(canonicalize_name(project), None) if project else None
    metadata = _metadata(own) if own else metadata
    homes = [field.partition(",") for field in metadata.get_all("Project-URL", [])]
    homepage = next((url.strip() for label, _, url in homes if label.lower() == "homepage"), None)
    return PackageLock(
        format=1,
        dependencies=tuple(dependencies),
        description=str(metadata["Summary"] or declared.description or "") or None,
        homepage=homepage or str(metadata["Home-page"] or declared.homepage or "") or None,
        sdist=sdist,
        wheel=lock_of([own]).wheels[0] if own and not sdist else None,
        wheels=tuple(lock_of([path]).wheels[0] for path in _in_order(found)),
        device_code=tuple(sorted(name for path in found.values() for name in _device_code(path))),
    )


def _declared_in(path: Path, files: SourceTree) -> Metadata:
    try:
        return Metadata(files)
    except SourceError as error:
        raise Failed(f"{path}: {error}") from None


def _metadata(wheel: Path) -> Message:
    with zipfile.ZipFile(wheel) as archive:
        name = next(n for n in archive.namelist() if re.fullmatch(r"[^/]+-info/METADATA", n))
        with archive.open(name) as stream:
            return email.message_from_bytes(read_stream(stream, MAX_CONTENT, f"{wheel}: {name}"))


def _in_order(wheels: Mapping[NormalizedName, Path]) -> list[Path]:
    """Sort each wheel after its dependencies, which its .pth file may import at start-up."""
    left, ordered = dict(wheels), []

    def visit(name: NormalizedName) -> None:
        if path := left.pop(name, None):
            for needed in _metadata(path).get_all("Requires-Dist", []):
                visit(canonicalize_name(re.split(r"[^\w.-]", needed)[0]))
            ordered.append(path)

    for name in sorted(wheels):
        visit(name)
    return ordered


def _device_code(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:

        def has_any(name: str) -> bool:
            with archive.open(name) as library:
                return contains_all(library, [b".nv_fatbin\0"])

        libraries = [name for name in archive.namelist() if ".so" in Path(name).suffixes]
        return list(filter(has_any, libraries))


def _sdist_among(names: Iterable[str], project: str, version: str) -> str | None:
    for name in sorted(names):
        with contextlib.suppress(ValueError):  # no sdist's name, or no valid version in it
            if parse_sdist_filename(name) == (canonicalize_name(project), Version(version)):
                return name
    return None


def find_sdist(
    project: str, version: str, folder: Path, checksum: str | None = None
) -> Path | None:
    """Return the sdist, downloading it into `folder` if needed. pip would run its setup.py."""
    if name := _sdist_among((path.name for path in folder.glob("*")), project, version):
        return folder / name
    index = Index()
    files = index.files(project)
    if name := _sdist_among(files, project, version):
        with progress.step(f"Downloading {name}"), index.session() as session:
            download(session, files[name], folder / name, checksum)
    return folder / name if name else None


def fetch(remote: RemoteSource | None, sdist: Sdist, folder: Path, *, offline: bool) -> None:
    if lacking([sdist], folder, offline=offline) and remote:
        remote.download(folder, sdist.sha256)
        lacking([sdist], folder, offline=True)


def read(path: Path) -> SourceTree:
    try:
        return read_archive(path)
    except DamagedArchive as error:
        cause = str(error).splitlines()[0]
        raise Failed(f"{cause}\nDelete the file, and fetch it again.") from None


def files_of(archive: Sdist | Wheel, folder: Path) -> SourceTree | None:
    """Return the archive's files, or None if it has not been fetched."""
    return read(path) if (path := folder / archive.filename).exists() else None
