"""Calls into the device's library. Its functions are those of device/c_api.cpp."""

from __future__ import annotations

import ctypes
from typing import Any

from simulated_gpu import cards

library: ctypes.CDLL


def load(path: str) -> None:
    """Load the simulation's part of torch, and with it the device and cuBLASLt's double."""
    global library
    library, card = ctypes.CDLL(path), cards.card()
    library.simulated_configure(10 * card.major + card.minor, cards.device_count())
    library.simulated_take_error.restype = ctypes.c_char_p


def call(name: str, *arguments: int) -> Any:
    """Call a function of the device, and return its integer or address, if any."""
    function = getattr(library, f"simulated_{name}")
    function.restype = ctypes.c_int64
    result = function(*map(ctypes.c_int64, arguments))
    if error := library.simulated_take_error():
        raise RuntimeError(error.decode())
    return result
