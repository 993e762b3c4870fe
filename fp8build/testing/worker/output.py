"""Keeps only the end of what a test prints or logs, since pytest holds all of it in memory."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import Any

import pytest

_CAPTURED_BYTES = 2**20  # of one phase of a test
_REPORTED_CHARACTERS = 8000  # of each section of a failure's report


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: Any) -> Iterator[None]:
    """Capture into files where the project has asked for memory."""
    options = early_config.known_args_namespace
    if getattr(options, "capture", None) in ("sys", "tee-sys"):
        options.capture = "fd"
    yield


def _cut_captured_output() -> None:
    """Shorten the temporary files that capture the output, just before pytest reads them."""
    for stream in (1, 2):
        with contextlib.suppress(OSError):  # the test has closed it
            file = os.fstat(stream)
            is_temporary = stat.S_ISREG(file.st_mode) and file.st_nlink == 0
            if is_temporary and (cut := file.st_size - _CAPTURED_BYTES) > 0:
                end = os.pread(stream, _CAPTURED_BYTES, cut)
                os.ftruncate(stream, os.lseek(stream, 0, os.SEEK_SET))
                os.write(stream, f"({cut} bytes left out)\n".encode() + end)


def _uses(item: Any, *fixtures: str) -> bool:
    """Return whether a test reads its own output, which must then stay whole."""
    return not set(fixtures).isdisjoint(getattr(item, "fixturenames", ()))


@pytest.hookimpl(hookwrapper=True, trylast=True)
def _test_phase(item: Any) -> Iterator[None]:
    yield
    if not _uses(item, "capfd", "capfdbinary"):
        _cut_captured_output()


pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = _test_phase


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_make_collect_report() -> Iterator[None]:
    yield
    _cut_captured_output()


class _LogLimit:
    """A logging filter that empties one of pytest's handlers whenever it is full."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def filter(self, _: object) -> bool:
        if self.handler.stream.tell() > _CAPTURED_BYTES:
            self.handler.records.clear()
            self.handler.stream.truncate(self.handler.stream.seek(0))
        return True


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: Any) -> Iterator[None]:
    plugin = item.config.pluginmanager.get_plugin("logging-plugin")
    names = ["report_handler", *([] if _uses(item, "caplog") else ["caplog_handler"])]
    limits = [_LogLimit(getattr(plugin, name)) for name in names if hasattr(plugin, name)]
    for limit in limits:
        limit.handler.addFilter(limit)
    yield
    for limit in limits:
        limit.handler.removeFilter(limit)
    getattr(item, "_report_sections", []).clear()


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report: Any) -> None:
    """Drop the output from a report that all plugins have seen. pytest keeps it to the end."""
    kept = report.sections if report.failed else []
    report.sections = [(title, text[-_REPORTED_CHARACTERS:]) for title, text in kept]
