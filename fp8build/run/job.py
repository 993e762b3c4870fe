"""What a job's script runs. The one argument is the job's folder."""

from __future__ import annotations

import json
import os
import re
import signal
import sys
from pathlib import Path

from fp8build.build import trees
from fp8build.jobs.job import JobDir
from fp8build.testing import cell, easyconfig
from fp8build.testing.spec import CellSpec
from fp8build.util.errors import Error
from fp8build.util.files import tail
from fp8build.util.records import write_record
from fp8build.util.scrub import Scrubber, secrets_in

# A job starts from a clean environment, so any other variable comes from the node's setup.
_NOT_FOR_TESTS = re.compile(
    r"(SLURM|SBATCH|PYTHON|PYTEST|LMOD|MODULE|EB|EASYBUILD|FP8BUILD|BASH|_).*"
    r"|LOADEDMODULES|LD_LIBRARY_PATH|SHLVL|(OLD)?PWD"
)


def allocated_cores() -> int:
    """Not every site binds a job to its cores."""
    given = os.environ.get("SLURM_CPUS_ON_NODE", "")
    cores = len(os.sched_getaffinity(0))
    return min(cores, int(given)) if given.isdigit() else cores


def _is_first(job: JobDir, id: str) -> bool:
    """If sbatch timed out, the job may have been submitted twice."""
    try:
        with job.started.open("x") as file:
            file.write(id)
    except FileExistsError:
        return False
    return True


def main(job: JobDir) -> None:
    id = os.environ.get("SLURM_JOB_ID")
    if id and not _is_first(job, id):
        return
    document = json.loads(job.order.read_bytes())
    if document["kind"] == "build":
        write_record(
            job.result, trees.execute(trees.BuildSpec(**document), job.folder, allocated_cores())
        )
        return
    if document["kind"] == "recipe":
        recipe_order = easyconfig.EasyconfigSpec(**document)
        result, secrets = recipe_order.result, set()
        easyconfig.execute(recipe_order, job.folder, allocated_cores())
    else:
        order = CellSpec(**document)
        result, secrets = order.result, secrets_in(order.env)
        more = {key: text for key, text in os.environ.items() if not _NOT_FOR_TESTS.fullmatch(key)}
        cell.execute(
            order,
            job.folder,
            threads=allocated_cores(),
            more=more,
            on_start=lambda: write_record(job.progress, result),
        )
    result.job, result.ended = id, True
    result.log_tail = tail(Path(result.log)) if result.log else None
    result.scrub(Scrubber(secrets).text)  # only here are the setup's secrets known
    write_record(job.result, result)


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not stop the cleaning up
    raise KeyboardInterrupt


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _stop)
    try:
        main(JobDir(Path(sys.argv[1])))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGTERM)
    except (Error, OSError) as error:
        sys.exit(str(error))
