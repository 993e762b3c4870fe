"""Timing in turns, so that what disturbs the machine hits every side alike."""

from __future__ import annotations

import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch


def median_ms(
    works: Sequence[Callable[[], object]], device: torch.device, rounds: int
) -> list[float]:
    def wait() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    calls = 20 if device.type == "cuda" else 1  # so that waiting for the GPU does not count
    times: list[list[float]] = [[] for _ in works]
    turns, shuffler = list(zip(works, times)), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(turns)  # or one side always meets the caches and heap that another left
        for work, taken in turns:
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            wait()
            taken.append((time.perf_counter() - start) * 1e3 / calls)
    return [statistics.median(taken) for taken in times]


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
