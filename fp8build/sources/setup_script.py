"""Reads the arguments of setup() from a setup.py, without running it."""

from __future__ import annotations

import ast
import contextlib
import warnings
from typing import Any

# A script that does not parse says nothing here. The build reports it.
_UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


class SetupScript:
    def __init__(self, source: str) -> None:
        self._nodes: list[ast.AST] = []
        with contextlib.suppress(*_UNPARSABLE), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._nodes = list(ast.walk(ast.parse(source)))
        calls = self._calls("setup")
        self._arguments = {word.arg: word.value for call in calls for word in call.keywords}
        self._is_plain = not source.strip() or (len(calls) == 1 and None not in self._arguments)

    def _calls(self, suffix: str) -> list[ast.Call]:
        calls = (node for node in self._nodes if isinstance(node, ast.Call))
        return [c for c in calls if (_name(c.func) or "").endswith(suffix)]

    def has(self, key: str) -> bool:
        return key in self._arguments

    def computes(self, key: str) -> bool:
        """Return whether only running the script can tell this argument for certain."""
        node = self._arguments.get(key)
        return not self._is_plain or (node is not None and _literal(node) is None)

    def value(self, key: str) -> Any:
        """Return the argument if it is a literal, or a variable that is given one literal."""
        node: ast.AST | None = self._arguments.get(key)
        if isinstance(node, ast.Name) and len(given := self._definitions(node.id)) == 1:
            node = given[0]
        return None if node is None else _literal(node)

    def strings_behind(self, key: str) -> set[str]:
        """Return the strings in the argument, and in the variables and functions that it uses."""
        todo: list[ast.AST] = [self._arguments[key]] if self.has(key) else []
        strings: set[str] = set()
        seen: set[str] = set()
        while todo and len(seen) < 100:
            for node in ast.walk(todo.pop()):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    strings.add(node.value)
                elif isinstance(node, ast.Name) and node.id not in seen:
                    seen.add(node.id)
                    todo += self._definitions(node.id)
        return strings

    def _definitions(self, name: str) -> list[ast.AST]:
        found: list[ast.AST] = []
        for node in self._nodes:
            if isinstance(node, ast.Assign) and name in map(_name, node.targets):
                found.append(node.value)
            elif isinstance(node, ast.withitem) and _name(node.optional_vars) == name:
                found.append(node.context_expr)
            elif isinstance(node, ast.FunctionDef) and node.name == name:
                found.append(node)
        return found

    def extensions(self) -> list[str | None]:
        """Return the name of each compiled module, or None where it is computed."""
        names = []
        for call in self._calls("Extension"):
            given = [*call.args, *(word.value for word in call.keywords if word.arg == "name")]
            names.append(name if given and isinstance(name := _literal(given[0]), str) else None)
        return names or [None] * self.has("ext_modules")


def _name(node: ast.AST | None) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _literal(node: Any) -> Any:
    with contextlib.suppress(TypeError, *_UNPARSABLE):
        return ast.literal_eval(node)
    return None
