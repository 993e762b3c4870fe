"""Reads single files of a PyTorch release over HTTP: a megabyte instead of a gigabyte."""

from __future__ import annotations

import functools
import os
import platform
import re
import zipfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import requests

from fp8build.patches.snapshot import Snapshot, of_members, of_tree
from fp8build.sources.archive import zip_members
from fp8build.sources.download import Index
from fp8build.sources.tree import MAX_CONTENT, File
from fp8build.util.errors import Unavailable
from fp8build.util.files import BLOCK, TooLarge

REPOSITORY_VARIABLE = "FP8BUILD_PYTORCH_FILES"
_REPOSITORY = "https://raw.githubusercontent.com/pytorch/pytorch/v{version}/{path}"
_SECONDS = 30


class TorchIndex(Index):
    @functools.cached_property
    def _wheels(self) -> dict[str, str]:
        own = rf"torch-([^-]+)-.*linux.*{platform.machine()}\.whl"
        files = self.files("torch").items()
        return {match[1]: url for name, url in files if (match := re.fullmatch(own, name))}

    def read_wheel(self, release: str, paths: Collection[str]) -> Snapshot:
        import remotezip

        if release not in self._wheels:
            raise Unavailable("pip's index has no such wheel")
        try:
            with (
                self.session() as session,
                remotezip.RemoteZip(self._wheels[release], session=session, timeout=_SECONDS) as z,
            ):
                return of_members(zip_members(z, Path(f"torch-{release}")), paths, release)
        except (OSError, remotezip.RemoteZipError, zipfile.BadZipFile) as error:
            kind = type(error).__name__  # its text may contain the index's password
            raise Unavailable(f"its wheel cannot be read in parts ({kind})") from None


def _body(response: requests.Response, what: str) -> bytes:
    content = bytearray()
    for block in response.iter_content(BLOCK):
        content += block
        if len(content) > MAX_CONTENT:
            raise TooLarge(what, MAX_CONTENT, f"Check {REPOSITORY_VARIABLE}.")
    return bytes(content)


def read_repository(release: str, paths: Collection[str]) -> Snapshot:
    template = os.environ.get(REPOSITORY_VARIABLE) or _REPOSITORY
    files = {}
    with requests.Session() as session:
        for path in ("version.txt", *paths):
            address = template.replace("{version}", release).replace("{path}", quote(path))
            try:
                with session.get(address, timeout=_SECONDS, stream=True) as response:
                    content = _body(response, f"{path} of PyTorch {release}")
            except OSError as error:
                kind = type(error).__name__
                raise Unavailable(f"PyTorch's repository cannot be reached ({kind})") from None
            if response.status_code == 200:
                files[path] = File(content, False)
            elif response.status_code != 404 or not files:  # version.txt shows that the tag exists
                raise Unavailable(f"PyTorch's repository answers {response.status_code}")
    absent = [path.split("/") for path in paths if path not in files]
    submodules = {"/".join(parts[:2]) for parts in absent if parts[0] == "third_party"}
    return replace(of_tree(files), empty_submodules=submodules)
