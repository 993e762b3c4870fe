"""Removes secrets from text: those in the environment, and whatever looks like a token."""

from __future__ import annotations

import base64
import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, unquote

MASK = "***"
_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|JWT|(^|_)(KEY|APIKEY|PASS|PAT)($|_)"
)
_HARMLESS_NAME = re.compile(
    r"(_|EB|LMOD_|LC_|SLURM|SBATCH_|FP8BUILD_|GITHUB_|CONDA_|XDG_).*|.*(PATH|MODULES|VERSION|_SHA|TERM)"
    r"|HOST(NAME)?|USER|LOGNAME|LANG(UAGE)?|SHELL|TZ"
)
_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*KEY-----|\Z)"
# Each pattern comes with a substring that it needs, since searching for that is far faster.
_PATTERNS = [
    (hint, re.compile(pattern))
    for hint, pattern in [
        ("://", r"(?<=://)[^/\s]+(?=@)"),
        ("gh", r"\bgh[pousr]_\w{20,}"),
        ("github_pat_", r"github_pat_\w{20,}"),
        ("glpat-", r"glpat-[\w-]{16,}"),
        ("hf_", r"\bhf_[A-Za-z0-9]{30,}"),
        ("pypi-", r"\bpypi-[\w-]{50,}"),
        ("xox", r"\bxox[a-z]-[\w-]{16,}"),
        ("IA", r"\bA[KS]IA[A-Z0-9]{16}\b"),
        ("eyJ", r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"),
        ("uthorization", r"(?<=uthorization)['\"]?[:=] *['\"]?(?:\w+ +)?[\w+/=.~-]{8,}"),
        ("PRIVATE KEY", _PRIVATE_KEY),
    ]
]
_masked: list[str] = []


@contextlib.contextmanager
def masking(secret: str) -> Iterator[None]:
    """Within the block, make every Scrubber also remove `secret`."""
    _masked.append(secret)
    try:
        yield
    finally:
        _masked.remove(secret)


def secrets_in(env: Mapping[str, str]) -> set[str]:
    """Return the values that have a secret's name or look random, and passwords in URLs."""
    found = set()
    for name, value in env.items():
        for password in re.findall(r"(?:^(?![\w+]+://)|://)[^/\s:@]*:([^\s]+)@[\w.\[-]+", value):
            found |= {password, unquote(password)}
        is_path = value.startswith(("/", "~/", "./")) and os.path.lexists(os.path.dirname(value))
        random = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[^\s]{12,}|[A-Za-z_-]{24,}", value)
        by_name = _SECRET_NAME.search(name.upper()) and len(value) >= 6
        by_value = random and "://" not in value and not _HARMLESS_NAME.fullmatch(name)
        if (by_name or by_value) and not is_path:
            found.add(value)
    return {secret for secret in found if len(secret) >= 4}


def secrets_in_shell(lines: Iterable[str]) -> set[str]:
    """Return the secrets that shell lines assign literally to variables."""
    found = set()
    for line in lines:
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        with contextlib.suppress(ValueError):  # an open quote
            for word in lexer:
                if match := re.fullmatch(r"(\w+)=(.+)", word):
                    found |= secrets_in({match[1]: match[2]})
    return found


class Scrubber:
    def __init__(self, more: Iterable[str] = ()) -> None:
        secrets = {*secrets_in(os.environ), *filter(None, _masked), *more}
        encoded = (base64.b64encode(os.fsencode(secret)).decode().rstrip("=") for secret in secrets)
        forms = {*secrets, *encoded, *(quote(os.fsencode(secret), safe="") for secret in secrets)}
        self._literals = sorted(forms, key=len, reverse=True)
        self._seen: dict[str, str] = {}

    def text(self, text: str) -> str:
        if text not in self._seen:
            clean = text
            for secret in self._literals:
                clean = clean.replace(secret, MASK)
            for hint, pattern in _PATTERNS:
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
