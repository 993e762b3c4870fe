"""Recognises secrets among variables and in shell commands."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import unquote

_PASSWORD_NAME = re.compile(r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|(^|_)(PASS|PW)($|_)|_PWD$")
_TOKEN_NAME = re.compile(r"TOKEN(?!IZ|S)|JWT|(^|_)(KEY|APIKEY|PAT|AUTH)(_\d+)?$")
# As in a list of options, a query, a connection string or a header.
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]+)(?:=|: )['\"]?([^\s&,;'\"$][^\s&,;'\"]*)")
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


def _named(env: Mapping[str, str], names: re.Pattern[str]) -> Iterator[tuple[str, bool]]:
    """Yield each value, or part of one, that has such a name, and whether it is a whole value."""
    for variable, text in env.items():
        for name, value in [(variable, text), *_ASSIGNMENT.findall(text)]:
            is_path = value.startswith(("/", "~/", "./")) and not _has_random_word(value)
            if names.search(name.upper().replace("-", "_")) and len(value) >= 6 and not is_path:
                yield value, value == text


def passwords_in(env: Mapping[str, str]) -> set[str]:
    """Return the secrets that a person may have chosen, so that a checksum would give them away."""
    found = {value for value, _ in _named(env, _PASSWORD_NAME)}
    for password in (word for value in env.values() for word in _PASSWORD_IN_URL.findall(value)):
        found |= {password, unquote(password)}
    return {secret for secret in found if len(secret) >= 4 and not re.match(r"\$[{(]", secret)}


def credentials_in(env: Mapping[str, str]) -> set[str]:
    """Return the passwords, what is named like a token, and what has the form of one."""
    found = passwords_in(env)
    for value, is_whole in _named(env, _TOKEN_NAME):
        if not value.isdigit() and (is_whole or re.search(r"\d", value)):
            found.add(value)
    for hint, form in TOKEN_FORMS:
        for token in (match[0] for value in env.values() for match in form.finditer(value)):
            word = re.split(r"[\s'\"]", token)[-1] if hint == "uthorization" else token
            if len(word) >= 8 and "$" not in word:  # the user in ssh://git@host is no secret
                found.add(word)
    return found


def is_opaque(name: str, value: str) -> bool:
    """Return whether a value is one word or address with a random part, as no flag or path is."""
    is_word = re.fullmatch(r"\w[\w+/=.~:?&%-]*", value)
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
                pairs = re.findall(r"^([\w-]+)=(.+)", word, re.DOTALL)
                if before in ("-u", "--user") and ":" in word:
                    pairs.append(("PASSWORD", word.partition(":")[2]))
                elif before.startswith("--") and "=" not in before and not word.startswith("-"):
                    pairs.append((before, word))
                elif is_opaque("WORD", word):
                    pairs.append(("WORD", word))
                for name, value in pairs:
                    if not re.fullmatch(r"\$\{?[A-Z_]\w*\}?", value):
                        yield {name.strip("-").replace("-", "_"): value}
                before = word
