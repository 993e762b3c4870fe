"""Toy projects under the supervisor. A copy of their package is a mock of its installation."""

import re
import shutil
import subprocess
import sys

from fp8build.matrix.load import load_matrix
from fp8build.matrix.pytest_paths import gather_tests
from fp8build.results import CellResult, Results
from fp8build.testing.supervisor import PytestRun, Supervisor
from fp8build.testing.workdir import write_workdir
from fp8build.util.process import clean_environment
from support import toy_matrix

# Loading this venv's plugins takes longer than the tests.
NO_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def supervised(folder, tests, *, package="toy", forgotten=(), env=NO_PLUGINS, **keys):
    """The cell of the project in `folder`/src, whose build has left out the `forgotten` names."""
    site = folder / "module/lib/python3/site-packages"
    ignore = shutil.ignore_patterns(*forgotten)
    shutil.copytree(folder / "src" / package, site / package.rpartition("/")[2], ignore=ignore)
    suite = gather_tests(
        *load_matrix(toy_matrix(folder, tests=tests, version="1.0", **keys)).packages
    )
    work = write_workdir(suite, folder / "module", folder / "cell/work")
    path = ":".join(filter(None, [env.get("PYTHONPATH"), str(site)]))
    env = {**clean_environment(), **env, "PYTHONPATH": path}
    job = PytestRun(
        *(sys.executable, work.arguments, env, folder / "cell", 60, folder / "module"),
        installed=work.installed,
        paths=work.paths,
        left_out=work.left_out,
    )
    (supervisor := Supervisor(job)).run()
    cell = CellResult(id="toy@local", tests=supervisor.results)
    cell.deselected = len(supervisor.deselected)
    Results(format=1, cells=[cell]).judge()
    return cell


def counts_in(output):
    """The counts in pytest's last line. An xfail that is not strict and passes has passed."""
    pattern = r"(\d+) (passed|xpassed|failed|skipped|xfailed|deselected|error)"
    counts = {}
    for number, outcome in re.findall(pattern, output.strip().splitlines()[-1]):
        outcome = outcome.replace("xpassed", "passed")
        counts[outcome] = counts.get(outcome, 0) + int(number)
    return counts


def counts_of(cell):
    return {name: n for name, n in {**cell.counts, "deselected": cell.deselected}.items() if n}


def plain_pytest(folder, tests, env):
    command = [sys.executable, "-m", "pytest", *tests]
    env = {**clean_environment(), **env}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr
