"""Removes secrets from text and from logs."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from fp8build.util.secrets import TOKEN_FORMS, secrets_in

MASK = "***"
_BLOCK = 2**20
_masked: list[str] = []


@contextlib.contextmanager
def masking(secret: str) -> Iterator[None]:
    """Within the block, make every Scrubber also remove `secret`."""
    _masked.append(secret)
    try:
        yield
    finally:
        _masked.remove(secret)


def _forms(secrets: Iterable[str]) -> list[str]:
    """Return the ways in which programs print the secrets, the longest first."""
    forms = set()
    for secret in filter(None, secrets):
        data = os.fsencode(secret)
        forms |= {secret, base64.b64encode(data).decode().rstrip("="), quote(data, safe="")}
        forms |= {json.dumps(secret)[1:-1], repr(secret)[1:-1]}
    return sorted(forms, key=len, reverse=True)


class Scrubber:
    """Masks the given secrets, those of the environment, and whatever looks like a token."""

    def __init__(self, more: Iterable[str] = ()) -> None:
        self._literals = _forms({*secrets_in(os.environ), *_masked, *more})
        self._seen: dict[str, str] = {}

    def text(self, text: str) -> str:
        if text not in self._seen:
            clean = text
            for secret in self._literals:
                clean = clean.replace(secret, MASK)
            for hint, pattern in TOKEN_FORMS:
                clean = pattern.sub(MASK, clean) if hint in clean else clean
            self._seen[text] = self._mask_abbreviated(clean) if "..." in clean else clean
        return self._seen[text]

    def _mask_abbreviated(self, text: str) -> str:
        """Mask what is left of a secret that pytest has shortened to "start...end"."""

        def mask(match: re.Match[str]) -> str:
            ends = match[1][-6:], match[2][:6]
            cut = any(len(end) == 6 and end in secret for end in ends for secret in self._literals)
            return MASK if cut else match[0]

        return re.sub(r"(?<![^\s'\"])([^\s'\"]*?)\.\.\.([^\s'\"]*)", mask, text)


@contextlib.contextmanager
def private_logs(folder: Path, secrets: Collection[str]) -> Iterator[None]:
    """Close the folder to other users during the block, and open it once its logs are masked."""
    if not secrets:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    mode = folder.stat().st_mode
    folder.chmod(mode & ~0o077)
    try:
        yield
    finally:
        mask_files(folder.glob("*"), secrets)
        folder.chmod(mode)


def mask_files(paths: Iterable[Path], secrets: Collection[str]) -> None:
    """Overwrite each secret with as many asterisks, so that a writer can go on appending."""
    forms = [os.fsencode(form) for form in _forms(secrets)]
    pattern = re.compile(b"|".join(map(re.escape, forms)))
    for path in (path for path in paths if forms and path.is_file() and not path.is_symlink()):
        mode = path.stat().st_mode
        path.chmod(mode | 0o200)  # EasyBuild can make an installation read-only
        with path.open("r+b", buffering=0) as file:
            for start in range(0, path.stat().st_size, _BLOCK):
                block = os.pread(file.fileno(), _BLOCK + len(forms[0]), start)
                for match in pattern.finditer(block):
                    os.pwrite(file.fileno(), b"*" * len(match[0]), start + match.start())
        path.chmod(mode)
