"""Packs the source of a hotfix module: torch's files, the patches and the installer."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from fp8build.host.interpreter import Interpreter
from fp8build.host.module import Module
from fp8build.patches.catalog import CatalogPatch
from fp8build.patches.hotfix.loader import fingerprint
from fp8build.patches.releases import Releases, of_same_minor
from fp8build.patches.reproducer import TorchEnvironment
from fp8build.patches.snapshot import Folder, Snapshot, is_python
from fp8build.sources.package import SourceTar
from fp8build.sources.tree import File
from fp8build.util.errors import Failed


def originals(
    torch: Path, release: str, fixes: Sequence[CatalogPatch], releases: Releases
) -> Snapshot:
    """What `fixes` change: Python files as they are installed, others from the release's source."""
    paths = {path for fix in fixes for path in fix.paths}
    python = set(filter(is_python, paths))
    snapshot = Folder(torch.parent).read(python)
    snapshot.installed = False
    if compiled := paths - python:
        found = releases.read(of_same_minor(release), compiled).files
        snapshot.files.update({path: found[path] for path in compiled if path in found})
    snapshot.files = {path: file for path, file in snapshot.files.items() if path in paths}
    return snapshot


def installer(torch: Path, standard: int, fixes: Sequence[CatalogPatch]) -> dict[str, File]:
    """The files that turn a folder of patched sources into a hotfix, by `python install.py DIR`."""
    paths = sorted({path for fix in fixes for path in fix.paths})
    python = list(filter(is_python, paths))
    manifest = {
        "torch": os.path.realpath(torch),
        "fingerprint": fingerprint(str(torch), python),
        "standard": standard,
        "python": python,
        "compiled": [path for path in paths if not is_python(path)],
    }
    files = {
        name: Path(__file__).with_name(name).read_bytes() for name in ("install.py", "loader.py")
    }
    files["hotfix.json"] = json.dumps(manifest, indent=1).encode()
    return {name: File(content, False) for name, content in files.items()}


def pack(
    module: Module, interpreter: Interpreter, fixes: Sequence[CatalogPatch], releases: Releases
) -> tuple[SourceTar, list[str]]:
    """The source of a hotfix for this torch's faults, and its reproducers for a shell."""
    wanted = [fix for fix in fixes if fix.is_python or _shows(fix, interpreter)]
    snapshot = originals(interpreter.torch, module.version, wanted, releases)
    before, taken = dict(snapshot.files), []
    for fix in wanted:
        fit = fix.check(snapshot)
        if fit.status != "upstream" or not fix.is_python:
            fit.require(fix.patch, f"PyTorch {module.full_version}").apply_to(snapshot.files)
            taken.append(fix)
    scripts = {
        f"reproducers/{number}-{fix.reproducer.name}": File(fix.reproducer.read_bytes(), False)
        for number, fix in enumerate(taken, start=1)
        if fix.reproducer
    }
    standard = interpreter.torch_build().cxx_standard
    files = {**before, **scripts, **installer(interpreter.torch, standard, taken)}
    tar = SourceTar(f"{module.name}-{module.version}", files, tuple(fix.applied for fix in taken))
    return tar, list(map(shlex.quote, scripts))


def _shows(fix: CatalogPatch, interpreter: Interpreter) -> bool:
    """A torch without the fault keeps its own kernels, which may be faster."""
    if not (fix.table.hotfix and fix.reproducer):
        return False
    outcome, words = TorchEnvironment(interpreter.program).reproduce(fix.reproducer)
    if outcome == "cannot run":
        raise Failed(f"{interpreter.program}: {words}\nRepair that environment.")
    return outcome == "fails"
