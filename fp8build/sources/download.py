"""Downloads files atomically and verifies their checksums, and lists those on pip's index."""

from __future__ import annotations

import ast
import functools
import hashlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import requests
from requests.adapters import HTTPAdapter, Retry

from fp8build.util.errors import FETCH_FIRST, Failed, Unavailable
from fp8build.util.files import atomic_path, sha256
from fp8build.util.process import capture

_SECONDS, _INDEX_SECONDS = 120, 30


class Locked(Protocol):
    @property
    def filename(self) -> str: ...

    @property
    def sha256(self) -> str: ...


def lacking(files: Iterable[Locked], folder: Path, *, offline: bool) -> set[str]:
    """Return the names of the files that are not in `folder`, and verify the others."""
    files = list(files)
    missing = [file.filename for file in files if not (folder / file.filename).exists()]
    if missing and offline:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise Unavailable(f"{folder} lacks {missing[0]}{more}.\n{FETCH_FIRST}")
    for file in files:
        path = folder / file.filename
        if file.filename not in missing and sha256(path) != file.sha256:
            cause = f"{path} does not have the checksum in its lock, {file.sha256}."
            raise Failed(f"{cause}\nDelete the file, and fetch it again.")
    return set(missing)


def download(session: requests.Session, address: str, path: Path, checksum: str | None) -> None:
    retries = Retry(3, backoff_factor=1, status_forcelist=(429, 500, 502, 503, 504))
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retries))
    hashed, headers = hashlib.sha256(), {"Accept-Encoding": "identity"}
    try:
        with (
            session.get(address, headers=headers, stream=True, timeout=_SECONDS) as response,
            atomic_path(path) as partial,
            partial.open("wb") as file,
        ):
            if response.status_code != 200:
                raise _download_error(path, f"the server answers {response.status_code}")
            for block in response.iter_content(2**20):
                file.write(block)
                hashed.update(block)
            if checksum not in (None, hashed.hexdigest()):
                cause = f"The server's {path.name} does not have the checksum in its lock"
                raise Failed(f"{cause}, {checksum}.\nCheck the index or mirror.")
    except requests.RequestException as error:  # its text may hold a password
        raise _download_error(path, type(error).__name__) from None


def _download_error(path: Path, cause: str) -> Unavailable:
    advice = f"Try again, or put it into {path.parent}."
    return Unavailable(f"{path.name} cannot be downloaded: {cause}.\n{advice}")


class Index:
    """The package index that pip is configured to use."""

    @functools.cached_property
    def _settings(self) -> dict[str, str]:
        output = capture([sys.executable, "-m", "pip", "config", "list"], env=os.environ).stdout
        pairs = dict(line.partition("=")[::2] for line in output.splitlines() if "=" in line)
        return {
            name.removeprefix(section): ast.literal_eval(value)
            for section in ("global.", "download.", ":env:.")  # the last wins
            for name, value in pairs.items()
            if name.startswith(section)
        }

    def session(self) -> requests.Session:
        session = requests.Session()
        session.verify = self._settings.get("cert", True)
        if proxy := self._settings.get("proxy"):
            session.proxies = {"http": proxy, "https": proxy}
        return session

    def files(self, project: str) -> dict[str, str]:
        """Return the URL of each of the project's files, by file name."""
        import pypi_simple  # slow to import, and seldom needed

        if self._settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            raise Unavailable("pip is set to use no index")
        address = self._settings.get("index-url", pypi_simple.PYPI_SIMPLE_ENDPOINT)
        try:
            with pypi_simple.PyPISimple(address, session=self.session()) as index:
                page = index.get_project_page(project, timeout=_INDEX_SECONDS)
        except (OSError, ValueError, pypi_simple.NoSuchProjectError) as error:
            raise Unavailable(f"pip's index gives no {project} ({type(error).__name__})") from None
        return {file.filename: file.url for file in page.packages}
