"""The errors that fp8build reports without a traceback, one class for each exit code."""

FETCH_FIRST = "Run fp8build fetch where there is a network."


class Error(Exception):
    """An error whose message is for the user."""

    exit_code = 1


class Failed(Error):
    """A build or a check failed."""


class BadInput(Error):
    """The command line or a file that the user wrote is wrong."""

    exit_code = 2


class Unavailable(Error):
    """Nothing failed, but something that was asked for could not run."""

    exit_code = 3
