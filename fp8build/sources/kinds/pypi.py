"""source = "pypi:NAME==VERSION". Its lock names the files, which are fetched later."""

from __future__ import annotations

import re
from functools import partial

from packaging.version import InvalidVersion, Version

from fp8build.sources.package import (
    PackageSource,
    RemoteSource,
    SourceError,
    SourceRequest,
    SourceTar,
)
from fp8build.sources.pypi import find_sdist


def open_project(request: SourceRequest) -> PackageSource:
    name, source = request.name, request.source.strip()
    match = re.fullmatch(r"\s*([A-Za-z0-9][\w.-]*)\s*==\s*([\w.+!]+)\s*", source[5:], re.ASCII)
    try:
        exact = str(Version(match[2] if match else ""))
    except InvalidVersion:
        advice = 'Write, for example: source = "pypi:torch-scatter==2.1.2"'
        raise SourceError(f"{source!r} names no exact version.\n{advice}", "source") from None
    assert match
    if request.version not in (None, exact):
        raise SourceError(f"the source is {exact}.\nRemove this key.", "version")
    if request.libraries:
        message = "a package from an index is built whole.\nRemove them, or name a folder."
        raise SourceError(message, "libraries")
    description, tar = f"{name}, an extension for PyTorch", SourceTar(f"{name}-{exact}", {})
    remote = RemoteSource(match[1], partial(find_sdist, match[1], exact))
    return PackageSource(exact, description, "(none)", {}, tar, {}, remote)
