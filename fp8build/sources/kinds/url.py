"""source = "https://.../NAME-VERSION.tar.gz". Its lock pins the checksum."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import requests

from fp8build.sources.address import Address, from_origin, no_address
from fp8build.sources.download import download
from fp8build.sources.locks import SourceLock
from fp8build.sources.package import Origin, PackageSource, SourceError, SourceRequest
from fp8build.util import progress
from fp8build.util.errors import Failed, Unavailable
from fp8build.util.files import sha256

_ARCHIVE = re.compile(r"(.*?)(\.(?:tar(?:\.(?:gz|bz2|xz))?|tgz|zip))", re.IGNORECASE)


class ArchiveOrigin(Origin):
    def __init__(self, address: Address, ending: str, checksum: str | None) -> None:
        self.address, self._ending, self._checksum = address, ending, checksum
        self.secrets = address.secrets

    def __str__(self) -> str:
        return self.address.public + (f"#sha256={self._checksum}" if self._checksum else "")

    def download(self, scratch: Path, lock: SourceLock | None) -> tuple[Path, dict[str, Any]]:
        path = scratch / f"archive{self._ending}"
        with progress.step(f"Downloading {self.address.public}"), requests.Session() as session:
            try:
                download(session, self.address.private, path, None)
            except Unavailable as error:
                cause = str(error).splitlines()[0].replace(path.name, self.address.public, 1)
                raise Unavailable(f"{cause}\nCheck the address and its login.") from None
        if self._checksum not in (None, found := sha256(path)):
            raise Failed(f"{self} gives the checksum {found}.\nCheck the address.")
        return path, {}

    def for_eb(self, lock: SourceLock) -> dict[str, Any]:
        path, mark, query = self.address.public.partition("?")
        folder, _, name = path.rpartition("/")
        return {"source_urls": [folder], "download_filename": name + mark + query}


def open_archive_at(request: SourceRequest) -> PackageSource:
    address = Address.parse(text := request.source.strip())
    if urlsplit(text).port and "@" in urlsplit(text).path:  # as in user:123/word@host
        raise no_address()
    name = unquote(urlsplit(address.public).path.rpartition("/")[2])
    if not (archive := _ARCHIVE.fullmatch(name)):
        advice = 'For a git repository, write "git+ADDRESS@TAG".'
        raise SourceError(f"{address.public} names no tar or zip archive.\n{advice}", "source")
    fragment = urlsplit(text).fragment.lower()
    if fragment and not re.fullmatch(r"sha256=[0-9a-f]{64}", fragment):
        raise SourceError("only #sha256=CHECKSUM may follow the address.\nCorrect that.", "source")
    origin = ArchiveOrigin(address, archive[2].lower(), fragment.partition("=")[2] or None)
    return from_origin(request, origin, archive[1])
