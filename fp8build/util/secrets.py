"""Recognises secrets among variables and in shell commands."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import unquote

_SECRET_NAME = re.compile(
    r"TOKEN(?!IZ|S)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|JWT|(^|_)(KEY|APIKEY|PASS|PAT|PW|AUTH)($|_)"
)
_HARMLESS_NAME = re.compile(
    r"(_|EB|LMOD_|LC_|SLURM|SBATCH_|FP8BUILD_|GITHUB_|CONDA_|XDG_).*|.*(PATH|MODULES|VERSION|_SHA|TERM)"
    r"|HOST(NAME)?|USER|LOGNAME|LANG(UAGE)?|SHELL|TZ"
)
_PASSWORD_IN_URL = re.compile(r"(?:^(?![\w+]+://)|://)[^/\s:@]*:([^\s]+)@[\w.\[-]+")
_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*KEY-----|\Z)"
# Each pattern comes with a substring that it needs, since searching for that is far faster.
TOKEN_FORMS = [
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


def credentials_in(env: Mapping[str, str]) -> set[str]:
    """Return the values that have a secret's name, and the passwords and tokens in any value."""
    found = set()
    for name, value in env.items():
        for password in _PASSWORD_IN_URL.findall(value):
            found |= {password, unquote(password)}
        for token in (match[0] for _, form in TOKEN_FORMS for match in form.finditer(value)):
            # The user in ssh://git@host is no secret, and a header's scheme is none.
            found.update(re.split(r"[\s'\"]", token)[-1:] if len(token) >= 8 else ())
        is_path = value.startswith(("/", "~/", "./")) and not _has_random_word(value)
        if _SECRET_NAME.search(name.upper()) and len(value) >= 6 and not is_path:
            found.add(value)
    return {secret for secret in found if len(secret) >= 4 and not secret.startswith(("$", "KEY-"))}


def is_opaque(name: str, value: str) -> bool:
    """Return whether a value is one random word, as no flag, path or version is."""
    is_word = re.fullmatch(r"\w[\w+/=.~:-]*", value) and "://" not in value
    return bool(is_word and _has_random_word(value) and not _HARMLESS_NAME.fullmatch(name))


def _has_random_word(text: str) -> bool:
    words = re.findall(r"[A-Za-z0-9]{12,}", text)
    return any(len(re.findall(r"\d[A-Za-z]", word)) > 1 for word in words)


def secrets_in(env: Mapping[str, str]) -> set[str]:
    """Return the credentials, and any other value that might be one. A report hides them all."""
    found = credentials_in(env)
    for name, value in env.items():
        is_path = value.startswith(("/", "~/", "./")) and os.path.lexists(os.path.dirname(value))
        random = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[^\s]{12,}|[A-Za-z_-]{24,}", value)
        if random and "://" not in value and not _HARMLESS_NAME.fullmatch(name) and not is_path:
            found.add(value)
    return found


def assignments_in(lines: Iterable[str]) -> Iterator[dict[str, str]]:
    """Yield what shell lines give literally to a variable or an option, each as an environment.

    Each line is yielded too, under a name that makes it a secret only for a token in it.
    """
    for line in lines:
        yield {"_": line}
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split, before = True, ""
        with contextlib.suppress(ValueError):  # an open quote
            for word in lexer:
                pairs = re.findall(r"(?<![\w-])(?=([\w-]+)=([^,]+))", word[:4096])
                pairs += re.findall(r"^([\w-]+)=(.+)", word, re.DOTALL)
                if before in ("-u", "--user") and ":" in word:
                    pairs.append(("PASSWORD", word.partition(":")[2]))
                elif before.startswith("--") and "=" not in before and not word.startswith("-"):
                    pairs.append((before, word))
                elif is_opaque("WORD", word):
                    pairs.append(("WORD", word))
                for name, value in pairs:
                    yield {name.strip("-").replace("-", "_"): value}
                before = word
