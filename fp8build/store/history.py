"""What a prefix remembers of its tests from one run to the next."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.results import CellId, first_of
from fp8build.store.builds import Installation
from fp8build.util.files import is_writable, read_text
from fp8build.util.records import fingerprint, read_record, write_record


class Failures(BaseModel):
    """What has failed in a build on one node, and has not passed since."""

    tests: list[str] = []
    digests: dict[str, str] = {}  # that differed from another cell's, each with its test
    files: str = ""  # the checksum of the test files then
    arguments: str = ""  # that of pytest's arguments, if it crashed or hung outside any test


class PassingRun(BaseModel):
    tests: list[str]


class BuildHistory:
    """The failures of a build. A rebuild from the same inputs has them too."""

    def __init__(
        self, prefix: Prefix, installations: Sequence[Installation], checksums: Iterable[str]
    ) -> None:
        """Open the history of the last installation, whose source has these `checksums`."""
        files = (each.root / "easybuild" / each.module.recipe_path.name for each in installations)
        package, source = installations[-1], list(checksums)
        # A change of its sanity check or test dependencies keeps the build, but not its recipes.
        identities = package.root, [*map(read_text, files)]
        names = (f"{package.module.stem}-{fingerprint([source, i])[:16]}" for i in identities)
        self._folders = [_folder(prefix, package.module) / name for name in names]

    def failures(self, node: str) -> Failures:
        records = (read_record(folder / f"{node}.json", Failures) for folder in self._folders)
        return next(filter(None, records), Failures())

    def record(self, node: str, failures: Failures) -> None:
        for folder in filter(is_writable, self._folders):  # any user may test
            if failures.tests or failures.digests:
                write_record(folder / f"{node}.json", failures)
            else:
                (folder / f"{node}.json").unlink(missing_ok=True)

    def why_not_published(self) -> str | None:
        for node in sorted(file.stem for folder in self._folders for file in folder.glob("*.json")):
            failures = self.failures(node)
            if names := [*failures.tests, *(f"digest {name}" for name in failures.digests)]:
                cause = f"{first_of(names)} failed on node {node}, with no pass since"
                return f"{cause}. Let a run pass there, or publish it with build --force"
        return None


def last_passing_tests(prefix: Prefix, package: Module, cell: CellId) -> list[str]:
    """Return the ids of all tests in the cell's last passing run, of any version."""
    files = (_passing_file(own, package, cell) for own in (prefix, prefix.parent) if own)
    runs = (read_record(file, PassingRun) for file in files)
    return next((run.tests for run in runs if run), [])


def record_passing_tests(prefix: Prefix, package: Module, cell: CellId, tests: list[str]) -> None:
    if is_writable(_folder(prefix, package)):
        write_record(_passing_file(prefix, package, cell), PassingRun(tests=tests))


def _passing_file(prefix: Prefix, package: Module, cell: CellId) -> Path:
    return _folder(prefix, package) / f"{CellId(cell.entry, cell.node)}.json"


def _folder(prefix: Prefix, package: Module) -> Path:
    return prefix.state / "tests" / package.name
