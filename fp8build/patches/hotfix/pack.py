"""Packs the source of a hotfix module: torch's files, the patches and the installer."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from fp8build.host.interpreter import Interpreter
from fp8build.host.module import Module
from fp8build.patches.bugs import TorchEnvironment
from fp8build.patches.catalog import CatalogPatch
from fp8build.patches.hotfix.loader import fingerprint
from fp8build.patches.releases import Releases, of_same_minor
from fp8build.patches.snapshot import Folder, Snapshot, is_python
from fp8build.sources.package import SourceTar
from fp8build.sources.tree import File
from fp8build.util.errors import Failed


def originals(
    torch: Path, release: str, patches: Sequence[CatalogPatch], releases: Releases
) -> Snapshot:
    """Return the files to patch: Python as installed, and C++ from the release's source."""
    paths = {path for patch in patches for path in patch.paths}
    python = set(filter(is_python, paths))
    snapshot = Folder(torch.parent).read(python)
    snapshot.installed = False
    if compiled := paths - python:
        found = releases.read(of_same_minor(release), compiled).files
        snapshot.files.update({path: found[path] for path in compiled if path in found})
    snapshot.files = {path: file for path, file in snapshot.files.items() if path in paths}
    return snapshot


def installer(torch: Path, standard: int, patches: Sequence[CatalogPatch]) -> dict[str, File]:
    """Return the files that make a hotfix of patched sources, by `python install.py DIR`."""
    paths = sorted({path for patch in patches for path in patch.paths})
    python = list(filter(is_python, paths))
    manifest = {
        "torch": os.path.realpath(torch),
        "fingerprint": fingerprint(str(torch), python),
        "standard": standard,
        "python": python,
        "compiled": [path for path in paths if not is_python(path)],
    }
    here = Path(__file__).parent
    files = {name: (here / name).read_bytes() for name in ("install.py", "loader.py")}
    files["hotfix.json"] = json.dumps(manifest, indent=1).encode()
    return {name: File(content, False) for name, content in files.items()}


def pack(
    module: Module, interpreter: Interpreter, patches: Sequence[CatalogPatch], releases: Releases
) -> tuple[SourceTar, list[str]]:
    """Return the source of a hotfix for this torch's bugs, and its shell-quoted reproducers."""
    wanted = [patch for patch in patches if patch.is_python or _has_bug(patch, interpreter)]
    snapshot = originals(interpreter.torch, module.version, wanted, releases)
    before, applied = dict(snapshot.files), []
    for patch in wanted:
        result = patch.check(snapshot)
        if result.status != "upstream" or not patch.is_python:
            result.require(patch.patch, f"PyTorch {module.full_version}").apply_to(snapshot.files)
            applied.append(patch)
    scripts = {
        f"reproducers/{number}-{patch.reproducer.name}": _script(patch.reproducer)
        for number, patch in enumerate(applied, start=1)
        if patch.reproducer
    }
    standard = interpreter.torch_build().cxx_standard
    files = {**before, **scripts, **installer(interpreter.torch, standard, applied)}
    series = tuple(patch.applied for patch in applied)
    tar = SourceTar(f"{module.name}-{module.version}", files, series)
    return tar, list(map(shlex.quote, scripts))


def _script(path: Path) -> File:
    return File(File.at(path).content, False)


def _has_bug(patch: CatalogPatch, interpreter: Interpreter) -> bool:
    """Run the reproducer. A torch without the bug keeps its own kernels, which may be faster."""
    if not (patch.table.hotfix and patch.reproducer):
        return False
    outcome, output = TorchEnvironment(interpreter.program).reproduce(patch.reproducer)
    if outcome == "cannot run":
        raise Failed(f"{interpreter.program}: {output}\nRepair that environment.")
    return outcome == "fails"
