"""Runs all of a unittest's subtests. Before pytest 9, one that skips hides those after it."""

from __future__ import annotations

import functools
from typing import Any

import pytest


def pytest_runtest_setup(item: Any) -> None:
    """Complete the item as unittest's TestResult, unless pytest or a plugin has."""
    if hasattr(item, "addSuccess") and not hasattr(item, "addSubTest"):
        item.addSubTest, item.failfast = functools.partial(_add_subtest, item), False
        item.addSkip = functools.partial(_add_skip, item, item.addSkip)


def _add_subtest(item: Any, test: Any, subtest: Any, error: Any) -> None:
    """Make the first failure the test's result, in place of any skip."""
    if error and not _has_failed(item):
        item._excinfo = []
        item.addFailure(test, error)


def _add_skip(item: Any, add: Any, test: Any, reason: str) -> None:
    if not item._excinfo:  # pytest would take a second result for that of the teardown
        add(test, reason)


def _has_failed(item: Any) -> bool:
    skips = pytest.skip.Exception, pytest.xfail.Exception
    return any(not error.errisinstance(skips) for error in item._excinfo or ())
