"""Makes global state safe for threads that each run a model."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

_Value = TypeVar("_Value")


def once(function: Callable[..., None]) -> Callable[..., None]:
    """Run `function` once for the same arguments. Other threads wait until it has returned."""
    cached, lock = functools.cache(function), threading.RLock()

    @functools.wraps(function)
    def call(*args: Any) -> None:
        with lock:
            cached(*args)

    return call


def values_of(table: weakref.WeakValueDictionary[Any, _Value]) -> list[_Value]:
    """Return the table's values, which iterating would not while another thread adds one."""
    references: list[Any] = table.valuerefs()
    return [value for reference in references if (value := reference()) is not None]
