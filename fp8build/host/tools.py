"""Chooses a program on this host for each requirement, and loads modules with the module tool."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fp8build.host import conda
from fp8build.host.arch import host_arch
from fp8build.host.module import Module
from fp8build.host.naming import ModuleNaming, current_module_path, module_root_of
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import Cuda, CudaBinaryTools, Tool, ToolRequirement, module_tool
from fp8build.util.errors import FETCH_FIRST, Failed, Unavailable
from fp8build.util.process import capture, clean_environment, stderr_tail
from fp8build.util.records import read_record, write_record


class HostTools:
    """Finds the tools for a prefix, which records them so that another PATH rebuilds nothing."""

    def __init__(self, prefix: Prefix, *, offline: bool = False) -> None:
        self.prefix, self.offline = prefix, offline
        self.module_tool = module_tool(prefix.naming)
        self._parent = HostTools(prefix.parent) if prefix.parent else None
        self._found: dict[ToolRequirement, Tool | None] = {}

    def find(self, wanted: ToolRequirement) -> Tool | None:
        """Return the tool if this host has one. Nothing is installed or written."""
        if wanted not in self._found:
            self._found[wanted] = self._recorded(wanted) or self._search(wanted)
        return self._found[wanted]

    def as_built(self, wanted: ToolRequirement) -> Tool | None:
        """Return the tool that the prefix was built with. A node's own may not be on this host."""
        if self.prefix.shared_state is None:
            return self.find(wanted)
        prefixes = filter(None, [self.prefix, self.prefix.parent])
        return next(filter(None, (_read(prefix.state, wanted) for prefix in prefixes)), None)

    def require(self, wanted: ToolRequirement) -> Tool:
        tool, folder = self.find(wanted), self.prefix.state / "host"
        if tool is None:
            raise Unavailable(f"There is no {wanted} in {folder}.\nRun fp8build fetch.")
        return tool

    def provide(self, wanted: ToolRequirement) -> Tool:
        """Record the choice of tool, after installing it from conda-forge if the host has none."""
        if tool := self._recorded(wanted):
            return tool
        tool = self.find(wanted) or self._install(wanted)
        if isinstance(wanted, Cuda):
            extra = self.provide(CudaBinaryTools(wanted.toolkit, tool.program))
            tool = tool.model_copy(update={"programs": {**tool.programs, **extra.programs}})
        write_record(_record_path(self.prefix.state, wanted), tool)
        self._found[wanted] = tool
        return tool

    def fetch_for(self, wanted: ToolRequirement, arch: str) -> None:
        """Install the tool for a node of another architecture. The node chooses later."""
        if not self.is_fetched(wanted):
            conda.install(str(wanted), wanted.conda(arch)[0], self._conda_folder(wanted), arch)

    def is_fetched(self, wanted: ToolRequirement) -> bool:
        """Return whether a node's prefix has chosen the tool, or has it from conda-forge."""
        return bool(self.as_built(wanted)) or conda.is_installed(self._conda_folder(wanted))

    def on_this_host(self, wanted: ToolRequirement) -> Tool | None:
        """Return a tool that runs here, as that of a node's prefix may not."""
        return self._of_main_prefix(wanted) or self.find(wanted)

    def _of_main_prefix(self, wanted: ToolRequirement) -> Tool | None:
        """Return the main prefix's tool, if it runs on this host's processor."""
        states = (p.shared_state for p in (self.prefix, self.prefix.parent) if p and p.shared_state)
        tools = (_if_present(_read(state, wanted)) for state in states)
        return next((tool for tool in tools if tool and wanted.inspect(tool.program)), None)

    def has_chosen(self, wanted: ToolRequirement) -> bool:
        return _record_path(self.prefix.state, wanted).exists()

    def _conda_folder(self, wanted: ToolRequirement) -> Path:
        return self.prefix.state / "host" / f"{wanted.module.name}-{wanted.module.version}"

    def _recorded(self, wanted: ToolRequirement) -> Tool | None:
        # A scratch prefix takes the site's choice, so that it can reuse the site's modules.
        own = _if_present(_read(self.prefix.state, wanted))
        return own or (self._parent._recorded(wanted) if self._parent else None)

    def _search(self, wanted: ToolRequirement) -> Tool | None:
        roots = [r for r in map(module_root_of, current_module_path()) if r.match("modules/all")]
        software = [self.prefix.software, *(root.parent.parent / "software" for root in roots)]
        seen = set()
        for program in wanted.candidates(software):
            is_wrapper = program.parent.parent.name.endswith("-host")
            if program not in seen and not is_wrapper and (tool := wanted.inspect(program)):
                return tool
            seen.add(program)
        # A compute node may have no network, but it may see what the main prefix has.
        if tool := self._of_main_prefix(wanted):
            return tool
        target, inside = self._conda_folder(wanted), wanted.conda(host_arch())[1]
        return wanted.inspect(target / inside) if conda.is_installed(target) else None

    def _install(self, wanted: ToolRequirement) -> Tool:
        if self.offline:
            raise Unavailable(f"This host has no {wanted}.\n{FETCH_FIRST}")
        (specs, program), target = wanted.conda(host_arch()), self._conda_folder(wanted)
        conda.install(str(wanted), specs, target)
        tool = wanted.inspect(target / program)
        if tool is None:
            cause = f"{target / program} from conda-forge does not work as {wanted} here."
            raise Unavailable(f"{cause}\nPut one on PATH, or delete {target} to install it again.")
        return tool


def _record_path(state: Path, wanted: ToolRequirement) -> Path:
    return state / "host" / f"{wanted.module.stem}.json"


def _read(state: Path, wanted: ToolRequirement) -> Tool | None:
    return read_record(_record_path(state, wanted), Tool)


def _if_present(tool: Tool | None) -> Tool | None:
    present = tool and all(os.path.exists(command[0]) for command in tool.programs.values())
    return tool if present else None


_SITE_RC = ("LMOD_MODULERCFILE", "LMOD_MODULERC", "MODULERCFILE")
_LOAD = 'code=$("$0" bash load "$@") && eval "$code" && exec env -0'


def loaded_environment(
    modules_cmd: Path,
    prefix: Prefix,
    modules: Sequence[Module],
    module_path: Sequence[Path] = (),
    extra_env: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Return the environment after `module load`, by Lmod or Environment Modules."""
    naming, names = prefix.naming, list(map(prefix.naming.name, modules))
    env = {**(extra_env or {}), **clean_environment(prefix.software)}
    env.update(naming.variables(modules_cmd, module_path or [naming.entry(prefix.module_path)]))
    result = capture(["bash", "-c", _LOAD, modules_cmd, *names], env=env)
    loaded = dict(item.partition("=")[::2] for item in result.stdout.split("\0") if item)
    if not set(names) <= set(loaded.get("LOADEDMODULES", "").split(":")):
        raise Failed(f"module load {names[-1]} failed:\n{stderr_tail(result, 12)}")
    return loaded


def default_modules(
    modules_cmd: Path, naming: ModuleNaming, folders: Sequence[Path]
) -> set[Path] | None:
    """Ask the module tool what each bare name gives on this MODULEPATH, as FOLDER/NAME/VERSION."""
    env = {**clean_environment(libraries=True), **naming.variables(modules_cmd, folders)}
    env["HOME"] = os.devnull  # this user's own defaults are not the site's
    env.update({name: os.environ[name] for name in _SITE_RC if name in os.environ})
    result = capture([modules_cmd, "bash", "--terse", "--default", "avail"], env=env)
    found: dict[str, Path] = {}
    for folder, listed in re.findall(r"(?m)^(/.*):\n((?:[^/].*\n)*)", result.stderr):
        # An alias is followed by "(@", and a module may be by "(default)".
        for name, version in re.findall(r"(?m)^([\w.+-]+)/([\w.+-]+)(?:$|\s|\([^@])", listed):
            found.setdefault(name, Path(folder, name, version))  # the first folder wins
    return None if result.returncode or not found else set(found.values())
