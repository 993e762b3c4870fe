"""The pytest arguments of `package.tests`, and the project that plain pytest would run them in."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from fp8build.matrix.packages import Package
from fp8build.sources.tree import File, SourceTree, read_folder

CONFIG_FILES = (
    *("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
)
# pytest's own options whose value is the next argument.
_TAKE_A_VALUE = {
    *("-k", "-m", "-p", "-c", "-o", "-W", "-r", "--deselect", "--ignore", "--ignore-glob"),
    *("--junitxml", "--junit-xml", "--basetemp", "--rootdir", "--maxfail", "--tb", "--durations"),
}


@dataclass
class Suite:
    arguments: list[str] = field(default_factory=list)
    paths: list[PurePosixPath] = field(default_factory=list)  # where pytest looks for tests
    files: dict[str, File] = field(default_factory=dict)  # of its working folder


def gather_tests(package: Package, source: SourceTree | None = None) -> Suite:
    """Return the suite: the whole source, or if its tests are beside the matrix, those.

    `source` has the files of a package that is fetched. Until it is given, a path that is not found
    is not an error.
    """
    unseen = source is None and package.source.is_remote
    source, given, suite = source or package.source.files, package.table.tests, Suite()
    uses_source = "--pyargs" in given
    for before, argument in zip(["", *given], given):
        name, colons, selector = argument.partition("::")
        looks_like_path = "/" in name or name.endswith(".py")
        is_option = argument.startswith("-") or before in _TAKE_A_VALUE
        if is_option or ("--pyargs" in given and not looks_like_path):
            suite.arguments.append(argument)
            continue
        path = PurePosixPath(os.path.normpath(name))
        if _has(source, path):
            uses_source = True
        elif (package.folder / path).exists():
            path, files = _beside_matrix(package, path)
            suite.files.update(files)
        elif unseen or (before.startswith("-") and not looks_like_path):
            suite.arguments.append(argument)  # perhaps the value of a plugin's option
            continue
        else:
            advice = 'Correct the path, or name an installed package: ["--pyargs", "NAME"].'
            message = f"{name} is neither in the source nor beside this file.\n{advice}"
            raise package.key_error(["tests"], message)
        suite.paths.append(path)
        suite.arguments.append(f"{path}{colons}{selector}")
    if uses_source or not suite.paths:
        suite.files = {**source, **suite.files}
    else:
        beside = filter(os.path.isfile, map(package.folder.joinpath, CONFIG_FILES))
        suite.files.update({path.name: File.at(path) for path in beside})
    if not suite.paths and "--pyargs" not in given:
        suite.paths.append(PurePosixPath())
    return suite


def _has(source: SourceTree, path: PurePosixPath) -> bool:
    start = f"{path}/" if path.parts else ""
    return str(path) in source or any(name.startswith(start) for name in source)


def _beside_matrix(package: Package, name: PurePosixPath) -> tuple[PurePosixPath, SourceTree]:
    """Return the path in the working folder, and the files, of tests that are not in the source."""
    home, found = package.folder.resolve(), (package.folder / name).resolve()
    folder = found if found.is_dir() else found.parent
    inside = found.is_relative_to(home)
    top = PurePosixPath(folder.relative_to(home if inside else folder.parent))
    if found.is_file() and folder == home:  # that folder may hold anything
        files = {found.name: File.at(found)}
    else:
        own = read_folder(folder, without=[package.path])
        files = {str(top / file): content for file, content in own.items()}
    for above in (top, *top.parents) if inside else ():
        for file in ("conftest.py", *(CONFIG_FILES if above.parts else ())):
            if (home / above / file).is_file():
                files[str(above / file)] = File.at(home / above / file)
    return top / found.relative_to(folder), files
