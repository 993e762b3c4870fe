"""Runs one cell's tests in its loaded module, on the host where it is called."""

from __future__ import annotations

import json
import platform
import re
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

from fp8build.host.cuda import driver
from fp8build.host.naming import root_in
from fp8build.host.tools import HostTools, loaded_environment
from fp8build.results import CaseResult, CellResult, Gpu
from fp8build.store.builds import BuildStore
from fp8build.testing import evidence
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
    cores: int,
    setup: Mapping[str, str],
    secrets: Mapping[str, str],
    on_start: Callable[[], None],
) -> None:
    """Run the tests, and fill in the spec's result. `setup` has the node's own variables."""
    result = spec.result
    result.host, result.processor, result.driver = socket.gethostname(), processor(), driver()
    result.threads = cores
    python = spec.root(spec.python) / "bin" / "python"
    try:
        env = _load(spec, setup)
        env.update(dict.fromkeys(_THREADS, str(result.threads)))
        env["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads are slow on a shared node
        env.update({**spec.env, **secrets})
        for name in spec.secrets.keys() - secrets.keys():
            raise Unavailable(f"{name} has not reached the job through its environment.")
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
        (rule.tests, rule.reason)
        for rule in spec.exclusions
        if not rule.capabilities or capability in rule.capabilities
    ]
    job = PytestRun(
        *(python, spec.arguments, env, folder, spec.timeout, spec.root(spec.load[-1])),
        installed=spec.installed,
        paths=spec.paths,
        left_out=spec.left_out,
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
        result.tests, result.deselected = supervisor.results, len(supervisor.deselected)
    result.backends = result.passing_backends
    evidence.count_gpu_tests(spec, result)
    evidence.forget_retired_failures(spec, result, set(supervisor.deselected))
    if spec.bench:
        result.bench = run_bench(spec.bench, env, folder, spec.bench_timeout)


def _load(spec: CellSpec, extra_env: Mapping[str, str]) -> dict[str, str]:
    """Load exactly the spec's builds, although another run may be replacing them."""
    tools, recorded = HostTools(spec.prefix), spec.lmod and spec.lmod.exists() and spec.lmod
    modules_cmd = recorded or tools.require(tools.module_tool).program
    store, name_of = BuildStore(spec.prefix), spec.prefix.naming.name
    own = [item for item in spec.installations if not item.module.of_site]
    roots = {name_of(item.module): item.root for item in own}
    for _ in range(3):
        for item in spec.installations:
            if store.module_file(item) is None:
                build = f"The build of {item.module} in {item.root}"
                raise Unavailable(f"{build} is gone, or out of sight.")
        path = store.module_path(spec.installations)
        env = loaded_environment(modules_cmd, spec.prefix, spec.load, path, extra_env)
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


def _find_gpu(python: Path, env: dict[str, str], result: CellResult) -> None:
    probe = capture([python, _PROBE], env=env, timeout=600)
    lines = [line for line in probe.stdout.splitlines() if line.startswith('{"')]
    if probe.returncode or not lines:
        raise Failed(f"PyTorch does not work in the loaded module:\n{stderr_tail(probe, 12)}")
    found = json.loads(lines[-1])
    result.no_gpu = found.get("no_gpu")
    result.gpu = None if result.no_gpu else Gpu(**found)
