"""Chooses a tool for each need, and keeps to that choice."""

from __future__ import annotations

import os
from pathlib import Path

from fp8build.host import conda
from fp8build.host.naming import current_module_path, module_root_of
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import Cuda, CudaBinaryTools, Tool, ToolRequirement
from fp8build.util.errors import Unavailable
from fp8build.util.records import read_record, write_record


class HostTools:
    """Choices are recorded under the prefix, so another shell's PATH rebuilds nothing."""

    def __init__(self, prefix: Prefix) -> None:
        self._folder = prefix.state / "host"
        self._main = prefix.shared_state and prefix.shared_state / "host"
        self._below = HostTools(prefix.parent) if prefix.parent else None
        self._own_software = prefix.software
        self._found: dict[ToolRequirement, Tool | None] = {}

    def find(self, need: ToolRequirement) -> Tool | None:
        """The tool for `need` if the host has one. Nothing is installed or written."""
        if need not in self._found:
            self._found[need] = self._recorded(need) or self._search(need)
        return self._found[need]

    def as_built(self, need: ToolRequirement) -> Tool | None:
        """The tool that the tree was built with. A node's own may not be on this host."""
        below = read_record(self._below._record(need), Tool) if self._below else None
        return (read_record(self._record(need), Tool) or below) if self._main else self.find(need)

    def require(self, need: ToolRequirement) -> Tool:
        tool = self.find(need)
        if tool is None:
            raise Unavailable(f"There is no {need} in {self._folder}.\nRun fp8build fetch.")
        return tool

    def provide(self, need: ToolRequirement, *, offline: bool) -> Tool:
        tool = self._recorded(need)
        if tool:
            return tool
        tool = self.find(need) or self._install(need, offline)
        if isinstance(need, Cuda):
            readers = self.provide(CudaBinaryTools(need.toolkit, tool.program), offline=offline)
            tool = tool.model_copy(update={"programs": {**tool.programs, **readers.programs}})
        write_record(self._record(need), tool)
        self._found[need] = tool
        return tool

    def has_chosen(self, need: ToolRequirement) -> bool:
        return self._record(need).exists()

    def _record(self, need: ToolRequirement) -> Path:
        return self._folder / f"{need.module.stem}.json"

    def _conda_folder(self, need: ToolRequirement) -> Path:
        return self._folder / f"{need.module.name}-{need.module.version}"

    def _recorded(self, need: ToolRequirement) -> Tool | None:
        # A scratch tree takes the site's choice, so that it can stand on the site's modules.
        own = _if_here(read_record(self._record(need), Tool))
        return own or (self._below._recorded(need) if self._below else None)

    def _search(self, need: ToolRequirement) -> Tool | None:
        trees = [self._own_software]
        for top in map(module_root_of, current_module_path()):
            if top.match("modules/all"):
                trees.append(top.parent.parent / "software")
        seen = set()
        for program in need.candidates(trees):
            if program in seen:
                continue
            seen.add(program)
            is_wrapper = program.parent.parent.name.endswith("-host")
            if not is_wrapper and (tool := need.inspect(program)):
                return tool
        # A compute node may have no network, but it may see what the main tree has.
        for main in filter(None, [self._main, self._below._main if self._below else None]):
            if tool := _if_here(read_record(main / self._record(need).name, Tool)):
                return tool
        target = self._conda_folder(need)
        return need.inspect(target / need.conda()[1]) if conda.is_installed(target) else None

    def _install(self, need: ToolRequirement, offline: bool) -> Tool:
        if offline:
            raise Unavailable(
                f"This host has no {need}.\nRun fp8build fetch where there is a network."
            )
        specs, program = need.conda()
        target = self._conda_folder(need)
        conda.install(str(need), specs, target)
        tool = need.inspect(target / program)
        if tool is None:
            raise Unavailable(
                f"{target / program} from conda-forge does not work as {need} here.\n"
                f"Put one on PATH, or delete {target} to install it again."
            )
        return tool


def _if_here(tool: Tool | None) -> Tool | None:
    whole = tool and all(os.path.exists(command[0]) for command in tool.programs.values())
    return tool if whole else None
