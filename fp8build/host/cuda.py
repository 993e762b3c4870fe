"""Compute capabilities, and what each CUDA toolkit can build."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from fp8build.util.files import read_text
from fp8build.util.process import capture


class Capability(NamedTuple):
    major: int
    minor: int

    @classmethod
    def parse(cls, text: str) -> Capability:
        """Parse a GPU's capability. The one that runs 9.0a is 9.0."""
        return Architecture.parse(text).capability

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
                portable = code.major == self.major or (match[1] == "compute" and not match[4])
                if code == self or (code < self and portable and match[4] != "a"):
                    return True
        return False


class Architecture(NamedTuple):
    """What nvcc is asked to build for a capability."""

    capability: Capability
    suffix: str = ""  # "a" runs on this capability alone, and "f" on the later ones of its family
    ptx: bool = False  # whether "+PTX" was asked for. The highest always gets it.

    @classmethod
    def parse(cls, text: str) -> Architecture:
        """Parse "9.0", "90", "sm_90a", "10.0f", "8.0+PTX" or "H100"."""
        if named := Capability.of_gpu(text):
            return cls(named)
        match = re.fullmatch(r"(?:sm_)?([1-9]\d?)\.?(\d)([af]?) *(\+ *ptx)?", text.strip().lower())
        if match is None or f"{match[1]}.{match[2]}" not in _TOOLKITS:
            advice = f'Use one of {", ".join(_TOOLKITS)}, or a name such as "A100".'
            raise ValueError(f"{text!r} is not a compute capability.\n{advice}")
        capability, (first, _) = Capability(int(match[1]), int(match[2])), _SUFFIXES[match[3]]
        if capability.major < first:
            cause = f"{text!r} has a suffix that exists only from {first}.0 on."
            raise ValueError(f'{cause}\nWrite "{capability}".')
        return cls(capability, match[3], bool(match[4]))

    def __str__(self) -> str:
        """Return it as EasyBuild writes it, which is never with +PTX."""
        return f"{self.capability}{self.suffix}"

    @property
    def sm(self) -> str:
        return self.capability.sm + self.suffix

    def builds_with(self, toolkit: str) -> bool:
        has_suffix = Version(_SUFFIXES[self.suffix][1]) <= Version(toolkit)
        return has_suffix and self.capability.builds_with(toolkit)


def distinct(architectures: Iterable[Architecture]) -> tuple[Architecture, ...]:
    """Return them in order, and each once. One with +PTX replaces the same without."""
    return tuple({str(item): item for item in sorted(architectures)}.values())


# For each suffix, the first major capability that has it and the first toolkit that knows it.
_SUFFIXES = {"": (0, "0"), "a": (9, "12.0"), "f": (10, "12.9")}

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


def driver() -> str | None:
    """Return the version of this host's GPU driver."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    output = read_text(Path("/sys/module/nvidia/version")) or capture(query, timeout=30).stdout
    match = re.match(r"\d+(\.\d+)+", output)
    return match[0] if match else None
