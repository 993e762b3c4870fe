"""The cards that can be simulated, and the variables that choose one."""

from __future__ import annotations

import os
from typing import NamedTuple

MAX_DEVICES = 4


class Card(NamedTuple):
    name: str
    major: int
    minor: int
    multi_processor_count: int  # for torch's heuristics; our kernels are told of one
    total_memory: int = 8 * 2**30  # it is the host's, so programs should plan with little


CARDS = {
    "a100": Card("Simulated A100", 8, 0, 108),
    "l40s": Card("Simulated L40S", 8, 9, 142),
    "h100": Card("Simulated H100", 9, 0, 132),
    "b200": Card("Simulated B200", 10, 0, 148),
}


def card() -> Card:
    return CARDS[os.environ.get("SIMULATED_GPU", "h100")]


def device_count() -> int:
    """Return the number of devices: 0 without $SIMULATED_GPU, less under $CUDA_VISIBLE_DEVICES."""
    count = int(os.environ.get("SIMULATED_GPU_COUNT", 2)) if "SIMULATED_GPU" in os.environ else 0
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        count = min(count, sum(index.strip().isdigit() for index in visible.split(",")))
    return min(count, MAX_DEVICES)
