"""Makes sure that the tests test the installation, and not a copy of its source."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType
from typing import Any

# Top-level names that projects import in their tests, and do not ship.
_NOT_SHIPPED = re.compile(
    r"(.*_)?(unit_?)?test(s|ing|s?_.*|data|utils?)?|(helper|fixture|util)s?|common|support"
    r"|(example|doc|script|tool|benchmark)s?|bench|setup|versioneer"
)
_ADVICE = "Have the build install it. If only tests need it, list its folder under tests."


class OriginCheck:
    """A finder for sys.meta_path, and a pytest plugin."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._root, self._work = Path(job["root"]), Path.cwd().resolve()
        self._installed, self._left_out = set(job["installed"]), job["left_out"]
        self._test_paths = [self._work / path for path in job["paths"] if path != "."]
        self._patterns: list[str] = []  # of the files that pytest collects
        self._asked: set[str] = set()  # the package's modules that anything has tried to import
        self._needed: set[str] = set()  # the top-level names that the installation has imported

    def find_spec(
        self, name: str, path: Sequence[str] | None, _: object = None
    ) -> ModuleSpec | None:
        """Load a link in the working folder from its target, which has no source beside it."""
        if _top(name) not in self._installed:
            if path is None and _is_plain_code_of(self._root, sys._getframe(1)):
                self._needed.add(name)
            return None
        self._asked.add(name)
        spec = PathFinder.find_spec(name, path)
        if spec and (file := spec.origin) and Path(file).is_relative_to(self._work):
            folders, target = spec.submodule_search_locations, os.path.realpath(file)
            return importlib.util.spec_from_file_location(
                name, target, submodule_search_locations=folders
            )
        return None

    def pytest_configure(self, config: Any) -> None:
        doctests = getattr(config.option, "doctestglob", None) or ["test*.txt", "test*.rst"]
        modules = ["*.py"] if getattr(config.option, "doctestmodules", False) else []
        self._patterns = [*config.getini("python_files"), *doctests, *modules]

    def failures(self, *, has_failed: bool) -> Iterator[tuple[str, str]]:
        """Yield an id and a message for each way in which the source has stood in."""
        for name, module in list(sys.modules.items()):
            # Not getattr, which would wake a lazy module.
            file = _attributes(module).get("__file__")
            if isinstance(file, str) and (why := self._why_misplaced(name, file)):
                yield f"(import {_top(name)})", why
        for file in self._left_out:
            if any(map(Path(file).match, self._patterns)):
                yield f"(collect {file})", f"The module lacks this file with tests.\n{_ADVICE}"
        stems = {file.removesuffix(".py").removesuffix("/__init__") for file in self._left_out}
        for name in sorted(self._asked - sys.modules.keys()) if has_failed else ():
            if any(f"/{stem}".endswith(f"/{name.replace('.', '/')}") for stem in stems):
                yield f"(import {name})", f"It is in the source, but not in the module.\n{_ADVICE}"

    def _why_misplaced(self, name: str, file: str) -> str | None:
        if _top(name) not in self._installed and not file.startswith(f"{self._work}/"):
            return None
        path = (self._work / file).resolve()
        if path.is_relative_to(self._root):
            return None
        if _top(name) in self._installed:
            # Below a package, the working folder has only tests and links to the installation.
            if name != _top(name) and path.is_relative_to(self._work):
                return None
            return f"The tests imported {name} from {path}, not from the loaded module."
        if any(map(path.is_relative_to, self._test_paths)):
            return None
        parts = Path(file).relative_to(self._work).with_suffix("").parts
        if _top(name) in self._needed:
            return f"The package imports {name}, which is in the source but not in the module."
        if any(map(_NOT_SHIPPED.fullmatch, parts[:-1] or parts)) or self._is_test_file(path):
            return None
        return f"The tests imported {name} from the source, and the module lacks it.\n{_ADVICE}"

    def _is_test_file(self, path: Path) -> bool:
        globs = (glob for glob in ["conftest.py", *self._patterns] if glob != "*.py")
        return any(map(path.match, globs))


def _attributes(module: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(module, "__dict__"))
    except AttributeError:
        return {}


def _top(name: str) -> str:
    return name.partition(".")[0]


def _is_plain_code_of(root: Path, frame: FrameType | None) -> bool:
    """Return whether an import comes from the installation, and not from a test or pytest in it."""
    while frame and _top(frame.f_globals.get("__name__", "")) in ("importlib", "_frozen_importlib"):
        frame = frame.f_back
    path = Path(frame.f_code.co_filename if frame else "")
    return path.is_relative_to(root) and "test" not in "/".join(path.relative_to(root).parts[3:])
