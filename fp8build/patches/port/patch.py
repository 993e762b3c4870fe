"""Ports a whole patch, file by file, and verifies the result with GNU patch."""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from pathlib import Path

from fp8build.patches import gnu, levels
from fp8build.patches.port.splice import PortError, splice
from fp8build.patches.port.tokens import Code, language_of
from fp8build.patches.snapshot import Snapshot, open_source
from fp8build.sources.diff import Patch, Section, decode, encode, lines_of, parse_patch, strip
from fp8build.sources.tree import SourceTree, checksum_of
from fp8build.util.errors import BadInput, Failed, Unavailable
from fp8build.util.files import is_writable, sha256, write_atomically


@dataclass(frozen=True)
class Ported:
    patch: Patch
    notes: list[str]  # what became of each hunk


def port_file(patch: Patch, onto: Path, output: Path) -> Ported:
    source = open_source(onto)
    if output.is_dir() or not is_writable(output.parent) or output.suffix in (".gz", ".bz2", ".xz"):
        raise BadInput(f"{output}: cannot write a plain patch there.\nName a file with --output.")
    if output.exists():
        its_own = output.resolve().is_relative_to(onto.resolve()) and output.suffix != ".patch"
        if output.samefile(patch.path) or output.samefile(onto) or its_own:
            what = "the patch" if output.samefile(patch.path) else "the source"
            raise BadInput(f"{output} belongs to {what}.\nName a new file with --output.")
    snapshot = source.read(levels.candidates(patch))
    ported = port(patch, snapshot, levels.guess(patch, snapshot))
    if output.exists() and sha256(output) != checksum_of([ported.patch.content]):
        raise BadInput(f"{output} holds another patch.\nMove it away, or name a new file.")
    write_atomically(output, ported.patch.content)
    return ported


def port(patch: Patch, snapshot: Snapshot, level: int) -> Ported:
    """Return the ported patch. Raise Failed, naming each hunk that cannot be ported."""
    texts = {path: decode(file.content) for path, file in snapshot.files.items()}
    notes: list[str] = []
    parts, problems = [], []
    for section in patch.sections:
        if not section.unified:
            raise BadInput(f"{patch.path} is a context diff.\nMake a unified one, with diff -u.")
        path = levels.target(section, level, texts)
        if path not in texts and not section.creates and (why := snapshot.why_absent(path)):
            raise Unavailable(f"{patch.name} cannot be ported onto this source: {why}.")
        try:
            parts += [section.before, *_section(section, path, level, texts, notes)]
        except PortError as error:
            problems += [f"  {path}: {reason}" for reason in error.args]
    if not problems:
        result = parse_patch(patch.path, encode("".join([*parts, patch.after])))
        problems = _verify(result, level, snapshot.files, texts)
    if problems:
        listed = "\n".join(problems)
        raise Failed(f"{patch.name} is not ported:\n{listed}\nMake that change by hand.")
    return Ported(result, notes)


def _section(
    section: Section, path: str, level: int, texts: dict[str, str], notes: list[str]
) -> list[str]:
    """Return the section's ported lines, and apply its changes to `texts`."""
    if section.creates:
        if texts.get(path):
            raise PortError("the patch creates this file, which exists")
        texts[path] = "".join(hunk.new for hunk in section.hunks)
        notes.append(f"{path}: a new file, as it was")
        return [*section.head, *section.body]
    if path not in texts:
        raise PortError("there is no such file")
    old = new = texts[path]
    language, problems = language_of(path), []
    if section.deletes:
        if Code(old, language).keys != Code("".join(h.old for h in section.hunks), language).keys:
            raise PortError("hunk 1: the file that it deletes has changed")
        del texts[path]
        notes.append(f"{path}: deleted")
        return [*_head(section), *_hunks(old, "", section)]
    for hunk in section.hunks:
        try:
            new, line, comments_differ = splice(Code(new, language), hunk)
        except PortError as error:
            problems.append(f"hunk {hunk.number} (line {hunk.line}): {error}")
            continue
        how = "the same text" if hunk.old in old else "reformatted"
        how += ", with other comments" * comments_differ
        notes.append(f"{path}: hunk {hunk.number}, line {hunk.line} -> {line}: {how}")
    if problems:
        raise PortError(*problems)
    if section.moves:
        if any(line.startswith("rename ") for line in section.head):
            del texts[path]
        notes.append(f"{path}: becomes {(path := strip(section.new or '', level) or path)}")
    texts[path] = new
    return [*_head(section), *_hunks(old, new, section)]


def _head(section: Section) -> list[str]:
    return [line for line in section.head if not line.startswith("index ")]  # old checksums


def _hunks(old: str, new: str, section: Section) -> list[str]:
    diff = list(difflib.unified_diff(lines_of(old), lines_of(new)))[2:]
    marker = "\n\\ No newline at end of file\n"
    lines = [line if line.endswith("\n") else line + marker for line in diff]
    # From a patch that is saved with CRLF, GNU patch takes one CR off each line.
    crlf = section.head[-1].endswith("\r\n")
    return [line[:-1] + "\r\n" if crlf else line for line in lines]


def _verify(result: Patch, level: int, files: SourceTree, texts: dict[str, str]) -> list[str]:
    """Return the problems, unless GNU patch makes exactly `texts` with the new patch."""
    tried = gnu.attempt(result, level, files)
    made = {path: decode(file.content) for path, file in tried.files.items()}
    wrong = [path for path in result.paths(level) if made.get(path, "") != texts.get(path, "")]
    found = [*tried.failures, *tried.fuzz] or [f"{path}: it would come out wrong" for path in wrong]
    return [f"  {problem}" for problem in found]
