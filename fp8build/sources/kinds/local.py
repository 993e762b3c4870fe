"""A source whose files are on this host: a folder, an archive, or one that ships with fp8build."""

from __future__ import annotations

import os
from pathlib import PurePosixPath

from packaging.version import InvalidVersion, Version

from fp8build.host import data
from fp8build.sources.archive import DamagedArchive, read_archive
from fp8build.sources.metadata import Metadata
from fp8build.sources.package import PackageSource, SourceError, SourceRequest, SourceTar
from fp8build.sources.tree import SourceTree, read_folder
from fp8build.util.errors import BadInput

_ADVICE = (
    "Name a folder or an archive, starting from this file, the address of an archive, "
    '"git+ADDRESS@TAG", "pypi:NAME==VERSION" or "builtin:fp8ext".'
)


def open_path(request: SourceRequest) -> PackageSource:
    if "://" in request.source:  # it may hold a password, so it is not quoted
        raise SourceError(f"fp8build cannot fetch this kind of address.\n{_ADVICE}", "source")
    folder = request.matrix.absolute().parent
    path = data.BUILTIN_SOURCES.get(request.source) or folder / os.path.expanduser(request.source)
    # These may be inside the source, but must not count towards its checksum.
    own = [request.matrix, folder / "easyconfigs", folder / "locks"]
    try:
        files = read_folder(path, without=own) if path.is_dir() else read_archive(path)
    except OSError as error:
        raise SourceError(f"{error.filename}: {error.strerror}.\n{_ADVICE}", "source") from None
    except DamagedArchive as error:
        raise SourceError(f"{str(error).splitlines()[0]}\n{_ADVICE}", "source") from None
    except BadInput as error:
        raise SourceError(str(error), "source") from None
    return from_files(request, files)


def from_files(request: SourceRequest, files: SourceTree) -> PackageSource:
    """Read the project's metadata, and split its files into one tar for each module."""
    name, source, version = request.name, request.source, request.version
    if "setup.py" not in files and "pyproject.toml" not in files:
        message = f"{source} has no setup.py or pyproject.toml.\nName the top of a Python project."
        raise SourceError(message, "source")
    metadata = Metadata(files)
    try:
        version = str(Version(version or metadata.version or ""))
    except InvalidVersion:
        message = f'{source} does not state its version.\nWrite, for example: version = "1.0"'
        raise SourceError(message, "version") from None

    rest, tars = dict(files), {}
    for index, (library, folder) in enumerate(request.libraries.items()):
        start = f"{PurePosixPath(os.path.normpath(folder))}/"
        own = {path[len(start) :]: rest.pop(path) for path in list(rest) if path.startswith(start)}
        if "CMakeLists.txt" not in own:
            advice = "Name a folder inside the package's source that CMake can build."
            message = f"{source} has no {start}CMakeLists.txt.\n{advice}"
            raise SourceError(message, "libraries", index, "source")
        tars[library] = SourceTar(f"{library}-{version}", own)
    return PackageSource(
        version=version,
        description=metadata.description or f"{name}, an extension for PyTorch",
        homepage=metadata.homepage or "(none)",
        files=files,
        tar=SourceTar(f"{name}-{version}", rest),
        libraries=tars,
    )
