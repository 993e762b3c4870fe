"""A cell that is one easyconfig: its patches are checked, and then stock eb builds it."""

from __future__ import annotations

import socket
from pathlib import Path
from typing import Literal, Optional

from pydantic import BaseModel

from fp8build.build.log import first_error
from fp8build.host import easybuild
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import module_tool
from fp8build.host.tools import HostTools
from fp8build.patches.catalog import load_catalog
from fp8build.patches.easyconfig import read_easyconfigs
from fp8build.patches.releases import Releases
from fp8build.patches.series import Series
from fp8build.results import CaseResult, CellResult, Gpu
from fp8build.testing.cell import driver, processor
from fp8build.util.errors import BadInput, Failed
from fp8build.util.files import read_text
from fp8build.util.process import capture


class EasyconfigSpec(BaseModel):
    kind: Literal["recipe"] = "recipe"
    result: CellResult
    recipe: Path
    prefix: Prefix  # a scratch prefix
    robot: list[Path]
    capability: Optional[str]
    eb_arguments: list[str]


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
        result.tests = _patches(spec, robot)
    except (BadInput, Failed) as error:
        result.tests = [CaseResult(id="recipe::read", outcome="failed", message=str(error))]
    if all(test.outcome != "failed" for test in result.tests):
        result.tests.append(_build(spec, robot, folder, cores))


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


def _build(spec: EasyconfigSpec, robot: list[Path], folder: Path, cores: int) -> CaseResult:
    prefix = spec.prefix
    with prefix.locked():  # two of its recipes may need the same dependency
        before = prefix.software.glob(f"*/*/easybuild/{spec.recipe.name}")
        stamps = {path: path.stat().st_ctime_ns for path in before}
        code = easybuild.build(
            spec.recipe,
            prefix,
            robot_paths=robot,
            capabilities=(),
            modules_cmd=HostTools(prefix).provide(module_tool(prefix.naming)).program,
            logs=folder,
            extra=[f"--parallel={cores}", *spec.eb_arguments],
            on_step=lambda _: None,
            module_path=prefix.module_paths,
        )
        records = prefix.software.glob("*/*/easybuild/*.eb")
        text = read_text(spec.recipe)
        made = any(read_text(p) == text and p.stat().st_ctime_ns != stamps.get(p) for p in records)
    output = folder / "eb.out"
    spec.result.log = str(log := max(folder.glob("easybuild-*-*.log"), default=output))
    if code == 0 and made:
        spec.result.log = str(output)
        return CaseResult(id="eb::build, test and sanity check", outcome="passed")
    cause = first_error(read_text(log), read_text(output), str(prefix.build))
    message = cause if code else "eb ended well, but did not install it."
    return CaseResult(id="eb::build, test and sanity check", outcome="failed", message=message)
