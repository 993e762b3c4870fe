"""The work of a job, on its node. Its script runs `fp8build job FOLDER`."""

from __future__ import annotations

import functools
import os
import re
import signal
from pathlib import Path
from typing import Union

from pydantic import RootModel

from fp8build.build import builder
from fp8build.build.builder import BuildSpec
from fp8build.jobs.job import JobDir, JobSecrets
from fp8build.jobs.schedulers import new_schedulers
from fp8build.testing import cell, easyconfig
from fp8build.testing.easyconfig import EasyconfigSpec
from fp8build.testing.spec import CellSpec
from fp8build.util.errors import BadInput
from fp8build.util.files import tail
from fp8build.util.process import ignore_signal
from fp8build.util.records import read_record, write_record
from fp8build.util.scrub import Scrubber, private_logs
from fp8build.util.secrets import credentials_in

# A job starts from a clean environment, so any other variable comes from the node's setup.
_NOT_FOR_TESTS = re.compile(
    r"(PYTHON|PYTEST|LMOD|MODULE|EB|EASYBUILD|FP8BUILD|BASH|_).*"
    r"|LOADEDMODULES|LD_LIBRARY_PATH|SHLVL|(OLD)?PWD"
)


class _AnySpec(RootModel[Union[BuildSpec, CellSpec, EasyconfigSpec]]):
    """The spec of any job. Its `kind` says which."""


def run_job(job: JobDir) -> None:
    signal.signal(signal.SIGTERM, _stop)
    schedulers, cores = new_schedulers().values(), len(os.sched_getaffinity(0))
    allocation = next(filter(None, (scheduler.allocation() for scheduler in schedulers)), None)
    if allocation:
        cores = min(cores, allocation.cores or cores)  # not every site binds a job to its cores
        try:
            with job.started.open("x") as file:
                file.write(allocation.job_id)
        except FileExistsError:  # after a timeout, it was submitted twice
            return None
    stored = read_record(job.spec, _AnySpec)
    if stored is None:
        raise BadInput(f"{job.folder} is no job's folder.")
    spec, secrets = stored.root, JobSecrets.take()
    masked = secrets.masked | credentials_in(os.environ)  # also what the setup has read from a file
    with private_logs(job.folder, masked):
        if isinstance(spec, BuildSpec):
            os.environ.update(secrets.variables)
            staged = builder.execute(spec, job.folder, cores if allocation else None)
        elif isinstance(spec, EasyconfigSpec):
            easyconfig.execute(spec, job.folder, cores)
        else:
            theirs = tuple(start for each in schedulers for start in each.variable_prefixes)
            names = (n for n in os.environ if not _NOT_FOR_TESTS.fullmatch(n))
            env = {name: os.environ[name] for name in names if not name.startswith(theirs)}
            if masked:  # for the files that the tests write
                (job.folder / "work").chmod(0o700)
            on_start = functools.partial(write_record, job.progress, spec.result)
            cell.execute(spec, job.folder, cores, env, secrets.variables, on_start)
    if isinstance(spec, BuildSpec):
        return write_record(job.result, staged)
    result = spec.result
    result.job, result.ended = allocation.job_id if allocation else None, True
    result.log_tail = tail(Path(result.log)) if result.log else None
    result.scrub(Scrubber(masked).text)  # only here are the setup's secrets known
    return write_record(job.result, result)


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, ignore_signal)  # a second one must not stop the cleaning up
    raise KeyboardInterrupt
