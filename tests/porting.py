"""Ports a change in memory, and compares C++ by its tokens."""

import re
import textwrap
from pathlib import Path

from pygments.lexers import CppLexer
from pygments.token import Comment

from fp8build.patches.port.patch import port
from fp8build.patches.snapshot import of_tree
from fp8build.sources.diff import parse_patch
from fp8build.sources.tree import File
from support import (
    diff,
)


def cpp_tokens(text):
    """By another lexer than port's."""
    comments = (Comment.Single, Comment.Multiline)
    parts = [
        value.replace("//", " ").replace("*", " ") if kind in comments else value
        for kind, value in CppLexer().get_tokens(text)
    ]
    return re.findall(r"\w+|\S", "".join(parts).replace("//", " "))


def moved(path, old, new, target, context=3):
    """`target`, after the change from `old` to `new` was ported onto it."""
    patch = parse_patch(Path("it.patch"), diff(path, old, new, context).encode())
    text = textwrap.dedent(target) if "\r" not in target else target
    result = port(patch, of_tree({path: File(text.encode(), False)}), 1).patch
    for hunk in result.sections[0].hunks[::-1] if result.sections else ():
        lines = text.splitlines(keepends=True)
        lines[hunk.line - 1 : hunk.line - 1 + len(hunk.old.splitlines())] = [hunk.new]
        text = "".join(lines)
    return text
