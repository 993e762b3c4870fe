"""The build of one install prefix, as a job on the prefix's own kind of node."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, Optional

from pydantic import BaseModel

from fp8build.build import builder
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.matrix.load import load_matrix
from fp8build.recipes.stacks import stacks_of
from fp8build.store.publish import StagedBuild
from fp8build.util.errors import Unavailable


class BuildSpec(BaseModel):
    kind: Literal["build"] = "build"
    matrix: Path
    site: Optional[Path] = None
    inputs: str  # the matrix's checksum
    prefix: Prefix
    entries: list[str]
    eb_arguments: list[str]
    offline: bool


class StagedBuilds(BaseModel):
    entries: dict[str, StagedBuild]


def execute(spec: BuildSpec, logs: Path, cores: int | None) -> StagedBuilds:
    """`cores` is the limit that a scheduler has set."""
    matrix = load_matrix(spec.matrix, spec.site)
    if matrix.checksum() != spec.inputs:
        raise Unavailable("The matrix, the source or a patch has changed since the run began.")
    stacks = [stack for stack in stacks_of(matrix, spec.prefix) if stack.entry.id in spec.entries]
    arguments = [*([f"--parallel={cores}"] if cores else []), *spec.eb_arguments]
    tools = HostTools(spec.prefix, offline=spec.offline)
    return StagedBuilds(entries=builder.Builder(tools, lambda: logs, arguments).stage(stacks))
