"""Writes a first matrix from what a site has."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from fp8build.cli import discover
from fp8build.host.cuda import Capability
from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.torch_build import TorchBuild
from fp8build.jobs.schedulers.base import GpuNodeType
from fp8build.matrix.cells import Matrix
from fp8build.matrix.load import load_matrix
from fp8build.patches.catalog import covering, load_catalog
from fp8build.sources.locks import CondaLock, WheelLock, lock_name, read_lock
from fp8build.sources.metadata import project_name
from fp8build.util import data, progress
from fp8build.util.errors import BadInput
from fp8build.util.files import is_writable, write_atomically
from fp8build.util.versions import parse_range

_LOCK = re.compile(r"(?:conda-(\w+)-)?torch-([\d.]+)-cp(\d)(\d+)-\w+\.json")
_OLDEST_TOOLKIT = "12.4"  # of those that conda-forge has whole
_ARCHIVED = "2022"  # EasyBuild 5 has no toolchain from before


@dataclass(frozen=True)
class _Choice:
    """A [[pytorch]] table."""

    release: str
    keys: dict[str, object]
    toolkit: str | None = None
    architectures: tuple[str, ...] = ()

    def suits(self, capability: Capability) -> bool:
        """Not through PTX, since compiling all of torch's would outlast the tests."""
        native = [name for name in self.architectures if name.startswith("sm_")]
        has_code = not self.architectures or capability.runs(native)
        return bool(self.toolkit and capability.builds_with(self.toolkit) and has_code)


def write_matrix(path: Path, prefix: Prefix, specs: Sequence[str] = ()) -> Matrix:
    """`specs` limit the releases. Nothing is left behind unless the matrix loads."""
    if path.exists() or path.is_symlink():
        raise BadInput(f"{path} is there already.\nName a new file with --matrix FILE.")
    if not is_writable(path.absolute().parent):
        raise BadInput(f"{path}: cannot write there.\nName another file with --matrix FILE.")
    kinds = discover.gpu_node_types()
    choices = _choices(prefix, specs, path.absolute().parent, gpus=bool(kinds))
    tables = ["format = 1\n", _package(path.absolute().parent)]
    tables += [_table("[[pytorch]]", choice.keys) for choice in choices]
    tables += ["[nodes.local]\n", *(_node(kind, choices) for kind in kinds if kind.name != "local")]
    write_atomically(path, "\n".join(filter(None, tables)))
    try:
        return load_matrix(path)
    except BaseException:
        path.unlink()
        raise


def _table(head: str, keys: dict[str, object]) -> str:
    # JSON's strings, lists and booleans are TOML's too.
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in keys.items())
    return "".join([f"{head}\n", *lines])


def _package(folder: Path) -> str:
    if not any((folder / name).is_file() for name in ("setup.py", "pyproject.toml")):
        return Path(__file__).with_name("builtin.toml").read_text()
    name, version = project_name(folder)
    tests = next((one for one in ("tests", "test") if (folder / one).is_dir()), None)
    keys: dict[str, object] = {"name": name, "source": ".", **({} if version else {"version": "0"})}
    keys.update(
        tests=[tests] if tests else ["--pyargs", name.replace("-", "_")], gpu_tests="*cuda*"
    )
    return _table("[package]", keys)


def _choices(prefix: Prefix, specs: Sequence[str], folder: Path, *, gpus: bool) -> list[_Choice]:
    """The site's modules; else the torch on PATH; else the newest that fp8build has a lock for."""
    try:
        ranges = list(map(parse_range, specs))
    except ValueError as error:
        raise BadInput(f"--pytorch: {error}\nWrite, for example: --pytorch 2.7") from None

    def wanted(choices: Sequence[_Choice]) -> list[_Choice]:
        """One for each release: the last of those that have CUDA just if the nodes have GPUs."""
        inside = [c for c in choices if not ranges or any(c.release in one for one in ranges)]
        best = {c.release: c for c in sorted(inside, key=lambda c: bool(c.toolkit) == gpus)}
        return sorted(best.values(), key=lambda choice: Version(choice.release))

    if modules := list(map(_of_module, discover.pytorch_modules(prefix))):
        with_cuda = {choice.release for choice in modules if choice.toolkit}
        if found := wanted([c for c in modules if c.toolkit or c.release not in with_cuda]):
            return found
    if interpreter := discover.interpreter_on_path():
        release = interpreter.release
        keys: dict[str, object] = {"from": "interpreter", "interpreter": str(interpreter.program)}
        if covering(load_catalog(folder), release):
            keys["hotfix"] = True
        if found := wanted([_with_toolkit(release, keys, interpreter.torch_build(), gpus)]):
            return found
    if found := wanted(_locked(gpus)):
        progress.say("The site has no such PyTorch, so the matrix takes a prebuilt one.")
        return found if ranges else found[-1:]
    raise BadInput(f"No PyTorch here matches --pytorch {specs[0]}.\nLeave it out, or widen it.")


def _of_module(module: Module) -> _Choice:
    keys: dict[str, object] = {"from": "easyconfig", "easyconfig": f"{module.stem}.eb"}
    generation = module.toolchain.version if module.toolchain else ""
    if generation.startswith("20") and generation < _ARCHIVED:
        keys["easybuild"] = "4.9.4"
    cuda = re.search(r"-CUDA-(\d+\.\d+)", module.suffix)
    return _Choice(module.version, keys, cuda[1] if cuda else None)


def _with_toolkit(release: str, keys: dict[str, object], torch: TorchBuild, gpus: bool) -> _Choice:
    if not (torch.cuda and gpus):
        return _Choice(release, keys)
    toolkit = max(torch.cuda, _OLDEST_TOOLKIT, key=Version)
    return _Choice(release, {**keys, "cuda": toolkit}, toolkit, torch.architectures)


def _locked(gpus: bool) -> list[_Choice]:
    """The largest download first."""
    choices = []
    for path in sorted(data.LOCKS.iterdir(), reverse=True):
        match = _LOCK.fullmatch(path.name)
        if match and path.name.endswith(lock_name(match[2], python := f"{match[3]}.{match[4]}")):
            torch = (read_lock(CondaLock, path) if match[1] else read_lock(WheelLock, path)).torch
            if torch and (gpus or match[1] != "cuda"):
                origin = "conda" if match[1] else "wheel"
                keys: dict[str, object] = {"from": origin, "version": match[2], "python": python}
                if match[1] not in (None, "cpu", "cuda"):
                    keys["build"] = f"{match[1]}*"
                choices.append(_with_toolkit(match[2], keys, torch, gpus))
    return choices


def _node(kind: GpuNodeType, choices: Sequence[_Choice]) -> str:
    keys: dict[str, object] = {**kind.options}
    if kind.capability is None:
        progress.say(f"Nothing names the GPUs of {kind.name}. Give it a capability.", "yellow")
        return _table(f"[nodes.{json.dumps(kind.name)}]", keys)
    fitting = [choice.release for choice in choices if choice.suits(kind.capability)]
    if not fitting:
        why = f"no entry can run on capability {kind.capability}"
        progress.say(f"The GPUs of {kind.name} are left out: {why}.", "yellow")
        return ""
    keys = {"capability": str(kind.capability), **keys}
    if len(fitting) < len(choices):
        later = [c.release for c in choices if Version(c.release) > Version(fitting[0])]
        limits = [f">={fitting[0]}", *(f"!={one}" for one in later if one not in fitting)]
        keys["pytorch"] = ",".join(limits)
    name = kind.name if re.fullmatch(r"[\w-]+", kind.name) else json.dumps(kind.name)
    return _table(f"[nodes.{name}]", keys)
