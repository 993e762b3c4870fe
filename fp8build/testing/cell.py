"""Runs one cell's tests in its loaded module, on the host where it is called."""

from __future__ import annotations

import json
import platform
import re
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

from fp8build.host.module_load import loaded_environment
from fp8build.host.naming import root_in
from fp8build.host.tools import HostTools
from fp8build.matrix.globs import matcher
from fp8build.results import CaseResult, CellResult, Gpu
from fp8build.store.builds import BuildStore
from fp8build.testing.bench import run_bench
from fp8build.testing.spec import CellSpec
from fp8build.testing.supervisor import PytestRun, Supervisor
from fp8build.util.errors import Failed, Unavailable
from fp8build.util.files import read_text
from fp8build.util.process import capture, stderr_tail

_PROBE = Path(__file__).with_name("probe.py")
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def execute(
    spec: CellSpec,
    folder: Path,
    threads: int,
    setup_env: Mapping[str, str],
    on_start: Callable[[], None],
) -> None:
    """Fill in the spec's result, as far as the tests get."""
    result = spec.result
    result.host, result.processor, result.driver = socket.gethostname(), processor(), driver()
    result.threads = threads
    python = spec.root(spec.python) / "bin" / "python"
    try:
        env = _load(spec, setup_env)
        env.update(dict.fromkeys(_THREADS, str(result.threads)))
        env["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads crawl on a node that others use
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        env.update(spec.env)
        _find_gpu(python, env, result)
    except Failed as error:
        result.tests = [CaseResult(id="(module load)", outcome="failed", message=str(error))]
        return
    except Unavailable as error:
        result.error = str(error)
        return
    if result.gpu is None:
        env["CUDA_VISIBLE_DEVICES"] = ""  # so that tests skip a GPU that torch cannot use

    capability = result.capability or (result.gpu and result.gpu.capability)
    excluded = [
        (one.tests, one.reason)
        for one in spec.exclusions
        if not one.capabilities or capability in one.capabilities
    ]
    job = PytestRun(
        *(python, spec.arguments, env, folder, spec.timeout, spec.root(spec.load[-1])),
        installed=spec.installed,
        retries=spec.retries,
        exclusions=excluded,
        only_excluded=spec.audit,
    )
    result.log = str(job.log)
    on_start()
    supervisor = Supervisor(job)
    try:
        supervisor.run()
    finally:
        result.tests = supervisor.results
    result.backends = result.passing_backends
    if result.gpu and spec.gpu_tests:
        passed = [test.id for test in result.tests if test.outcome == "passed"]
        result.gpu.tests_passed = len(list(filter(matcher(spec.gpu_tests), passed)))
    if spec.bench:
        result.bench = run_bench(spec.bench, env, folder, spec.bench_timeout)


def _load(spec: CellSpec, more: Mapping[str, str]) -> dict[str, str]:
    """Loads the very builds that the spec names, though another run may be replacing them."""
    here = spec.lmod and spec.lmod.exists() and spec.lmod
    tools = HostTools(spec.prefix)
    lmod = here or tools.require(tools.module_tool).program
    store, name_of = BuildStore(spec.prefix), spec.prefix.naming.name
    own = [one for one in spec.installations if not one.module.of_site]
    roots = {name_of(one.module): one.root for one in own}
    for _ in range(3):
        for one in spec.installations:
            if store.module_file(one) is None:
                raise Unavailable(
                    f"The build of {one.module} in {one.root} is gone, or out of sight."
                )
        path = store.module_path(spec.installations)
        env = loaded_environment(lmod, spec.prefix, spec.load, path, more)
        files = dict(zip(env["LOADEDMODULES"].split(":"), map(Path, env["_LMFILES_"].split(":"))))
        loaded = {value for name, value in env.items() if name.startswith("EBROOT")}
        wrong = [name for name in files if name in roots and str(roots[name]) not in loaded]
        if not wrong:
            file = files[name_of(spec.load[-1])]
            spec.result.module_file, spec.result.module_root = str(file), str(root_in(file))
            return env
    tool = spec.prefix.naming.tool
    raise Failed(f"{tool} loads {files[wrong[0]]}, which is not the build in {roots[wrong[0]]}.")


def processor() -> str:
    """Return the model name, which neither platform nor psutil gives on Linux."""
    model = re.search(r"^model name\s*: (.*)", read_text(Path("/proc/cpuinfo")), re.MULTILINE)
    return model[1] if model else platform.machine()


def driver() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    said = read_text(Path("/sys/module/nvidia/version")) or capture(query, timeout=30).stdout
    match = re.match(r"\d+(\.\d+)+", said)
    return match[0] if match else None


def _find_gpu(python: Path, env: dict[str, str], result: CellResult) -> None:
    probe = capture([python, _PROBE], env=env, timeout=600)
    lines = [line for line in probe.stdout.splitlines() if line.startswith('{"')]
    if probe.returncode or not lines:
        raise Failed(f"PyTorch does not work in the loaded module:\n{stderr_tail(probe, 12)}")
    found = json.loads(lines[-1])
    result.no_gpu = found.get("no_gpu")
    result.gpu = None if result.no_gpu else Gpu(**found)
