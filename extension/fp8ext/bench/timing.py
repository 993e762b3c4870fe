"""Timing in turns, so that what disturbs the machine hits every side alike."""

from __future__ import annotations

import math
import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

_SHORTEST_TURN = {"cpu": 0.002, "cuda": 0.02}  # seconds, beside which the clock and waiting vanish
_FEWEST_TURNS = 3


class Timing(NamedTuple):
    """Milliseconds for one call."""

    median: float
    low: float  # the first quartile
    high: float  # the third
    turns: int

    @classmethod
    def of(cls, taken: Sequence[float]) -> Timing:
        if len(taken) == 1:
            return cls(taken[0], taken[0], taken[0], 1)
        low, median, high = statistics.quantiles(taken, method="inclusive")
        return cls(median, low, high, len(taken))


def in_turns(
    works: Sequence[Callable[[], object]],
    device: torch.device,
    rounds: int,
    seconds_each: float = 4,
) -> list[Timing]:
    """Time `works` in shuffled turns. A slow one sits out some, to stay near `seconds_each`."""

    def seconds(work: Callable[[], object], calls: int) -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / calls

    times: list[list[float]] = [[] for _ in works]
    plans = []
    for work, taken in zip(works, times):
        first = seconds(work, 1)
        first = max(first if first > 0.1 else min(first, seconds(work, 1)), 1e-6)
        calls = math.ceil(_SHORTEST_TURN[device.type] / first)
        turns = max(int(seconds_each / (first * calls)), _FEWEST_TURNS)
        plans.append((work, calls, max(rounds // turns, 1), taken))
    shuffler = random.Random(0)
    for number in range(rounds):
        shuffler.shuffle(plans)  # or one side always meets the caches and heap that another left
        for work, calls, every, taken in plans:
            if number % every == 0:
                taken.append(seconds(work, calls) * 1e3)
    return [Timing.of(taken) for taken in times]


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()
