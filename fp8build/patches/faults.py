"""Whether an installed PyTorch has a fault that patches.toml knows."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from fp8build.patches.catalog import CatalogPatch
from fp8build.patches.check import FITTING
from fp8build.patches.reproducer import TorchEnvironment
from fp8build.patches.snapshot import Folder


class Fault(NamedTuple):
    certain: bool
    evidence: str


def in_python_files(patch: CatalogPatch, site_packages: Path) -> Fault | None:
    result = patch.check(Folder(site_packages).read(patch.paths))
    if result.status in FITTING or result.portable:
        return Fault(True, f"{patch.paths[0]} is not patched")
    return None if result.status == "upstream" else Fault(False, "its files are not the release's")


def by_reproducer(patch: CatalogPatch, torch: TorchEnvironment) -> Fault | None:
    if patch.reproducer is None:
        return Fault(False, "it has no reproducer")
    outcome, output = torch.reproduce(patch.reproducer)
    return Fault(outcome == "fails", output) if outcome in ("fails", "cannot run") else None
