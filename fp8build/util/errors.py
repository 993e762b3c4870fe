"""One error class for each exit code."""

from __future__ import annotations

FETCH_FIRST = "Run fp8build fetch where there is a network."


class Error(Exception):
    """Something to tell the user, without a traceback."""

    exit_code = 1


class Failed(Error):
    """A build or a check failed."""


class BadInput(Error):
    """The command line or a file that the user wrote is wrong."""

    exit_code = 2


class Unavailable(Error):
    """Nothing failed, but something that was asked for could not run."""

    exit_code = 3
