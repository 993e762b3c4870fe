"""Splits code into tokens and the gaps between them, so that formatting can be ignored."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

# A comment's words are tokens and its markers are gaps, since formatters rewrap comments. A
# "comma" is one that Python allows before a closing bracket.
Kind = Literal["code", "comma", "line", "block"]


class Token(NamedTuple):
    kind: Kind
    key: str
    start: int
    end: int


@dataclass(frozen=True)
class Language:
    line_comment: str = ""
    blocks: tuple[tuple[str, str], ...] = ()  # the marks round a block comment or a docstring
    strings: bool = True


PYTHON = Language("#", (('"""', '"""'), ("'''", "'''")))
_LANGUAGES = {
    PYTHON: ".py .pyi .bzl .eb",
    Language("//", (("/*", "*/"),)): ".c .cc .cpp .cxx .cu .cuh .h .hh .hpp .inl .hip .mm .metal",
    Language("#"): ".cmake .sh .toml .yaml .yml .cfg",
}
_GAP = re.compile(r"(?:\s|\\\r?\n)+")
_STRING = re.compile(r"""  "(?:[^"\\\n]|\\.)*"  |  '(?:[^'\\\n]|\\.)*'  """, re.VERBOSE | re.DOTALL)
_CODE = re.compile(r"\w+|\+\+|--|&&|\|\||::|->|<<|[-+*/%&|^=!<]=|.", re.DOTALL)


def language_of(path: str) -> Language:
    name = PurePosixPath(path.removesuffix(".in").replace("CMakeLists.txt", "lists.cmake"))
    known = (language for language, ends in _LANGUAGES.items() if name.suffix in ends.split())
    return next(known, Language(strings=False))


class Code:
    """A file, or a piece of one that may start inside a block that `inside` closes."""

    def __init__(self, text: str, language: Language, inside: str = "") -> None:
        self.text = text
        self.language = language
        self.tokens = list(self._scan(inside))
        code = [i for i, token in enumerate(self.tokens) if token.kind == "code"]
        for i, following in zip(code, [*(self.tokens[i].key for i in code[1:]), ")"]):
            if language is PYTHON and self.tokens[i].key == "," and following in ")]}":
                self.tokens[i] = self.tokens[i]._replace(kind="comma")
        self.keys = [f"{token.kind} {token.key}" for token in self.tokens]

    def _scan(self, closer: str) -> Iterator[Token]:
        text, language, at = self.text, self.language, 0
        while at < len(text):
            if closer:
                escaped = r"\\.|" if language is PYTHON else ""
                rest = re.compile(rf"(?:{escaped}(?!{re.escape(closer)}).)*", re.DOTALL)
                end = rest.match(text, at).end()  # type: ignore[union-attr]
                yield from self._words("block", at, end, "*")
                at, closer = end + len(closer), ""
            elif gap := _GAP.match(text, at):
                at = gap.end()
            elif block := next((b for b in language.blocks if text.startswith(b[0], at)), None):
                at, closer = at + len(block[0]), block[1]
            elif language.line_comment and text.startswith(language.line_comment, at):
                end = text.find("\n", at) % (len(text) + 1)
                yield from self._words("line", at + len(language.line_comment), end, "/#")
                at = end
            else:
                match = (language.strings and _STRING.match(text, at)) or _CODE.match(text, at)
                assert match
                key = match[0]
                if language is PYTHON and len(key) > 1 and key[0] == "'":
                    key = f'"{key[1:-1]}"'
                yield Token("code", key, at, match.end())
                at = match.end()

    def _words(self, kind: Kind, start: int, end: int, decoration: str) -> Iterator[Token]:
        for word in re.compile(r"\S+").finditer(self.text, start, end):
            if word[0].strip(decoration):
                yield Token(kind, word[0], *word.span())

    def gap(self, index: int) -> str:
        """Return the text before this token. One past the last gives the end of the text."""
        start = self.tokens[index - 1].end if index else 0
        return self.text[start : self.tokens[index].start if index < len(self.tokens) else None]

    def spelling(self, index: int) -> str:
        return self.text[self.tokens[index].start : self.tokens[index].end]

    def line(self, index: int) -> int:
        return self.text.count("\n", 0, self.tokens[index].start) + 1

    def indent(self, index: int) -> str | None:
        """Return the indentation of a token that starts its line, or else None."""
        gap = self.gap(index)
        last = gap.rpartition("\n")[2]
        return last[: len(last) - len(last.lstrip())] if "\n" in gap or not index else None

    def places(self, piece: Code) -> list[dict[int, int]]:
        """Find `piece`. Each match maps the indices of its tokens to indices in this code.

        Comments and trailing commas may differ only if there is no exact match.
        """
        size = len(piece.keys)
        exact = [dict(enumerate(range(at, at + size))) for at in _find(piece.keys, self.keys)]
        if exact:
            return exact
        own = [i for i, token in enumerate(self.tokens) if token.kind == "code"]
        its = [i for i, token in enumerate(piece.tokens) if token.kind == "code"]
        starts = _find([piece.keys[i] for i in its], [self.keys[i] for i in own])
        return [self._with_comments(piece, dict(zip(its, own[at:]))) for at in starts]

    def _with_comments(self, piece: Code, code: dict[int, int]) -> dict[int, int]:
        first, last = min(code.values()), max(code.values())
        while first and self.tokens[first - 1].kind != "code":
            first -= 1
        while last + 1 < len(self.tokens) and self.tokens[last + 1].kind != "code":
            last += 1
        posts = [(-1, first - 1), *code.items(), (len(piece.keys), last + 1)]
        found = dict(code)
        for (i, k), (next_i, next_k) in zip(posts, posts[1:]):
            between = pairs(piece.keys[i + 1 : next_i], self.keys[k + 1 : next_k])
            found.update({i + 1 + a: k + 1 + b for a, b in between.items()})
        return dict(sorted(found.items()))


def pairs(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """Map the index of each unchanged item of `old` to its index in `new`."""
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return {a + i: b + i for a, b, size in blocks for i in range(size)}


def _find(part: list[str], whole: list[str]) -> list[int]:
    starts = (at for at, key in enumerate(whole) if part and key == part[0])
    return [at for at in starts if whole[at : at + len(part)] == part]


def tokenizations(texts: Sequence[str], language: Language) -> Iterator[list[Code]]:
    """Tokenize the texts once for each start: in code, or in a block comment or docstring."""
    for inside in ("", *(closer for _, closer in language.blocks)):
        yield [Code(text, language, inside) for text in texts]


def contains(whole: Code, text: str) -> bool:
    return any(whole.places(piece) for (piece,) in tokenizations([text], whole.language))
