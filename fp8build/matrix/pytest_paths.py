"""The test files that `package.tests` names. They are copied, so the checkout is never imported."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import PurePosixPath

from fp8build.matrix.cells import Matrix
from fp8build.sources.tree import File, SourceTree, read_folder

# pytest's own options whose value is the next argument.
_TAKE_A_VALUE = {
    *("-k", "-m", "-p", "-c", "-o", "-W", "-r", "--deselect", "--ignore", "--ignore-glob"),
    *("--junitxml", "--junit-xml", "--basetemp", "--rootdir", "--maxfail", "--tb", "--durations"),
}


def gather_tests(
    matrix: Matrix, installed: Collection[str] = (), source: SourceTree | None = None
) -> tuple[list[str], SourceTree]:
    """Return the pytest arguments, and the files that they need in pytest's working folder.

    The source's copies of the `installed` Python packages are left out. `source` has the files of a
    package from an index. Until it is given, a path that is not found is not an error.
    """
    unseen = source is None and matrix.source.remote is not None
    given = matrix.package.tests
    arguments = []
    files: dict[str, File] = {}
    for before, argument in zip(["", *given], given):
        name, colons, selector = argument.partition("::")
        looks_like_path = "/" in name or name.endswith(".py")
        is_option = argument.startswith("-") or before in _TAKE_A_VALUE
        if is_option or ("--pyargs" in given and not looks_like_path):
            arguments.append(argument)
            continue
        path, tree = _locate(matrix, source or matrix.source.files, os.path.normpath(name))
        if tree:
            files.update(_needed(tree, path, installed))
            arguments.append(f"{path}{colons}{selector}")
        elif unseen or (before.startswith("-") and not looks_like_path):
            arguments.append(argument)  # perhaps the value of a plugin's option
        else:
            advice = 'Correct the path, or name an installed package: ["--pyargs", "NAME"].'
            message = f"{name} is neither in the source nor beside this file.\n{advice}"
            raise matrix.key_error(["package", "tests"], message)
    return arguments, files


def _locate(matrix: Matrix, source: SourceTree, name: str) -> tuple[PurePosixPath, SourceTree]:
    """Return the path of `name` and the source tree that has it, which is empty if none has."""
    path = PurePosixPath(name)
    if any(PurePosixPath(file).is_relative_to(path) for file in source):
        return path, source
    found = (matrix.folder / name).resolve()
    if not found.exists():
        return path, {}
    if found.is_file() and found.parent == matrix.folder.resolve():
        beside = [file for file in (found, found.with_name("conftest.py")) if file.exists()]
        return PurePosixPath(found.name), {f.name: File(f.read_bytes(), False) for f in beside}
    folder = found if found.is_dir() else found.parent
    inside = found.is_relative_to(matrix.folder.resolve())
    top = PurePosixPath(folder.relative_to(matrix.folder.resolve() if inside else folder.parent))
    tree = {str(top / file): content for file, content in read_folder(folder).items()}
    return top / found.relative_to(folder), tree


def _needed(tree: SourceTree, path: PurePosixPath, installed: Collection[str]) -> SourceTree:
    def in_package(file: PurePosixPath) -> bool:
        parts = file.parts[file.parts[:1] == ("src",) :]
        return bool(parts) and parts[0].removesuffix(".py") in installed

    is_file = str(path) in tree
    folder = path.parent if is_file else path
    # A file comes with the helpers beside it, unless those are the package or the whole project.
    alone = is_file and (not folder.parts or folder.name in installed)
    # So do the helpers of a conftest.py further up.
    for parent in folder.parents:
        if parent.parts and f"{parent}/conftest.py" in tree and not in_package(parent):
            folder = parent
    needed = {}
    for name, content in tree.items():
        file = PurePosixPath(name)
        configures = file.name == "conftest.py" and path.is_relative_to(file.parent)
        wanted = file.is_relative_to(path if alone else folder)
        if configures or (wanted and (in_package(path) or not in_package(file))):
            needed[name] = content
    return needed
