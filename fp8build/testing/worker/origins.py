"""Checks that the tests have tested the installation, and not a copy of its source."""

from __future__ import annotations

import fnmatch
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class OriginCheck:
    def __init__(self, root: str, installed: list[str], left_out: list[str]) -> None:
        """Check imports of the `installed` names. `left_out` has their uninstalled source files."""
        self._root, self._installed, self._work = Path(root), set(installed), Path.cwd().resolve()
        self._left_out, self._patterns = left_out, ["test_*.py"]

    def pytest_configure(self, config: Any) -> None:
        self._patterns = config.getini("python_files")

    def failures(self) -> Iterator[tuple[str, str]]:
        """Yield an id and a message for each way in which the source has stood in."""
        files = {}
        for name, module in list(sys.modules.items()):
            # Not getattr, which would wake a lazy module.
            if isinstance(file := _attributes(module).get("__file__"), str):
                files[name] = (self._work / file).resolve()
        own = {name: file for name, file in files.items() if _top(name) in self._installed}
        inside = [file for file in own.values() if file.is_relative_to(self._root)]
        for name, file in own.items():
            # Below a package, the working folder has only tests and links to the installation.
            is_test = name != _top(name) and file.is_relative_to(self._work)
            if not file.is_relative_to(self._root) and not is_test:
                text = f"The tests imported {name} from {file}, not from the loaded module."
                yield f"(import {_top(name)})", text
        copies = {_top(name) for name, file in files.items() if file.is_relative_to(self._work)}
        yield from _imports_of(copies - self._installed, inside)
        for name in self._left_out:
            if any(fnmatch.fnmatch(os.path.basename(name), glob) for glob in self._patterns):
                yield name, "It is a test file that the module lacks.\nName it under tests."


def _attributes(module: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(module, "__dict__"))
    except AttributeError:
        return {}


def _top(name: str) -> str:
    return name.partition(".")[0]


def _imports_of(names: set[str], files: list[Path]) -> Iterator[tuple[str, str]]:
    """Yield a failure for each of these names that the package's own code imports."""
    pattern = re.compile(rb"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)
    for file in files:
        if file.suffix == ".py" and not re.search(r"(^|_)(conf)?test", "_".join(file.parts[-2:])):
            for name in names.intersection(map(bytes.decode, pattern.findall(file.read_bytes()))):
                text = f"{file.name} imports {name}, which is in the source but not in the module."
                yield f"(import {name})", text
