"""The ledger: each change to what users get, in a file of its own."""

from __future__ import annotations

import functools
import getpass
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Optional

from pydantic import BaseModel, Field

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.store import switch
from fp8build.store.builds import Installation
from fp8build.util.files import write_atomically
from fp8build.util.records import fingerprint, now, read_record

_PLAIN = "-publish.json"  # ends the name of one that neither takes nor gives back
_POINTER = ".published"  # in a build's folder, after the number of a publication


class Change(BaseModel):
    module: Module
    before: Optional[Installation] = None
    after: Optional[Installation] = None  # the same, if it only ceases to be the default
    revision: Optional[str] = None  # of the source of `after`
    named: Optional[str] = None  # the name that took it back, unless it only went along
    inputs: Optional[str] = None  # then those of `before`, so that a rebuild is known again


class Request(BaseModel):
    """A rollback or withdraw command, which may span several prefixes."""

    id: str
    time: float = Field(default_factory=time.time)
    typed: list[str]
    names: list[str]  # each with its version
    prefixes: list[Path]


class Publication(BaseModel):
    action: Literal["publish", "rollback", "withdraw", "undo"]
    changes: list[Change]
    number: int = 0
    date: str = Field(default_factory=now)
    user: str = Field(default_factory=getpass.getuser)
    run: Optional[str] = None  # that tested it
    request: Optional[Request] = None
    undoes: Optional[int] = None
    given_back: list[Installation] = []  # by a publication, after they were taken back


def folder_of(prefix: Prefix, installed: Installation) -> Path:
    """Return the folder for the history of one build, whoever built it."""
    build = fingerprint([installed.root, installed.built])[:16]
    return prefix.history / "builds" / str(installed.module) / build


class Ledger:
    """Reads only the publications that a question needs, since a site collects thousands."""

    def __init__(self, prefix: Prefix) -> None:
        self._prefix, self._folder = prefix, prefix.history / "publications"
        paths = [*switch.committed_records(prefix).items()]
        paths += ((path.name, path) for path in self._folder.glob("[0-9]*-*.json"))
        self._paths = {int(name.partition("-")[0]): path for name, path in paths}
        self._read = functools.cache(lambda number: read_record(self._paths[number], Publication))
        self.in_force: list[tuple[Change, Publication]] = []  # what was taken back, in order
        self.taken_back: dict[Installation, Publication] = {}
        others = {int(name.partition("-")[0]) for name, _ in paths if not name.endswith(_PLAIN)}
        self._others = list(filter(None, map(self._read, sorted(others))))
        for publication in self._others:
            self._apply(publication)

    def _apply(self, new: Publication) -> None:
        if new.action in ("rollback", "withdraw"):
            self.in_force += [(change, new) for change in new.changes]
        else:
            left = ((change, by) for change, by in self.in_force if by.number != new.undoes)
            self.in_force = [item for item in left if item[0].before not in new.given_back]
        self.taken_back = {change.before: by for change, by in self.in_force if change.before}

    def has_done(self, request: Request) -> bool:
        return any(publication.request == request for publication in self._others)

    def prepare(self, publication: Publication) -> Path:
        """Number the publication, and return the path to which its switch must write it."""
        publication.number = number = max(self._paths, default=0) + 1
        self._apply(publication)
        if publication.action != "publish":
            return self._folder / f"{number:08}-{publication.action}.json"
        for installed in (c.after for c in publication.changes if c.after and c.after != c.before):
            write_atomically(folder_of(self._prefix, installed) / f"{number}{_POINTER}", "")
        return self._folder / f"{number:08}{'-forced.json' if publication.given_back else _PLAIN}"

    def newest_first(self, after: int = 0) -> Iterator[Publication]:
        numbers = sorted((number for number in self._paths if number > after), reverse=True)
        return filter(None, map(self._read, numbers))

    def published_by(self, installed: Installation) -> Publication | None:
        """Return the last publication of the build. A killed one may have left a false pointer."""
        pointers = folder_of(self._prefix, installed).glob(f"*{_POINTER}")
        numbers = sorted(self._paths.keys() & {int(path.stem) for path in pointers}, reverse=True)
        own = (by for by in map(self._read, numbers) if by and by.action == "publish")
        return next((by for by in own if any(c.after == installed for c in by.changes)), None)

    def earlier(self, installed: Installation) -> Iterator[Installation]:
        """Yield the builds that users had before this one and that were good, the latest first."""
        seen = {installed}
        while by := self.published_by(installed):
            before = next(change.before for change in by.changes if change.after == installed)
            withdrawn = (c for c, then in self.in_force if not c.after and then.number < by.number)
            earlier = [change.before for change in withdrawn if change.module == installed.module]
            before = before or next(reversed(earlier), None)
            if before is None or before in seen:
                return
            seen.add(installed := before)
            if before not in self.taken_back:
                yield before

    def bans(self, installed: Installation, inputs: str | None) -> dict[Installation, str]:
        """Return the builds that an admin has named and that are this one or its like, with why."""
        found = {}
        for change, by in self.in_force:
            is_alike = (
                inputs
                and inputs == change.inputs
                and installed.module.is_called(change.named or "")
            )
            if change.named and change.before and (change.before == installed or is_alike):
                done = "rolled back" if by.action == "rollback" else "withdrawn"
                advice = f"Change its source, run fp8build {by.action} --undo, or build --force"
                found[change.before] = f"{change.named} was {done} on {by.date[:10]}. {advice}"
        return found
