"""Reads a patch file as leniently as GNU patch does, and keeps every line of it.

Patches are edited by hand, so hunks have wrong counts and blank context lines lose their space.
unidiff 1.0.1 refuses 2 of upstream's 297 PyTorch patches, which EasyBuild applies.
"""

from __future__ import annotations

import codecs
import functools
import hashlib
import lzma
import os
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fp8build.util.errors import BadInput
from fp8build.util.files import open_unpacked, read_bytes, read_stream

MAX_BYTES = 16 * 2**20  # packed or unpacked
_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_GIT_DETAIL = re.compile(r"(index|(old|new|deleted file|new file) mode|(dis)?similarity index) ")
_QUOTED = r'"(?:[^"\\]|\\.)*"'


def decode(content: bytes) -> str:
    """Decode text of any encoding, so that `encode` gives the same bytes back."""
    return content.decode(errors="surrogateescape")


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def lines_of(text: str) -> list[str]:
    """Split into lines at "\\n" only. str.splitlines also splits at form feeds and lone CRs."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


@dataclass
class Hunk:
    number: int
    line: int  # in the old file
    lines: list[str] = field(default_factory=list)  # each starts with " ", "-" or "+"
    is_complete: bool = True  # it has as many lines as its header says

    def text(self, signs: str) -> str:
        return "".join(line[1:] for line in self.lines if line[0] in signs)

    @property
    def old(self) -> str:
        return self.text(" -")

    @property
    def new(self) -> str:
        return self.text(" +")


@dataclass
class Section:
    """The changes to one file. A name is None where the file does not exist."""

    before: str  # the text between the last section and this one
    head: list[str] = field(default_factory=list)
    old: str | None = None
    new: str | None = None
    git: bool = False
    moves: bool = False  # git renames or copies the file
    unified: bool = True
    hunks: list[Hunk] = field(default_factory=list)
    body: list[str] = field(default_factory=list)  # the hunks as they were written

    @property
    def names(self) -> list[str]:
        return [name for name in (self.new, self.old) if name]

    @property
    def creates(self) -> bool:
        """Whether it creates the file. `diff -N` names absent files, so the hunk must tell."""
        return self.old is None or [hunk.line for hunk in self.hunks if not hunk.old] == [0]

    @property
    def deletes(self) -> bool:
        return self.new is None or bool(self.body and re.search(r" \+0,0 @@", self.body[0]))


@dataclass(frozen=True, eq=False)
class Patch:
    path: Path
    stored: bytes  # as on disk
    content: bytes  # unpacked
    sections: tuple[Section, ...]
    after: str

    @property
    def name(self) -> str:
        return self.path.name

    @functools.cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.stored).hexdigest()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for section in self.sections for name in section.names))

    def paths(self, level: int) -> list[str]:
        return list(dict.fromkeys(filter(None, (strip(name, level) for name in self.names))))


class RecipePatch(NamedTuple):
    """A patch with its level, as an easyconfig lists it."""

    patch: Patch
    level: int


def strip(name: str, level: int) -> str | None:
    """Return the path that `patch -pLEVEL` makes of `name`, or None if it leaves the source."""
    parts = re.split("/+", name)[level:]
    inside = parts and parts[0] and ".." not in parts and "\0" not in name
    return os.path.normpath("/".join(parts)) if inside else None


def read_patch(path: Path) -> Patch:
    try:
        stored = read_bytes(path, MAX_BYTES)
        with open_unpacked(path) as stream:
            content = read_stream(stream, MAX_BYTES, f"{path}, once unpacked,")
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"{path}: {cause}.\nName a patch file.") from None
    return parse_patch(path, content, stored)


def read_for_recipe(path: Path) -> Patch:
    """Read a patch whose name EasyBuild can use: it needs this suffix, and is not quoted."""
    if not re.fullmatch(r"\w[\w.+-]*\.patch(\.gz|\.bz2|\.xz)?", path.name, re.ASCII):
        advice = "Use letters, digits, '_', '.', '+' and '-', and end it with .patch."
        raise BadInput(f"EasyBuild cannot use the name {path.name!r}.\n{advice}")
    return read_patch(path)


def parse_patch(path: Path, content: bytes, stored: bytes | None = None) -> Patch:
    sections, after = _Reader(lines_of(decode(content))).read()
    if not sections:
        utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        advice = "Save it as UTF-8." if utf16 else "Make one with git diff or diff -ruN."
        raise BadInput(f"{path}: there is no diff in it.\n{advice}")
    return Patch(path, stored or content, content, tuple(sections), after)


def _name(text: str) -> str | None:
    """Return the file name in the text after "--- ", which may end with a date."""
    text = text.rstrip("\r\n")
    if quoted := re.match(_QUOTED, text):
        raw = encode(quoted[0][1:-1]).decode("unicode_escape", errors="replace")
        return decode(raw.encode("latin-1", errors="replace"))
    name = text.partition("\t")[0].strip() if "\t" in text else (text.split() or [""])[0]
    return None if name in ("/dev/null", "") else name


def _git_names(line: str) -> tuple[str | None, str | None]:
    text = line.removeprefix("diff --git ").rstrip("\r\n")
    names = re.findall(rf"{_QUOTED}|\S+", text)
    if len(names) == 2:
        return _name(names[0]), _name(names[1])
    old, separator, new = text.partition(" b/")
    return (old, f"b/{new}") if separator else (text[: len(text) // 2], text[len(text) // 2 + 1 :])


class _Reader:
    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self._at = 0

    def _peek(self, ahead: int = 0) -> str:
        return "".join(self._lines[self._at + ahead : self._at + ahead + 1])

    def _take(self) -> str:
        self._at += 1
        return self._lines[self._at - 1]

    def _starts(self, *prefixes: str) -> bool:
        return all(self._peek(ahead).startswith(text) for ahead, text in enumerate(prefixes))

    def read(self) -> tuple[list[Section], str]:
        sections: list[Section] = []
        text: list[str] = []
        while self._peek():
            unified, context = self._starts("--- ", "+++ "), self._starts("*** ", "--- ", "****")
            if unified or context or self._starts("diff --git "):
                sections.append(self._section("".join(text)))
                text = []
            else:
                text.append(self._take())
        return sections, "".join(text)

    def _section(self, before: str) -> Section:
        section = Section(before, git=self._starts("diff --git "))
        if section.git:
            section.old, section.new = _git_names(self._peek())
            section.head.append(self._take())
            while _GIT_DETAIL.match(line := self._peek()) or line.startswith(("rename ", "copy ")):
                section.head.append(self._take())
                section.moves |= line.startswith(("rename ", "copy "))
                section.old = None if line.startswith("new file") else section.old
                section.new = None if line.startswith("deleted file") else section.new
        section.unified = not self._starts("*** ", "--- ", "****")
        if self._starts("--- ", "+++ ") or not section.unified:
            section.head += [self._take(), self._take()]
            section.old, section.new = (_name(line[4:]) for line in section.head[-2:])
        while match := _HUNK.match(self._peek()):
            start = self._at
            section.hunks.append(self._hunk(len(section.hunks) + 1, match))
            section.body += self._lines[start : self._at]
        return section

    def _hunk(self, number: int, match: re.Match[str]) -> Hunk:
        hunk = Hunk(number, int(match[1]))
        old, new = (int(count or 1) for count in (match[2], match[4]))
        crlf = self._take().endswith("\r\n")  # of the patch file, whatever the source has
        while (line := self._peek()) and (old > 0 or new > 0 or line[0] == "\\"):
            if line[0] not in " -+\\\t\r\n":
                break
            self._take()
            line = line.removesuffix("\n").removesuffix("\r" * crlf) + "\n"
            if line[0] == "\\":
                hunk.lines[-1:] = [last[:-1] for last in hunk.lines[-1:]]
                continue
            hunk.lines.append(line if line[0] in " -+" else f" {line}")
            old, new = old - (line[0] != "+"), new - (line[0] != "-")
        hunk.is_complete = old == new and 0 <= old <= 3  # blank lines at the end are easily lost
        return hunk
