"""What a build's sanity checks have shown, so that a check can be repeated without compiling."""

from __future__ import annotations

import ast
from typing import Optional

from pydantic import BaseModel

from fp8build.recipes.render import Recipe
from fp8build.store.builds import SANITY_RECORD, Build
from fp8build.util.records import fingerprint, read_record, write_record

_OF_THE_CHECK = {"local_check", "modulename", "options", "sanity_check_commands"}
_INFORMATIVE = {"download_instructions", "source_urls", "usage"}  # not worth a new build


class SanityRecord(BaseModel):
    compiled: Optional[str] = None  # the `inputs_of` an unfinished build whose check has failed
    passed: list[str] = []  # the `checksum_of` each later recipe whose check the build has passed

    @classmethod
    def of(cls, build: Build) -> SanityRecord:
        return read_record(build.folder / SANITY_RECORD, cls) or cls()

    def save(self, build: Build) -> None:
        write_record(build.folder / SANITY_RECORD, self)
        build.save()


def checksum_of(text: str, *, with_check: bool = True) -> str | None:
    """Return a checksum of an easyconfig that ignores comments, or None if it does not parse."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return None
    return fingerprint(_plain(tree, _INFORMATIVE if with_check else _INFORMATIVE | _OF_THE_CHECK))


def inputs_of(recipe: Recipe) -> str:
    """Return a checksum of all that the recipe compiles."""
    return fingerprint([checksum_of(recipe.text, with_check=False), recipe.checksums])


def _plain(node: object, without: set[str]) -> object:
    """Return a syntax tree as data that each Python gives alike, `without` these parameters."""
    if isinstance(node, list):
        kept = (n for n in node if not (isinstance(n, ast.Assign) and _target(n) in without))
        return [_plain(item, without) for item in kept]
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values)
        return [_plain([k, v], without) for k, v in pairs if getattr(k, "value", "") not in without]
    if isinstance(node, ast.AST):
        fields = (value for _, value in ast.iter_fields(node) if value not in (None, []))
        return [type(node).__name__, *(_plain(value, without) for value in fields)]
    return node


def _target(assignment: ast.Assign) -> str:
    return getattr(assignment.targets[0], "id", "")
