"""One module for each kind of `source` in the [package] table."""

from __future__ import annotations

from fp8build.sources.kinds import local, pypi
from fp8build.sources.package import PackageSource, SourceRequest

_BY_PREFIX = {"pypi:": pypi.open_project}  # any other source is a path


def open_source(request: SourceRequest) -> PackageSource:
    kinds = (kind for start, kind in _BY_PREFIX.items() if request.source.lower().startswith(start))
    return next(kinds, local.open_path)(request)
