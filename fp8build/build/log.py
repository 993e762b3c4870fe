"""Finds the first real error in EasyBuild's log of a failed build."""

from __future__ import annotations

import re
from pathlib import Path

from fp8build.host.module import Module
from fp8build.util.errors import Failed
from fp8build.util.files import read_text

# The most informative pattern comes first, each with the number of lines that belong to it.
_KINDS = [
    (r".*(No space left on device|Disk quota exceeded).*", 1),
    (r"\S+:\d+(:\d+)?: (fatal )?error: .*", 3),
    (r"\S+\(\d+\): (catastrophic )?error.*", 3),
    (r"(nvcc|ptxas) +(fatal|error).*", 1),
    (r".*(undefined reference to|ld: cannot find) .*", 1),
    (r"(\S*(\+\+|cc|cc1plus)): (fatal )?error: .*", 1),
    (r"CMake Error.*", 4),
    (r"[\w.]*(?<!EasyBuild)(Error|Exception): .*", 1),
    (r"error: (?!subprocess-exited|metadata-generation).*", 1),
]
_EB_ERROR = re.compile(
    r"^(?:== FAILED: .*?unsuccessfully.*?: |ERROR: )(.*?)(?:\(took |^== |\Z)", re.M | re.S
)


class BuildFailed(Failed):
    def __init__(self, module: Module, cause: str, log: Path) -> None:
        super().__init__(f"{module} did not build:\n{cause}")
        self.module, self.cause, self.log = module, cause, log


def failure_in(logs: Path, module: Module, code: int, build_folder: Path) -> BuildFailed:
    """Return the error for a failed build, from eb's output and logs in the folder `logs`."""
    output = logs / "eb.out"
    candidates = logs.glob("easybuild-*-*-[0-9]*.[0-9]*.log")
    log = max(candidates, key=lambda path: path.stat().st_mtime, default=output)
    cause = first_error(read_text(log), read_text(output), str(build_folder))
    return BuildFailed(module, cause or f"eb ended with code {code}.", log)


def first_error(log: str, output: str, build_folder: str) -> str:
    """Return the first error in the log, or else in eb's `output`, with short paths."""
    # Commands are echoed with all their arguments, and a recipe with its text.
    lines = [line for line in log.splitlines() if not line.startswith("== ")]
    for pattern, count in _KINDS:
        for number, line in enumerate(lines):
            if re.fullmatch(pattern, line.strip()):
                indent = len(line) - len(line.lstrip())
                following = lines[number + 1 : number + count]
                rest = [more for more in following if more[indent:].startswith(" ")]
                text = "\n".join(part[indent:] for part in [line, *rest])
                return re.sub(rf"{re.escape(build_folder)}/([^/\s]+/){{4}}", "", text)[:2000]
    reported = _EB_ERROR.search(output)
    return (reported[1] if reported else "\n".join(output.splitlines()[-5:])).strip()[:2000]
