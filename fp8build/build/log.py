"""Finds the first real error in EasyBuild's log of a failed build."""

from __future__ import annotations

import re

# The most telling kind comes first. With each, the number of lines that belong to it.
_KINDS = [
    (r"\S+:\d+(:\d+)?: (fatal )?error: .*", 3),
    (r"\S+\(\d+\): (catastrophic )?error.*", 3),
    (r"(nvcc|ptxas) +(fatal|error).*", 1),
    (r".*(undefined reference to|ld: cannot find) .*", 1),
    (r"(\S*(\+\+|cc|cc1plus)): (fatal )?error: .*", 1),
    (r"CMake Error.*", 4),
    (r"[\w.]*(?<!EasyBuild)(Error|Exception): .*", 1),
    (r"error: (?!subprocess-exited|metadata-generation).*", 1),
]


def first_error(log: str, output: str, build_folder: str) -> str:
    """`output` is what eb printed. Paths are shown from the top of the source."""
    # Commands are echoed with all their arguments, and a recipe with its text.
    lines = [line for line in log.splitlines() if not line.startswith("== ")]
    for pattern, count in _KINDS:
        for number, line in enumerate(lines):
            if re.fullmatch(pattern, line.strip()):
                indent = len(line) - len(line.lstrip())
                rest = [
                    more for more in lines[number + 1 : number + count] if more[indent:][:1] == " "
                ]
                text = "\n".join(part[indent:] for part in [line, *rest])
                return re.sub(rf"{re.escape(build_folder)}/([^/\s]+/){{4}}", "", text)[:2000]
    said = re.search(
        r"^(?:== FAILED: .*?unsuccessfully.*?: |ERROR: )(.*?)(?:\(took |^== |\Z)",
        output,
        re.M | re.S,
    )
    return (said[1] if said else "\n".join(output.splitlines()[-5:])).strip()[:2000]
