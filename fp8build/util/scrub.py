"""Takes secrets out of text: those that this process knows, and whatever has the shape of one."""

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
# Each with a piece of text without which it cannot match, since searching for that is far faster.
_SHAPES = [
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
        (
            "PRIVATE KEY",
            r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*KEY-----|\Z)",
        ),
    ]
]
_masked: list[str] = []


@contextlib.contextmanager
def masking(secret: str) -> Iterator[None]:
    """Within the block, every Scrubber also removes a secret that no variable holds."""
    _masked.append(secret)
    try:
        yield
    finally:
        _masked.remove(secret)


def secrets_in(env: Mapping[str, str]) -> set[str]:
    """By a variable's name, by its looks whatever the name, and inside an address."""
    found = set()
    for name, value in env.items():
        for password in re.findall(r"(?:^(?![\w+]+://)|://)[^/\s:@]*:([^\s]+)@[\w.\[-]+", value):
            found |= {password, unquote(password)}
        is_path = value.startswith(("/", "~/", "./")) and os.path.lexists(os.path.dirname(value))
        random = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[^\s]{12,}|[A-Za-z_-]{24,}", value)
        if (_SECRET_NAME.search(name.upper()) and len(value) >= 6 and not is_path) or (
            random and not (is_path or "://" in value or _HARMLESS_NAME.fullmatch(name))
        ):
            found.add(value)
    return {secret for secret in found if len(secret) >= 4}


def secrets_in_shell(lines: Iterable[str]) -> set[str]:
    """Those that the lines set in so many words."""
    found = set()
    for line in lines:
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        with contextlib.suppress(ValueError):  # an open quote
            for word in words:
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
            for hint, shape in _SHAPES:
                clean = shape.sub(MASK, clean) if hint in clean else clean
            self._seen[text] = self._without_ends(clean) if "..." in clean else clean
        return self._seen[text]

    def _without_ends(self, text: str) -> str:
        """pytest shortens a long value to its two ends."""

        def mask(match: re.Match[str]) -> str:
            ends = match[1][-6:], match[2][:6]
            cut = any(len(end) == 6 and end in secret for end in ends for secret in self._literals)
            return MASK if cut else match[0]

        return re.sub(r"(?<![^\s'\"])([^\s'\"]*?)\.\.\.([^\s'\"]*)", mask, text)
