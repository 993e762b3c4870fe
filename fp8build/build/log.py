"""Finds the first real error, and the failed tests, in EasyBuild's log."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from fp8build.host.module import Module
from fp8build.util.errors import Failed
from fp8build.util.files import tail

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
# How pytest, unittest, Automake and CTest name a test that has failed.
_FAILED_TEST = re.compile(
    r"(?:FAILED|ERROR) (?:\[\S+\] )?(\S+\.py(?:::.+?)?)(?: - .*)?"
    r"|(?:FAIL|ERROR): (\w+ \([\w.]+\)).*|FAIL: (\S+)"
    r"|\s+\d+ - (\S+) \((?:Failed|SEGFAULT|Timeout|ILLEGAL|\w+ aborted)\).*"
)
# How the PyTorch easyblock counts and names them. It allows ten, by default.
_COUNTED = re.compile(r"== .* INFO Detected (\d+) failed tests .*")
_NAMED = re.compile(r"(?:== .* WARNING )?Found \d+ individual tests [a-z ]+: (.*)")
_IGNORED = re.compile(r"== .* WARNING Test failure ignored: .*")


class BuildFailed(Failed):
    def __init__(self, module: Module, cause: str, log: Path) -> None:
        super().__init__(f"{module} did not build:\n{cause}")
        self.module, self.cause, self.log = module, cause, log


def failure_in(logs: Path, module: Module, code: int, build_folder: Path) -> BuildFailed:
    """Return the error for a failed build, from eb's output and logs in the folder `logs`."""
    output = logs / "eb.out"
    candidates = logs.glob("easybuild-*-*-[0-9]*.[0-9]*.log")
    log = max(candidates, key=lambda path: path.stat().st_mtime, default=output)
    cause = first_error(log, output, build_folder)
    return BuildFailed(module, cause or f"eb ended with code {code}.", log)


def _lines(log: Path) -> Iterator[str]:
    with (
        contextlib.suppress(FileNotFoundError),
        log.open(encoding="utf-8", errors="replace") as file,
    ):
        while line := file.readline(2**20):
            yield line.rstrip("\n")


def first_error(log: Path, output: Path, build_folder: Path) -> str:
    """Return the first error in the log, or else in eb's `output`, with short paths."""
    for pattern, count in _KINDS:
        # Commands are echoed with all their arguments, and a recipe with its text.
        lines = (line for line in _lines(log) if not line.startswith("== "))
        matches = re.compile(pattern).fullmatch
        for line in lines:
            if matches(line.strip()):
                indent = len(line) - len(line.lstrip())
                following = itertools.islice(lines, count - 1)
                rest = [more for more in following if more[indent:].startswith(" ")]
                text = "\n".join(part[indent:] for part in [line, *rest])
                return re.sub(rf"{re.escape(str(build_folder))}/([^/\s]+/){{4}}", "", text)[:2000]
    reported = _EB_ERROR.search(said := tail(output, 2**20))
    return (reported[1] if reported else "\n".join(said.splitlines()[-5:])).strip()[:2000]


def failed_tests(log: Path) -> dict[str, str]:
    """Return each test that the log shows as failed, with its line, even if eb has let it pass."""
    printed: dict[str, str] = {}
    named: dict[str, str] = {}
    unnamed: dict[str, str] = {}
    counted = None
    for line in _lines(log):
        if match := _FAILED_TEST.fullmatch(line):
            printed[match[match.lastindex or 0]] = line[:2000]
        elif match := _NAMED.fullmatch(line):
            named.update(dict.fromkeys(match[1].split(", "), "EasyBuild counts it as failed."))
        elif match := _COUNTED.fullmatch(line):
            counted = int(match[1])
            unnamed = {"(unnamed)": line.partition(" INFO ")[2]} if counted else unnamed
        elif _IGNORED.fullmatch(line):
            unnamed = {"(unnamed)": line.partition(" WARNING ")[2][:2000]}
    # PyTorch retries a test, and only its easyblock knows the outcome.
    return named or (printed if counted != 0 else {}) or unnamed
