"""Looks for a site's PyTorch modules and GPU nodes, and writes a first matrix from them."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from fp8build.host import data
from fp8build.host.arch import host_arch
from fp8build.host.cuda import Capability
from fp8build.host.interpreter import Interpreter, inspect_interpreter
from fp8build.host.module import Module
from fp8build.host.naming import hierarchy_levels, root_in
from fp8build.host.prefix import Prefix
from fp8build.host.torch_build import TorchBuild
from fp8build.jobs.schedulers import new_schedulers
from fp8build.jobs.schedulers.base import GpuNodeType
from fp8build.matrix.cells import Matrix
from fp8build.matrix.load import load_matrix
from fp8build.patches.catalog import covering, load_catalog
from fp8build.recipes.layout import is_generated
from fp8build.sources.locks import CondaLock, WheelLock, lock_name, read_lock
from fp8build.sources.metadata import project_name
from fp8build.util import progress
from fp8build.util.errors import BadInput, Unavailable
from fp8build.util.files import is_writable, write_atomically
from fp8build.util.versions import parse_range

_LOCK = re.compile(r"(?:conda-(\w+)-)?torch-([\d.]+)-cp(\d)(\d+)-\w+\.json")
_OLDEST_TOOLKIT = "12.4"  # the oldest that conda-forge has all packages of
_ARCHIVED = "2022"  # EasyBuild 5 has no older toolchain


@dataclass(frozen=True)
class _Choice:
    """A [[pytorch]] table."""

    release: str
    keys: dict[str, object]
    toolkit: str | None = None
    architectures: tuple[str, ...] = ()

    def suits(self, capability: Capability) -> bool:
        """Return whether it has machine code for the GPU. Compiling torch's PTX takes too long."""
        native = [name for name in self.architectures if name.startswith("sm_")]
        has_code = not self.architectures or capability.runs(native)
        return bool(self.toolkit and capability.builds_with(self.toolkit) and has_code)


def write_matrix(path: Path, prefix: Prefix, specs: Sequence[str] = ()) -> Matrix:
    """Write a matrix for the releases in `specs`, and remove it again if it does not load."""
    if path.exists() or path.is_symlink():
        raise BadInput(f"{path} is there already.\nName a new file with --matrix FILE.")
    if not is_writable(path.absolute().parent):
        raise BadInput(f"{path}: cannot write there.\nName another file with --matrix FILE.")
    kinds = _gpu_node_types()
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
    tests = next((name for name in ("tests", "test") if (folder / name).is_dir()), None)
    keys: dict[str, object] = {"name": name, "source": ".", **({} if version else {"version": "0"})}
    keys["tests"] = [tests] if tests else ["--pyargs", name.replace("-", "_")]
    keys["gpu_tests"] = "*cuda*"
    return _table("[package]", keys)


def _choices(prefix: Prefix, specs: Sequence[str], folder: Path, *, gpus: bool) -> list[_Choice]:
    """Choose the site's modules, else the torch on PATH, else the newest one with a lock."""
    try:
        ranges = list(map(parse_range, specs))
    except ValueError as error:
        raise BadInput(f"--pytorch: {error}\nWrite, for example: --pytorch 2.7") from None

    def wanted(choices: Sequence[_Choice]) -> list[_Choice]:
        """Keep one for each release, preferring CUDA if and only if the nodes have GPUs."""
        inside = [c for c in choices if not ranges or any(c.release in spec for spec in ranges)]
        best = {c.release: c for c in sorted(inside, key=lambda c: bool(c.toolkit) == gpus)}
        return sorted(best.values(), key=lambda choice: Version(choice.release))

    if modules := list(map(_of_module, _pytorch_modules(prefix))):
        with_cuda = {choice.release for choice in modules if choice.toolkit}
        if found := wanted([c for c in modules if c.toolkit or c.release not in with_cuda]):
            return found
    if interpreter := _interpreter_on_path():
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
    """Return the releases that fp8build has locks for, the largest download first."""
    choices = []
    for path in sorted(data.LOCKS.iterdir(), reverse=True):
        match = _LOCK.fullmatch(path.name)
        python = f"{match[3]}.{match[4]}" if match else ""
        if match and path.name.endswith(lock_name(match[2], python, host_arch())):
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
    usable = [choice.release for choice in choices if choice.suits(kind.capability)]
    if not usable:
        why = f"no entry can run on capability {kind.capability}"
        progress.say(f"The GPUs of {kind.name} are left out: {why}.", "yellow")
        return ""
    keys = {"capability": str(kind.capability), **keys}
    if len(usable) < len(choices):
        later = [c.release for c in choices if Version(c.release) > Version(usable[0])]
        limits = [f">={usable[0]}", *(f"!={other}" for other in later if other not in usable)]
        keys["pytorch"] = ",".join(limits)
    name = kind.name if re.fullmatch(r"[\w-]+", kind.name) else json.dumps(kind.name)
    return _table(f"[nodes.{name}]", keys)


def _pytorch_modules(prefix: Prefix) -> list[Module]:
    """Return the PyTorch modules from easyconfigs that fp8build did not generate, oldest first."""
    found = set()
    for top in dict.fromkeys([prefix.module_path, *prefix.site_modules]):
        folders = [prefix.naming.entry(top) / "PyTorch"]
        folders += hierarchy_levels(top, "PyTorch") if prefix.naming.hierarchical else ()
        files = (file for folder in folders for file in folder.glob("[0-9]*") if file.is_file())
        for root in filter(None, map(root_in, files)):
            recipes = (p for p in root.glob("easybuild/PyTorch-*.eb") if not is_generated(p))
            for module in filter(None, (Module.of_easyconfig(path.name) for path in recipes)):
                with contextlib.suppress(InvalidVersion):
                    release = Version(module.version).release
                    if len(release) == 3 and release >= (1, 11):
                        found.add(module)
    return sorted(found, key=lambda module: (Version(module.version), module.stem))


def _interpreter_on_path() -> Interpreter | None:
    for program in filter(None, map(shutil.which, ("python", "python3"))):
        with contextlib.suppress(ValueError):
            return inspect_interpreter(Path(program).absolute())
    return None


def _gpu_node_types() -> list[GpuNodeType]:
    schedulers = new_schedulers().values()
    try:
        found = [gpu for scheduler in schedulers for gpu in scheduler.gpu_node_types()]
    except Unavailable as error:
        progress.say(f"warning: no GPU nodes are listed, since {error}", "yellow")
        return []
    return sorted(found, key=lambda gpu: (gpu.capability or (99, 0), gpu.name))
