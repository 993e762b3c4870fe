"""Downloads one file, whole and as expected, or not at all."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import requests
from requests.adapters import HTTPAdapter, Retry

from fp8build.util.errors import FETCH_FIRST, Failed, Unavailable
from fp8build.util.files import atomic_path, sha256

_SECONDS = 120


class Locked(Protocol):
    @property
    def filename(self) -> str: ...

    @property
    def sha256(self) -> str: ...


def lacking(files: Iterable[Locked], folder: Path, *, offline: bool) -> set[str]:
    """The names of those that are not in `folder`. The others must have their checksums."""
    files = list(files)
    missing = [file.filename for file in files if not (folder / file.filename).exists()]
    if missing and offline:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise Unavailable(f"{folder} lacks {missing[0]}{more}.\n{FETCH_FIRST}")
    for file in files:
        path = folder / file.filename
        if file.filename not in missing and sha256(path) != file.sha256:
            raise Failed(
                f"{path} does not have the checksum in its lock, {file.sha256}.\n"
                "Delete the file, and fetch it again."
            )
    return set(missing)


def download(session: requests.Session, address: str, path: Path, checksum: str | None) -> None:
    retries = Retry(3, backoff_factor=1, status_forcelist=(429, 500, 502, 503, 504))
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retries))
    hashed, headers = hashlib.sha256(), {"Accept-Encoding": "identity"}
    try:
        with (
            session.get(address, headers=headers, stream=True, timeout=_SECONDS) as answer,
            atomic_path(path) as partial,
            partial.open("wb") as file,
        ):
            if answer.status_code != 200:
                raise _download_error(path, f"the server answers {answer.status_code}")
            for block in answer.iter_content(2**20):
                file.write(block)
                hashed.update(block)
            if checksum not in (None, hashed.hexdigest()):
                raise Failed(
                    f"The server's {path.name} does not have the checksum in its lock, "
                    f"{checksum}.\nCheck the index or mirror."
                )
    except requests.RequestException as error:  # its text may hold a password
        raise _download_error(path, type(error).__name__) from None


def _download_error(path: Path, cause: str) -> Unavailable:
    advice = f"Try again, or put it into {path.parent}."
    return Unavailable(f"{path.name} cannot be downloaded: {cause}.\n{advice}")
