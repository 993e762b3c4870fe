"""Compute capabilities, and what each CUDA toolkit can build."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from packaging.version import Version


class Capability(NamedTuple):
    major: int
    minor: int

    @classmethod
    def parse(cls, text: str) -> Capability:
        """Parse "9.0", "90", "sm_90" or "H100"."""
        if named := cls.of_gpu(text):
            return named
        match = re.fullmatch(r"(?:sm_)?([1-9]\d?)\.?(\d)(a|f|\+PTX)?", text.strip(), re.IGNORECASE)
        if match is None or f"{match[1]}.{match[2]}" not in _TOOLKITS:
            advice = f'Use one of {", ".join(_TOOLKITS)}, or a name such as "A100".'
            raise ValueError(f"{text!r} is not a compute capability.\n{advice}")
        plain = cls(int(match[1]), int(match[2]))
        if match[3]:
            raise ValueError(
                f'{text!r} has a suffix, which fp8build does not take.\nWrite "{plain}": '
                "the build has plain code for it, and PTX for newer GPUs."
            )
        return plain

    @classmethod
    def of_gpu(cls, name: str) -> Capability | None:
        """Look up a GPU by its name in Slurm or nvidia-smi, such as "nvidia_a100-sxm4-80gb"."""
        for capability, names in _GPUS.items():
            if re.search(rf"(?<![a-z0-9])({names})(?![a-z0-9])", name.lower()):
                return cls.parse(capability)
        return None

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @property
    def sm(self) -> str:
        return f"sm_{self.major}{self.minor}"

    def builds_with(self, toolkit: str) -> bool:
        first, dropped = _TOOLKITS[str(self)]
        return Version(first) <= Version(toolkit) < Version(dropped or "999")

    def runs(self, architectures: Iterable[str]) -> bool:
        """Return whether this GPU can run any of "sm_XY" (machine code) or "compute_XY" (PTX)."""
        for name in architectures:
            match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", name)
            if match:
                code = Capability(int(match[2]), int(match[3]))
                portable = match[1] == "compute" or code.major == self.major
                if code == self or (code < self and portable and match[4] != "a"):
                    return True
        return False


# For each capability, the first toolkit that builds for it and the first that no longer does.
_TOOLKITS = {
    "6.0": ("8.0", "13.0"),
    "6.1": ("8.0", "13.0"),
    "7.0": ("9.0", "13.0"),
    "7.5": ("10.0", None),
    "8.0": ("11.0", None),
    "8.6": ("11.1", None),
    "8.7": ("11.4", None),
    "8.9": ("11.8", None),
    "9.0": ("11.8", None),
    "10.0": ("12.8", None),
    "10.3": ("12.9", None),
    "11.0": ("13.0", None),
    "12.0": ("12.8", None),
    "12.1": ("12.9", None),
}

_GPUS = {
    "6.0": "p100",
    "7.0": "v100s?",
    "7.5": "t4",
    "8.0": "a100|a30|a800",
    "8.6": "a2|a10g?|a16|a40|(rtx)?a[4-6]000",
    "8.9": "l4|l40s?",
    "9.0": "g?h200|h100|h20|h800",
    "10.0": "g?b200|b100",
    "10.3": "g?b300",
}

DEFAULT_CAPABILITIES = (Capability(8, 0), Capability(8, 9), Capability(9, 0))

# From each of these toolkits on, the newest GCC that nvcc accepts.
_NEWEST_GCC = {"11.0": 9, "11.1": 10, "11.4": 11, "12.0": 12, "12.4": 13, "12.8": 14, "13.0": 15}


def newest_gcc(toolkit: str) -> int:
    return max(gcc for first, gcc in _NEWEST_GCC.items() if Version(first) <= Version(toolkit))
