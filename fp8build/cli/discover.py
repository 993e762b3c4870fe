"""Looks for a site's PyTorch modules and GPU nodes."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from fp8build.host.cuda import Capability
from fp8build.host.interpreter import Interpreter, inspect_interpreter
from fp8build.host.module import Module
from fp8build.host.naming import hierarchy_levels, root_in
from fp8build.host.prefix import Prefix
from fp8build.jobs.schedulers import slurm
from fp8build.recipes.layout import is_generated
from fp8build.util import progress
from fp8build.util.errors import Unavailable


@dataclass(frozen=True)
class GpuKind:
    name: str  # for its node in a matrix
    capability: Capability | None  # None if nothing tells
    sbatch: tuple[str, ...]


def pytorch_modules(prefix: Prefix) -> list[Module]:
    """Those that EasyBuild has installed from a recipe that is not fp8build's, oldest first."""
    found = set()
    for top in dict.fromkeys([prefix.module_path, *prefix.site_modules]):
        folders = [prefix.naming.entry(top) / "PyTorch"]
        folders += hierarchy_levels(top, "PyTorch") if prefix.naming.hierarchical else ()
        files = (file for folder in folders for file in folder.glob("[0-9]*") if file.is_file())
        for root in filter(None, map(root_in, files)):
            recipes = (one for one in root.glob("easybuild/PyTorch-*.eb") if not is_generated(one))
            for module in filter(None, (Module.of_easyconfig(one.name) for one in recipes)):
                with contextlib.suppress(InvalidVersion):
                    release = Version(module.version).release
                    if len(release) == 3 and release >= (1, 11):
                        found.add(module)
    return sorted(found, key=lambda module: (Version(module.version), module.stem))


def interpreter_on_path() -> Interpreter | None:
    for program in filter(None, map(shutil.which, ("python", "python3"))):
        with contextlib.suppress(ValueError):
            return inspect_interpreter(Path(program).absolute())
    return None


def gpu_kinds() -> list[GpuKind]:
    """One for each model of GPU, in the partition that has the fewest other kinds."""
    try:
        offers = list(_offers())
    except Unavailable as error:
        progress.say(f"warning: no GPU nodes are listed, since {error}", "yellow")
        return []
    kinds: dict[str, GpuKind] = {}
    for _, kind in sorted(offers, key=lambda offer: sum(name == offer[0] for name, _ in offers)):
        kinds.setdefault(kind.name, kind)
    return sorted(kinds.values(), key=lambda kind: (kind.capability or (99, 0), kind.name))


def _offers() -> Iterator[tuple[str, GpuKind]]:
    for partition, resources, features in slurm.partitions():
        for model in re.findall(r"(?:^|,)gpu(?::([^:,(]+))?:\d+", resources):
            if re.search(r"\d+g\.\d+gb", model):
                continue  # a slice of a GPU
            options = [f"--partition={partition}", f"--gres=gpu{':' * bool(model)}{model}:1"]
            # Where the resource has no type, a feature or the partition often names the model.
            feature = next(filter(Capability.of_gpu, features.split(",")), None)
            if feature and not model:
                options.append(f"--constraint={feature}")
            labels = [label for label in (model, feature, partition) if label]
            capability = next(filter(None, map(Capability.of_gpu, labels)), None)
            name = re.sub(r"[^\w.-]|^[^a-z0-9]+", "", labels[0].lower(), flags=re.ASCII)[:40]
            yield partition, GpuKind(name or "gpu", capability, tuple(options))
