"""Applies a patch with GNU patch, as EasyBuild does, to copies in a scratch folder."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8build.sources.diff import Patch
from fp8build.sources.tree import MAX_CONTENT, File, SourceTree, write_tree
from fp8build.util.errors import Unavailable
from fp8build.util.files import TooLarge
from fp8build.util.process import capture

# With these, patch answers its own questions as under EasyBuild, and leaves no other files.
_OPTIONS = ["--batch", "--forward", "--no-backup-if-mismatch", "--reject-file=-", "--get=0"]
_REFUSED = re.compile(r"The next patch(?:, when reversed,)? would (\w+) .*?file (.*),")


@dataclass(frozen=True)
class Attempt:
    files: SourceTree  # those that the patch names, afterwards
    failures: list[str]
    fuzz: list[str]
    offsets: list[str]


def attempt(patch: Patch, level: int, files: SourceTree, options: Sequence[str] = ()) -> Attempt:
    paths = patch.paths(level)
    for file in (files[path] for path in paths if path in files):
        if file.size > MAX_CONTENT:
            raise TooLarge(f"{file.label}, which {patch.name} changes,", MAX_CONTENT)
    with tempfile.TemporaryDirectory(prefix="fp8build-patch") as scratch:
        root, copy = Path(scratch, "source"), Path(scratch, "patch")
        root.mkdir()
        write_tree({path: files[path] for path in paths if path in files}, root)
        copy.write_bytes(patch.content)
        command = ["patch", *_OPTIONS, "--quoting-style=literal", f"--strip={level}", *options]
        result = capture([*command, "--directory", root, "--input", copy])
        after = {
            name: File(File.at(path).content, bool(path.stat().st_mode & 0o100))
            for name in paths
            if (path := root / name).resolve().is_relative_to(root.resolve()) and path.is_file()
        }
    if result.returncode == 127 or "unrecognized option" in result.stderr:
        raise Unavailable("GNU patch does not run here.\nInstall it; EasyBuild needs it too.")
    outcome = Attempt(after, [], [], [])
    _parse_output(result.stdout, outcome)
    if result.returncode and (result.stderr or not outcome.failures):
        output = (result.stderr or result.stdout).strip().splitlines() or ["patch failed"]
        outcome.failures.append(output[-1].removeprefix("patch: ").strip("* "))
    return outcome


def _parse_output(output: str, outcome: Attempt) -> None:
    file = ""
    for line in output.splitlines():
        if match := re.match(r"patching file (.*?)( \((renamed|copied|read|already) .*\))?$", line):
            file = match[1]
            if match[3] == "already":
                outcome.fuzz.append(f"{file}: it has this name already")
        elif match := re.match(r"Hunk #(\d+) FAILED at (\d+)( \(.*\))?", line):
            text = f"{file}: hunk {match[1]} (line {match[2]}) does not match{match[3] or ''}"
            outcome.failures.append(text)
        elif match := re.match(r"Hunk #(\d+) succeeded at \d+ with (fuzz \d+)", line):
            outcome.fuzz.append(f"{file}: hunk {match[1]} needs {match[2]}")
        elif match := re.match(r"Hunk #(\d+) succeeded at \d+ \((offset .*)\)", line):
            outcome.offsets.append(f"{file}: hunk {match[1]} has an {match[2]}")
        elif line.startswith("Reversed (or previously applied)"):
            outcome.failures.append(f"{file}: hunk 1 looks applied already")
        elif match := _REFUSED.match(line):
            outcome.failures.append(f"{match[2]}: the patch cannot {match[1]} this file")
        elif line.startswith("Not deleting file"):
            outcome.failures.append(f"{file}: it holds more than the patch deletes")
