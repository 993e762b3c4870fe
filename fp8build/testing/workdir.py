"""pytest's working folder: the project as it is, but with the installed package for its source."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fp8build.matrix.pytest_paths import CONFIG_FILES, Suite
from fp8build.sources.tree import write_tree

_OF_TESTS = re.compile(r"conftest\.py|_?(unit_?)?test(s|data|s?_.*)?(\.py)?|.*_tests?(\.py)?")


class WorkDir(NamedTuple):
    arguments: list[str]
    installed: list[str]  # the import names that must come from the package's module
    paths: list[str]  # where pytest looks for tests
    left_out: list[str]  # files of the package that pytest would have seen, but are not installed


def write_workdir(suite: Suite, installation: Path, folder: Path) -> WorkDir:
    """Fill `folder`, so that no test can import or read what the build has left out."""
    installed = _installed_files(installation)
    names = {_import_name(file) for file in installed}
    files, left_out, links = {}, [], {}
    homes = set(_homes(suite, installed))
    # The folders that have a test file, and of which nothing is installed.
    tests = (path for path in map(PurePosixPath, suite.files) if _OF_TESTS.fullmatch(path.name))
    of_tests = {path.parent for path in tests if _home_of(path, homes) is not None}
    of_tests -= {home / above for home, _ in homes for file in installed for above in file.parents}
    for name, file in suite.files.items():
        path = PurePosixPath(name)
        home = _home_of(path, homes)
        if home is None:
            files[name] = file
        elif _is_reached(path, home, suite) and path.relative_to(home) not in installed:
            is_data_of_tests = path.suffix != ".py" and not of_tests.isdisjoint(path.parents)
            if is_data_of_tests or _is_of_tests(path, home, suite):
                files[name] = file
            elif any(path.is_relative_to(at.parent if at.suffix else at) for at in suite.paths):
                left_out.append(name)
    for home, name in homes:
        if _is_reached(home / name, home, suite):
            links.update({home / f: at for f, at in installed.items() if _import_name(f) == name})
    folder.mkdir(parents=True, exist_ok=True)
    write_tree(files, folder)
    for path, target in links.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).unlink(missing_ok=True)
        (folder / path).symlink_to(target)
    arguments = [*_root_option(suite), *suite.arguments]
    return WorkDir(arguments, sorted(names), list(map(str, suite.paths)), left_out)


def _installed_files(root: Path) -> dict[PurePosixPath, Path]:
    """Return the files of the installed Python packages, by their path in site-packages."""
    found = {
        PurePosixPath(path.relative_to(top)): path
        for top in root.glob("lib/python*/site-packages")
        for path in top.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    # Some projects install their tests by mistake. Those may come from the source.
    return {
        name: path
        for name, path in found.items()
        if _import_name(name).isidentifier() and _import_name(name) not in ("test", "tests")
    }


def _import_name(path: PurePosixPath) -> str:
    return path.parts[0].partition(".")[0]


def _homes(
    suite: Suite, installed: Mapping[PurePosixPath, Path]
) -> Iterator[tuple[PurePosixPath, str]]:
    """Yield each folder of the project that has the source of an import name, with that name."""
    names = {_import_name(file) for file in installed}
    for parts, file in ((name.split("/"), file) for name, file in suite.files.items()):
        for depth, part in enumerate(parts):
            if (name := part.removesuffix(".py")) in names:
                home, rest = PurePosixPath(*parts[:depth]), PurePosixPath(*parts[depth:])
                is_installed = rest in installed and installed[rest].stat().st_size == file.size > 0
                if str(home) in (".", "src") or is_installed:
                    yield home, name
                break
            if _OF_TESTS.fullmatch(part):
                break


def _home_of(path: PurePosixPath, homes: set[tuple[PurePosixPath, str]]) -> PurePosixPath | None:
    steps = zip(reversed(path.parents), path.parts)
    return next((home for home, part in steps if (home, part.removesuffix(".py")) in homes), None)


def _is_reached(path: PurePosixPath, home: PurePosixPath, suite: Suite) -> bool:
    """Return whether pytest looks for tests inside the package that `path` belongs to."""
    package = home / path.relative_to(home).parts[0]
    return any(package.is_relative_to(at) or at.is_relative_to(package) for at in suite.paths)


def _is_of_tests(path: PurePosixPath, home: PurePosixPath, suite: Suite) -> bool:
    """Return whether a file inside the package is for the tests, by its name or the matrix."""
    top, *below = path.relative_to(home).parts
    named = (at for at in suite.paths if home / top in at.parents)
    return any(map(_OF_TESTS.fullmatch, below)) or any(map(path.is_relative_to, named))


def _root_option(suite: Suite) -> list[str]:
    """Return the option for pytest's root folder, unless the project's settings choose another."""
    folders = (folder for path in suite.paths for folder in (path, *path.parents) if folder.parts)
    has_own = any(f"{folder}/{name}" in suite.files for folder in folders for name in CONFIG_FILES)
    return [] if has_own or "-c" in suite.arguments else ["--rootdir=."]
