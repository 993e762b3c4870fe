"""The environment of an entry's builds and tests, split into what may be stored and what not."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping

from fp8build.matrix.schema import PackageTable
from fp8build.util.records import fingerprint
from fp8build.util.secrets import (
    assignments_in,
    credentials_in,
    is_opaque,
    passwords_in,
    secrets_in,
)


class Environment:
    """The variables of `env` and `secrets`, and the commands that run with them."""

    def __init__(self, package: PackageTable, own: Mapping[str, str]) -> None:
        """Make the environment of an entry whose own variables are `own`."""
        self._given = given = {**package.env, **own}
        self._commands = [*package.sanity, package.bench or "", shlex.join(package.tests)]
        self._private = {
            name: value
            for name, value in given.items()
            if name in package.secrets or credentials_in({name: value}) or is_opaque(name, value)
        }
        # One that is secret only by its name or look may be a setting, so a change must rebuild.
        self.checksums = {
            name: _checksum(value, passwords_in({name: value}))[:8]
            for name, value in self._private.items()
            if name not in package.secrets
        }
        self.public = {name: value for name, value in given.items() if name not in self._private}
        self.from_caller = [name for name in package.secrets if name not in given]
        self.secret_names = [*self._private, *self.from_caller]
        self.sanity = [
            self._stored(f"SANITY_{n}", line) for n, line in enumerate(package.sanity, 1)
        ]
        self.bench = package.bench and self._stored("BENCH", package.bench)
        found = set().union(*map(credentials_in, assignments_in([shlex.join(package.tests)])))
        numbered = enumerate(sorted(found, key=lambda secret: (-len(secret), secret)), start=1)
        self._in_arguments = {f"FP8BUILD_ARGUMENT_{n}": secret for n, secret in numbered}
        self._private.update(self._in_arguments)

    def concealed(self, argument: str) -> str:
        """Return an argument of pytest with the name of a variable in place of each secret."""
        for name, secret in self._in_arguments.items():
            argument = argument.replace(secret, f"${{{name}}}")
        return argument

    def _stored(self, key: str, command: str) -> str:
        """Return the command, or if it contains a secret, one that runs it from a variable."""
        known = (value in command for value in self._private.values() if len(value) >= 6)
        if not any(known) and not any(map(credentials_in, assignments_in([command]))):
            return command
        name = f"FP8BUILD_{key}"
        self._private[name] = command
        return f'eval "${{{name}:?Export this command, which contains a secret.}}"'

    @property
    def secrets(self) -> dict[str, str]:
        """The variables that travel by the environment alone."""
        named = {name: os.environ[name] for name in self.from_caller if name in os.environ}
        return {**named, **self._private}

    @property
    def masked_in_logs(self) -> set[str]:
        variables = {
            name: value for name, value in self.secrets.items() if name in self.secret_names
        }
        values = {value for value in variables.values() if len(value) >= 4}
        return values | credentials_in(variables) | secrets_in_shell(self._commands)

    @property
    def masked_in_reports(self) -> set[str]:
        return self.masked_in_logs | secrets_in(self._given)


def secrets_in_shell(lines: Iterable[str]) -> set[str]:
    """Return the credentials and the random words that shell lines contain."""
    found: set[str] = set()
    for env in assignments_in(lines):
        found |= credentials_in(env) | {value for n, value in env.items() if is_opaque(n, value)}
    return found


def line_checksum(line: str) -> str:
    """Return a checksum of a shell line, from which no password in it can be guessed."""
    return _checksum(line, set().union(*map(passwords_in, assignments_in([line]))))


def _checksum(text: str, passwords: set[str]) -> str:
    for password in sorted(passwords):
        text = text.replace(password, "")
    return fingerprint(text)
