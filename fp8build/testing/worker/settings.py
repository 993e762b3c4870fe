"""The few settings of a project that supervision cannot take as they are."""

from __future__ import annotations

import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import pytest


def by_plugin_name(arguments: list[str]) -> list[str]:
    """Rename the plugins that -p gives by their module, which pytest would load twice."""
    if not any(argument.startswith("-p") for argument in arguments):
        return arguments
    points = (point for package in metadata.distributions() for point in package.entry_points)
    names = {point.value: point.name for point in points if point.group == "pytest11"}
    joined = {f"-p{module}": f"-p{name}" for module, name in names.items()}
    pairs = zip(["", *arguments], arguments)
    return [(names if before == "-p" else joined).get(word, word) for before, word in pairs]


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: Any) -> Iterator[None]:
    """Keep pytest-xdist from starting workers, whose hangs and crashes could not be told apart."""
    if hasattr(config.option, "numprocesses"):
        config.option.numprocesses, config.option.dist, config.option.tx = 0, "no", []
    yield


def pytest_configure() -> None:
    """Refuse settings in the forms of pytest 9, which an older one ignores in silence."""
    if int(pytest.__version__.partition(".")[0]) < 9:
        for path in filter(
            Path.is_file, map(Path, ("pytest.toml", ".pytest.toml", "pyproject.toml"))
        ):
            if re.search(
                rb"(?m)^\s*\[(tool\.)?pytest\]\s*\w", re.sub(rb"#.*", b"", path.read_bytes())
            ):
                cause = f"{path} has settings that pytest {pytest.__version__} does not read."
                raise pytest.UsageError(f'{cause}\nWrite test_dependencies = ["pytest>=9"].')
