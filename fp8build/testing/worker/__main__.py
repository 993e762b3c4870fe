"""Runs pytest in the loaded module. The one argument is a JSON file that holds the job."""

from __future__ import annotations

import faulthandler
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest


class StackDumper:
    """Writes the stack on a crash or on SIGUSR1, in C, so also while a loop holds the GIL."""

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        faulthandler.register(signal.SIGUSR1, self._file, chain=True)  # and then it ends Python
        self.pytest_sessionstart()

    def pytest_sessionstart(self) -> None:
        faulthandler.enable(self._file)  # pytest has turned it to its own output


def main() -> int:
    sys.path[0] = str(Path(__file__).parents[3])  # only for these imports
    from fp8build.testing.worker import output, settings, subtests
    from fp8build.testing.worker.origins import OriginCheck
    from fp8build.testing.worker.recorder import Recorder

    del sys.path[0]
    job = json.loads(Path(sys.argv[1]).read_bytes())
    recorder, dumper = Recorder(job), StackDumper(job["stack"])
    origins = OriginCheck(job)
    sys.meta_path.insert(0, origins)
    plugins = [recorder, dumper, origins, output, settings, subtests]
    secret = re.compile(r"\$\{(FP8BUILD_ARGUMENT_\d+)\}")
    arguments = [secret.sub(lambda match: os.environ[match[1]], a) for a in job["arguments"]]
    code = int(pytest.main(settings.by_plugin_name(arguments), plugins=plugins))
    dumper.pytest_sessionstart()
    for name, message in origins.failures(has_failed=bool(code)):
        recorder.emit("result", id=name, outcome="failed", message=message)
    recorder.emit("end", code=code)
    return code


if __name__ == "__main__":
    sys.exit(main())
