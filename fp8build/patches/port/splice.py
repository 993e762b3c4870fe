"""Applies one hunk to code that is formatted differently.

Unchanged tokens keep the target's spacing. New ones keep the patch's, indented like the target.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import re
import warnings
from dataclasses import dataclass
from typing import NamedTuple

from fp8build.patches.port.tokens import PYTHON, Code, contains, pairs, tokenizations
from fp8build.sources.diff import Hunk, encode, lines_of


class PortError(Exception):
    """A hunk cannot be ported. The arguments say why."""


class Spliced(NamedTuple):
    text: str
    line: int
    comments_differ: bool


def splice(target: Code, hunk: Hunk) -> Spliced:
    if not hunk.is_complete:
        raise PortError("it has other lines than its head says: the patch is cut short or damaged")
    if is_applied(target, hunk):
        raise PortError("the source already has this change")
    for old, new in tokenizations([hunk.old, hunk.new], target.language):
        places = target.places(old)
        if len(places) > 1:
            lines = [str(target.line(min(place.values()))) for place in places]
            raise PortError(f"it matches {len(lines)} places, at lines {', '.join(lines[:9])}")
        if places:
            text = _Splice(target, old, new, places[0]).text()
            comments = [i for i, token in enumerate(old.tokens) if token.kind in ("line", "block")]
            differ = any(i not in places[0] for i in comments)
            return Spliced(text, target.line(min(places[0].values())), differ)
    if not hunk.old.strip():
        raise PortError("it has no context to find its place by")
    lines = lines_of(hunk.old)[:40]
    prefixes = (("".join(lines[: n + 1]), line) for n, line in enumerate(lines))
    with_code = ((text, line) for text, line in prefixes if _has_code(line, target))
    changed = (line for text, line in with_code if not contains(target, text))
    raise PortError(f"the code itself has changed, at: {next(changed, lines[-1]).strip()}")


def _has_code(text: str, like: Code) -> bool:
    return any(token.kind == "code" for token in Code(text, like.language).tokens)


def is_applied(target: Code, hunk: Hunk) -> bool:
    """Return whether the hunk's new code is there, in any formatting, and its old code is not."""
    for old, new in tokenizations([hunk.old, hunk.new], target.language):
        added = set(range(len(new.keys))) - set(pairs(old.keys, new.keys).values())
        added = {i for i in added if new.tokens[i].kind != "comma"}
        after = [
            place
            for place in target.places(new)
            if added <= place.keys() and _is_same_position(target, new, place, hunk)
        ]
        if after and hunk.is_complete and old.keys != new.keys:
            return not remains(target, hunk)
    return False


def _is_same_position(target: Code, new: Code, place: dict[int, int], hunk: Hunk) -> bool:
    # A hunk that lacks context at one end belongs at that end of the file.
    if hunk.lines[0][0] == "-" and min(place.values()):
        return False
    if hunk.lines[-1][0] == "-" and max(place.values()) + 1 < len(target.tokens):
        return False
    try:
        _Indents(target, new, new, place)
    except PortError:
        return False
    return True


def remains(target: Code, hunk: Hunk) -> bool:
    """Return whether the old code may still be there, although a similar place is patched."""

    def lines(places: list[dict[int, int]]) -> list[int]:
        return [abs(target.line(min(place.values())) - hunk.line) for place in places]

    for old, new, removed in tokenizations([hunk.old, hunk.new, hunk.text("-")], target.language):
        after = target.places(new)
        fixed = {index for place in after for index in place.values()}
        if not after or old.keys == new.keys:
            continue
        # The old text of a hunk that only appends is a part of its new text.
        if any(not fixed > set(place.values()) for place in target.places(old)):
            return True
        elsewhere = [place for place in target.places(removed) if fixed.isdisjoint(place.values())]
        return bool(elsewhere) and min(lines(elsewhere)) < min(lines(after))
    return False


@dataclass
class _Item:
    """A token of the result, with its index in each text that has it."""

    target: int | None = None
    old: int | None = None
    new: int | None = None


class _Splice:
    def __init__(self, target: Code, old: Code, new: Code, place: dict[int, int]) -> None:
        self._target, self._old, self._new, self._place = target, old, new, place
        self._stays = pairs(old.keys, new.keys)
        self._indents = _Indents(target, old, new, place)

    def text(self) -> str:
        target, items = self._target, self._items()
        first, last = min(self._place.values()), max(self._place.values())
        if not items:
            raise PortError("it has no context to find its place by")
        parts = [target.text[: target.tokens[first - 1].end] if first else "", self._lead(items[0])]
        for before, item in zip([None, *items], items):
            code, index = self._origin(item)
            parts += [self._gap(before, item) if before else "", code.spelling(index)]
        parts.append(self._tail(items[-1]))
        parts.append(target.text[target.tokens[last].end + len(target.gap(last + 1)) :])
        text = "".join(parts)

        made = [code.tokens[index] for code, index in map(self._origin, items)]
        wanted = [*target.tokens[:first], *made, *target.tokens[last + 1 :]]
        got = Code(text, target.language).tokens
        plain = [[(t.kind in ("code", "comma"), t.key) for t in some] for some in (wanted, got)]
        is_broken = _is_valid(target.text, target) and not _is_valid(text, target)
        if plain[0] != plain[1] or is_broken:
            raise PortError("its change cannot be written safely in this layout")
        return text

    def _origin(self, item: _Item) -> tuple[Code, int]:
        if item.target is not None:
            return self._target, item.target
        assert item.new is not None
        return self._new, item.new

    def _items(self) -> list[_Item]:
        items: list[_Item] = []
        k, j = min(self._place.values()), 0

        def add_new(until: int) -> None:
            items.extend(_Item(new=index) for index in range(j, until))

        for i, token in enumerate(self._old.tokens):
            there, stays = self._place.get(i), self._stays.get(i)
            if there is None and stays is None and token.kind != "comma":
                raise PortError("a comment that it changes is different")
            # What only the target has: its own comments and commas.
            own = [_Item(target=index) for index in range(k, k if there is None else there)]
            commas = [x for x in own if self._target.tokens[x.target or 0].kind == "comma"]
            if not commas:
                items += own
            if stays is not None:
                add_new(stays)
                j = stays + 1
            if commas and not (items and self._is_comma(items[-1])):
                items += own
            elif commas:
                items += [item for item in own if item not in commas]
            if there is not None:
                k = there + 1
                items += [] if stays is None else [_Item(there, i, stays)]
        add_new(len(self._new.tokens))
        return items

    def _is_comma(self, item: _Item) -> bool:
        code, index = self._origin(item)
        return code.tokens[index].key in ",([{" and code.tokens[index].kind in ("code", "comma")

    def _gap(self, before: _Item, item: _Item) -> str:
        target, old, new = self._target, self._old, self._new
        in_patch = before.new is not None and item.new == before.new + 1
        if item.target is not None and before.target == item.target - 1:
            untouched = not in_patch or old.gap(item.old or 0) == new.gap(item.new or 0)
            if untouched:
                return target.gap(item.target)
        if in_patch:
            return self._kept_gap(before, item) or self._from_patch(item.new or 0)
        (code, index), (earlier, at) = self._origin(item), self._origin(before)
        gap = target.gap(index) if code is target else self._from_patch(index)
        if earlier.tokens[at].kind == "line" and "\n" not in gap:
            gap = "\n" + gap
        return gap

    def _kept_gap(self, before: _Item, item: _Item) -> str | None:
        """Return the target's spacing, where one token replaces another within a line."""
        gap = self._new.gap(item.new or 0)
        i = item.old if before.old is None else before.old + 1
        if i is None or gap not in ("", " ") or gap != self._old.gap(i):
            return None
        if i not in self._place or self._place.get(i - 1) != self._place[i] - 1:
            return None
        j = item.new or 0
        pairs_at = self._old.tokens[i - 1 : i + 1], self._new.tokens[j - 1 : j + 1]
        kinds = [[token.kind for token in pair] for pair in pairs_at]
        kept = self._target.gap(self._place[i])
        if kinds[0] != kinds[1] or ("\n" in kept and kinds[0][0] == "code"):
            return None
        is_name = [text.isidentifier() for text in map(self._new.spelling, (j - 1, j))]
        apart = is_name[0] != is_name[1] and not self._new.spelling(j - 1 + is_name[0])[0].isalnum()
        return kept if kept or (apart and self._new.spelling(j)[0] not in "'\"") else None

    def _from_patch(self, index: int, gap: str | None = None) -> str:
        gap = self._new.gap(index) if gap is None else gap
        first, *lines = gap.replace("\r\n", "\n").split("\n")
        newline = "\r\n" if "\r\n" in self._target.text else "\n"
        for number, line in enumerate(lines):
            rest = line.lstrip()
            if rest or (number == len(lines) - 1 and index < len(self._new.tokens)):
                lines[number] = self._indents.of(index, line[: len(line) - len(rest)]) + rest
        return newline.join([first, *lines])

    def _lead(self, item: _Item) -> str:
        gap = self._target.gap(min(self._place.values()))
        if item.target is not None and item.old == 0 and item.new == 0:
            return gap
        if item.new is None or (item.target is not None and 0 in self._stays):
            return gap
        # The hunk's first token is new, as at the top of a file.
        shared = "\n" * min(code.gap(0).count("\n") for code in (self._old, self._new))
        own = self._from_patch(item.new, "\n" + self._new.gap(item.new).removeprefix(shared))
        above = gap[: gap.rfind("\n") + 1]
        at_top = not min(self._place.values())
        return above + (own.partition("\n")[2] if above or at_top else own)

    def _tail(self, item: _Item) -> str:
        last = max(self._place.values())
        gap, size = self._target.gap(last + 1), len(self._new.tokens)
        old_end, new_end = self._old.gap(len(self._old.tokens)), self._new.gap(size)
        if last + 1 == len(self._target.tokens) and old_end != new_end:
            return self._from_patch(size)  # the file ends differently
        if item.target == last or "\n" in gap or last + 1 == len(self._target.tokens):
            return gap
        return self._from_patch(size) + gap


class _Indents:
    """Translates the patch's indentation to the target's."""

    def __init__(self, target: Code, old: Code, new: Code, place: dict[int, int]) -> None:
        statements = _statements(target) if target.language is PYTHON else None
        self._new = new
        self._stays = pairs(old.keys, new.keys)
        self._known = [  # a token of the old text, and its line's indentation there and here
            (i, _width(there), _width(here))
            for i, k in place.items()
            if (there := old.indent(i)) is not None and (here := target.indent(k)) is not None
            if (old.tokens[i].key != "#" if statements is None else k in statements)
        ]
        self._tabs = target.text.count("\n\t") > target.text.count("\n ")
        own, its = _step(target.text), _step(old.text + new.text)
        self._ratio = own / its if own and its else 1
        levels = sorted({(there, here) for _, there, here in self._known})
        nested_alike = all(a[0] < b[0] and a[1] < b[1] for a, b in zip(levels, levels[1:]))
        if statements is not None and not nested_alike:
            raise PortError("the code itself has changed: its blocks are nested differently")

    def of(self, index: int, indent: str) -> str:
        width, tokens = _width(indent), self._new.tokens
        if not self._known or (index < len(tokens) and tokens[index].key == "#" and not width):
            return indent
        near = max((i for i, j in self._stays.items() if j <= index), default=0)
        _, there, here = min(
            self._known, key=lambda k: (k[1] > width, abs(k[1] - width), abs(k[0] - near))
        )
        width = max(0, here + round((width - there) * self._ratio))
        return "\t" * (width // 8) + " " * (width % 8) if self._tabs else " " * width


def _width(indent: str) -> int:
    return len(indent.expandtabs())


def _step(text: str) -> int:
    """Return the usual indentation step of a block, or 0 if there is no block."""
    openers = re.findall(r"^([ \t]*)(?:\S.*)?[{:]\r?\n(?=([ \t]+)\S)", text, re.MULTILINE)
    steps = collections.Counter(_width(inner) - _width(outer) for outer, inner in openers)
    return next((step for step, _ in steps.most_common() if step > 0), 0)


def _statements(code: Code) -> set[int]:
    """Return the Python tokens outside all brackets."""
    found, depth = set(), 0
    for index, token in enumerate(code.tokens):
        if token.kind == "code":
            if not depth and "\\" not in code.gap(index):
                found.add(index)
            depth += (token.key in ("(", "[", "{")) - (token.key in (")", "]", "}"))
    return found


def _is_valid(text: str, like: Code) -> bool:
    """Return whether the text is Python that parses."""
    if like.language is PYTHON:
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(encode(text))
            return True
    return False
