"""Adds patches and exclusions to somebody else's easyconfig of PyTorch, and keeps all its text."""

from __future__ import annotations

import ast
import io
import textwrap
from collections.abc import Sequence

from fp8build.matrix.schema import ExclusionTable
from fp8build.patches.catalog import CatalogPatch
from fp8build.patches.easyconfig import Easyconfig
from fp8build.recipes.render import literal


def with_patches(text: str, recipe: Easyconfig, patches: Sequence[CatalogPatch]) -> str:
    """Return the text with the patches after its own, and their checksums in the same place."""
    if not patches:
        return text
    items, sums = [], []
    for patch in patches:
        name = literal(patch.name, 8)
        site = "'sourcepath': 'lib/python%(pyshortver)s/site-packages'"
        installed = f"{{'name': {name},\n 'level': {patch.level}, {site}}},"
        plain = f"{name}," if patch.level == 1 else f"({name}, {patch.level}),"
        items.append(installed if recipe.from_wheels else plain)
        sums.append(f"{{{name}:\n '{patch.patch.sha256}'}},")
    text = _extend(text, "postinstallpatches" if recipe.from_wheels else "patches", items)
    # eb matches checksums to files by position, and takes None from checksums.json.
    before = [item for item in recipe.patches if recipe.from_wheels or not item.after_install]
    place, listed = len(recipe.sources) + len(before), recipe.checksum_count
    if listed > place:
        return _add_statement(text, f"checksums[{place}:{place}] = {_list(sums)}")
    return _extend(text, "checksums", [*["None,"] * (place - listed), *sums])


def with_exclusions(text: str, rules: Sequence[ExclusionTable]) -> str:
    """Return the text with these tests excluded. An easyconfig cannot limit that to some GPUs."""
    items = []
    for rule in rules:
        reason = textwrap.wrap(ascii(" ".join(rule.reason.split()))[1:-1], 100)
        items += [*(f"# {line}" for line in reason), f"{literal(rule.tests, 12)},"]
    if not items:
        return text
    table = _value(text, "excluded_tests")
    pairs = zip(table.keys, table.values) if isinstance(table, ast.Dict) else ()
    for key, tests in pairs:
        if isinstance(key, ast.Constant) and key.value == "" and isinstance(tests, ast.List):
            return _insert(text, tests, items, 8)
    if table is None:
        tests_text = textwrap.indent(f"'': {_list(items)},", "    ")
        return _add_statement(text, f"excluded_tests = {{\n{tests_text}\n}}")
    return _add_statement(text, f"excluded_tests[''] = excluded_tests.get('', []) + {_list(items)}")


def _assignments(text: str, key: str) -> list[ast.Assign | ast.AugAssign]:
    found: list[ast.Assign | ast.AugAssign] = []
    for node in ast.parse(text).body:
        if isinstance(node, (ast.Assign, ast.AugAssign)):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found += [node] if isinstance(target, ast.Name) and target.id == key else []
    return found


def _value(text: str, key: str) -> ast.expr | None:
    return next((node.value for node in reversed(_assignments(text, key))), None)


def _list(items: Sequence[str]) -> str:
    return "[\n" + "".join(textwrap.indent(item, "    ") + "\n" for item in items) + "]"


def _extend(text: str, key: str, items: Sequence[str]) -> str:
    value = _value(text, key)
    if isinstance(value, ast.List):
        return _insert(text, value, items, 4)
    return _add_statement(text, f"{key} {'+=' if value else '='} {_list(items)}")


def _lines(text: str) -> list[str]:
    return io.StringIO(text).readlines()  # splitlines() breaks where Python's parser does not


def _end_of(text: str, node: ast.expr) -> int:
    *before, last = _lines(text)[: node.end_lineno]
    return len("".join(before)) + len(last.encode()[: node.end_col_offset].decode())


def _insert(text: str, node: ast.List, items: Sequence[str], indent: int) -> str:
    """Put the items on lines of their own at the end of the list."""
    bracket = _end_of(text, node) - 1
    head = text[:bracket].rstrip()
    if node.elts:
        end = _end_of(text, node.elts[-1])
        if not text[end:bracket].lstrip(") \n").startswith(","):
            end += len(head[end:]) - len(head[end:].lstrip(")"))
            head = f"{head[:end]},{head[end:]}"
    lines = "".join(textwrap.indent(item, " " * indent) + "\n" for item in items)
    return f"{head}\n{lines}{' ' * (indent - 4)}{text[bracket:]}"


def _add_statement(text: str, statement: str) -> str:
    """Put it before `moduleclass`, which by custom comes last."""
    last, lines = ast.parse(text).body[-1], _lines(text)
    if not any(node.lineno == last.lineno for node in _assignments(text, "moduleclass")):
        return f"{text.rstrip()}\n\n{statement}\n"
    return "".join([*lines[: last.lineno - 1], f"{statement}\n\n", *lines[last.lineno - 1 :]])
