"""A cell that is one easyconfig: its patches are checked, and then stock eb builds it."""

from __future__ import annotations

import contextlib
import re
import socket
from pathlib import Path
from typing import Literal, Optional

from pydantic import BaseModel

from fp8build.build.log import failed_tests, first_error
from fp8build.host import easybuild
from fp8build.host.cuda import DEFAULT_CAPABILITIES, Architecture, Capability, driver
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import module_tool
from fp8build.host.tools import HostTools
from fp8build.patches.catalog import load_catalog
from fp8build.patches.easyconfig import read_easyconfigs
from fp8build.patches.releases import Releases
from fp8build.patches.series import Series
from fp8build.results import CaseResult, CellResult, Gpu
from fp8build.testing.cell import processor
from fp8build.testing.hangs import Hang, HangDetector
from fp8build.util.errors import BadInput, Failed, Unavailable
from fp8build.util.files import read_text
from fp8build.util.process import capture

TEST_SECONDS = 1800.0  # as long as PyTorch's own runner waits
_BUILD = "eb::build, test and sanity check"
# A site may skip these when it installs, but then nothing would show that the easyconfig works.
_CHECKS = [
    f"--disable-{key}" for key in ("ignore-checksums", "skip-test-step", "skip-sanity-check")
]


class EasyconfigSpec(BaseModel):
    kind: Literal["recipe"] = "recipe"
    result: CellResult
    recipe: Path
    prefix: Prefix  # a scratch prefix
    robot: list[Path]
    capability: Optional[str]
    eb_arguments: list[str]
    timeout: float = TEST_SECONDS  # for which its tests may be silent
    offline: bool = False


def execute(spec: EasyconfigSpec, folder: Path, cores: int) -> None:
    result = spec.result
    result.host, result.processor, result.driver = socket.gethostname(), processor(), driver()
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    name, comma, capability = capture(query).stdout.partition("\n")[0].rpartition(", ")
    result.gpu = Gpu(name=name, capability=capability) if comma else None
    result.no_gpu = None if comma else "nvidia-smi shows none"
    if spec.capability not in (None, capability):
        result.error = f"The node declares capability {spec.capability}, and has no such GPU."
        return
    robot = [*spec.robot, *easybuild.robot_paths()]
    try:
        capabilities = _capabilities(spec)
        result.tests = _patches(spec, robot)
    except Unavailable as error:
        result.error = str(error)
        return
    except (BadInput, Failed) as error:
        result.tests = [CaseResult(id="recipe::read", outcome="failed", message=str(error))]
    if all(test.outcome != "failed" for test in result.tests):
        result.tests += _build(spec, robot, capabilities, folder, cores)


def _capabilities(spec: EasyconfigSpec) -> list[Architecture]:
    """Return what to build CUDA code for: the node's GPU, unless the site has chosen."""
    if "cuda-compute-capabilities" in easybuild.site_config():
        return []
    gpu = DEFAULT_CAPABILITIES[0]  # every toolkit builds for it
    with contextlib.suppress(ValueError):
        gpu = Capability.parse(spec.result.gpu.capability) if spec.result.gpu else gpu
    toolkit = re.search(r"-CUDA-(\d+\.\d+)", spec.recipe.name)
    if spec.result.gpu and toolkit and not gpu.builds_with(toolkit[1]):
        raise Unavailable(f"CUDA {toolkit[1]} cannot build for this node's capability {gpu}.")
    return [Architecture(gpu)]


def _patches(spec: EasyconfigSpec, robot: list[Path]) -> list[CaseResult]:
    """Check the easyconfig's patches, if its source is here. Otherwise eb will find out."""
    site = spec.prefix.parent or spec.prefix
    recipe = read_easyconfigs([spec.recipe])[0]
    series = Series(recipe, [site.sources, *robot], load_catalog(Path("/")))
    return [
        CaseResult(
            id=f"patches::{row.patch}",
            outcome="failed" if row.exit_code == 1 else "skipped" if row.exit_code else "passed",
            message="\n".join(row.details) if row.exit_code else None,
        )
        for row in series.check(None, Releases(site, offline=True))
    ]


def _build(
    spec: EasyconfigSpec,
    robot: list[Path],
    capabilities: list[Architecture],
    folder: Path,
    cores: int,
) -> list[CaseResult]:
    """Run eb. Return a result for each test that has failed, and one for the build as a whole."""
    prefix, output = spec.prefix, folder / "eb.out"
    whole, code = CaseResult(id=_BUILD, outcome="passed"), None
    # An eb that was ended leaves its lock, and the prefix's own is enough.
    options = ["--rebuild", "--ignore-locks", "--zip-logs=", f"--parallel={cores}", *_CHECKS]
    options += ["--fixed-installdir-naming-scheme"]  # so that the installation is found
    with prefix.locked():  # two of its recipes may need the same dependency
        before = _installations(spec)
        try:
            code = easybuild.build(
                spec.recipe,
                prefix,
                robot_paths=robot,
                capabilities=capabilities,
                modules_cmd=HostTools(prefix).provide(module_tool(prefix.naming)).program,
                logs=folder,
                extra=[*options, *spec.eb_arguments],
                on_step=HangDetector(spec.timeout).check,
                module_path=prefix.module_paths,
                kind="of site",
                offline=spec.offline,
            )
        except Hang as hang:
            whole.outcome, whole.message = "timeout", str(hang)
        made = [path for path, _ in _installations(spec) - before] if code == 0 else []
        logs = (made[0] if made else folder).glob("easybuild-*-*.log")
        log = max(logs, key=lambda path: path.stat().st_mtime, default=output)
        failed = failed_tests(log)
    if code:
        cause = first_error(log, output, prefix.build)
        whole.outcome, whole.message = "failed", cause or f"eb ended with code {code}."
    elif code == 0 and not made:
        whole.outcome, whole.message = "failed", "eb ended well, but did not install it."
    spec.result.log = str(log if failed or whole.message else output)
    tests = (CaseResult(id=f"tests::{n}", outcome="failed", message=m) for n, m in failed.items())
    return [*tests, whole]


def _installations(spec: EasyconfigSpec) -> set[tuple[Path, int]]:
    """Return each folder in which eb keeps a copy of the easyconfig, and the copy's time."""
    copies, text = spec.prefix.software.glob("*/*/easybuild/*.eb"), read_text(spec.recipe)
    return {(copy.parent, copy.stat().st_ctime_ns) for copy in copies if read_text(copy) == text}
