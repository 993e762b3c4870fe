"""One module for each kind of `source` in the [package] table."""

from __future__ import annotations

from fp8build.sources.kinds import git, local, pypi, url
from fp8build.sources.package import PackageSource, SourceRequest

_BY_PREFIX = {  # any other source is a path
    "pypi:": pypi.open_project,
    "git+": git.open_repository,
    "https://": url.open_archive_at,
    "http://": url.open_archive_at,
}


def open_source(request: SourceRequest) -> PackageSource:
    text = request.source.lower().lstrip()
    kinds = (kind for start, kind in _BY_PREFIX.items() if text.startswith(start))
    return next(kinds, local.open_path)(request)
