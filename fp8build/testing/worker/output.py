"""Keeps only the end of what a test prints, since pytest holds all of it in memory."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from typing import Any

import pytest

_CAPTURED_BYTES = 2**20  # of one phase of a test
_REPORTED_CHARACTERS = 8000  # of each section of a failure's report


@pytest.hookimpl(hookwrapper=True, trylast=True)
def _cut_captured_output() -> Iterator[None]:
    """Shorten the temporary files that capture the output, just before pytest reads them."""
    yield
    for stream in (1, 2):
        try:
            file = os.fstat(stream)
            is_temporary = stat.S_ISREG(file.st_mode) and file.st_nlink == 0
            if is_temporary and (cut := file.st_size - _CAPTURED_BYTES) > 0:
                end = os.pread(stream, _CAPTURED_BYTES, cut)
                os.ftruncate(stream, os.lseek(stream, 0, os.SEEK_SET))
                os.write(stream, f"({cut} bytes left out)\n".encode() + end)
        except OSError:  # the test has closed it
            continue


pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = _cut_captured_output
pytest_make_collect_report = _cut_captured_output


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report: Any) -> None:
    """Drop the output from a report that all plugins have seen. pytest keeps it to the end."""
    kept = report.sections if report.failed else []
    report.sections = [(title, text[-_REPORTED_CHARACTERS:]) for title, text in kept]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: Any) -> Iterator[None]:
    yield
    getattr(item, "_report_sections", []).clear()
