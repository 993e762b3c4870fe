"""Detects whether an installed PyTorch has a bug from patches.toml.

It reads the files to patch, or runs a reproducer: a script that exits with 0 if the bug is absent.
"""

from __future__ import annotations

import signal
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from fp8build.patches.catalog import CatalogPatch
from fp8build.patches.check import APPLYING
from fp8build.patches.snapshot import Folder
from fp8build.util.process import capture, clean_environment, stderr_tail

_NOT_AFFECTED = 77  # automake's exit code for a skipped test
_SECONDS = 300
# site.addsitedir, unlike PYTHONPATH, reads .pth files, as a loaded module's folders are read.
_RUN = """
import resource, runpy, site, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
folders, sys.argv[:] = sys.argv[1].splitlines(), sys.argv[2:]
own, sys.path[:] = sys.path[:], [path for path in sys.path if "-packages" not in path]
for folder in folders:
    site.addsitedir(folder)
sys.path += [path for path in own if path not in sys.path]
runpy.run_path(sys.argv[0], run_name="__main__") if sys.argv[0] else __import__("torch")
"""


class Result(NamedTuple):
    outcome: Literal["passes", "fails", "not affected", "cannot run"]
    output: str = ""


@dataclass(frozen=True)
class TorchEnvironment:
    """A Python that can import a torch, with `folders` ahead of its own packages."""

    python: Path
    folders: Sequence[Path] = ()

    def command(self, script: Path | str, *arguments: Path) -> list[str | Path]:
        folders = "\n".join(map(str, self.folders))
        return [self.python, "-I", "-B", "-c", _RUN, folders, script, *arguments]

    def reproduce(self, script: Path) -> Result:
        env = {**clean_environment(), "OMP_WAIT_POLICY": "PASSIVE"}
        with tempfile.TemporaryDirectory() as folder:
            command = self.command(script.absolute())
            result = capture(command, env=env, timeout=_SECONDS, cwd=Path(folder))
        code, output = result.returncode, stderr_tail(result, 1)
        if code == 0:
            return Result("passes")
        if code == _NOT_AFFECTED:
            return Result("not affected", (result.stdout.strip().splitlines() or [output])[-1])
        plain = capture(self.command(""), env=env, timeout=_SECONDS)
        if plain.returncode:
            return Result("cannot run", f"torch does not import: {stderr_tail(plain, 1)}")
        if code == 127:
            return Result("fails", f"no end after {_SECONDS} s")
        return Result("fails", str(signal.strsignal(-code)) if code < 0 else output)


class Bug(NamedTuple):
    certain: bool
    evidence: str


def in_python_files(patch: CatalogPatch, site_packages: Path) -> Bug | None:
    result = patch.check(Folder(site_packages).read(patch.paths))
    if result.status in APPLYING or result.portable:
        return Bug(True, f"{patch.paths[0]} is not patched")
    return None if result.status == "upstream" else Bug(False, "its files are not the release's")


def by_reproducer(patch: CatalogPatch, torch: TorchEnvironment) -> Bug | None:
    if patch.reproducer is None:
        return Bug(False, "it has no reproducer")
    outcome, output = torch.reproduce(patch.reproducer)
    return Bug(outcome == "fails", output) if outcome in ("fails", "cannot run") else None
