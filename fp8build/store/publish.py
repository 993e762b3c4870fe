"""Publishes builds. Nothing else decides which ones users get."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Optional

from pydantic import BaseModel

from fp8build.host import module_cache
from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.host.tools import HostTools
from fp8build.results import BuildResult
from fp8build.store.builds import BuildStore, Installation
from fp8build.store.installed import warn_of_dependents
from fp8build.util import progress

NOT_PASSED = "not all of its cells passed"


class StagedBuild(BaseModel):
    """The build of one target, which users cannot load yet."""

    result: BuildResult
    installations: list[Installation] = []  # each after its dependencies
    live_before: list[Installation] = []  # those that were published when the build began
    target: Optional[str] = None  # the module that was asked for
    requires: list[Module] = []  # the modules of the packages that it needs


def publish(
    prefix: Prefix, staged: Mapping[str, StagedBuild], refused: Mapping[str, str]
) -> dict[str, str]:
    """Publish each entry that built and is not `refused`. Return why any other is held back."""
    store = BuildStore(prefix)

    def unpublished(entry: str) -> list[Installation]:
        return [new for new in staged[entry].installations if store.published(new.module) != new]

    if not any(map(unpublished, staged)):
        return {}
    with prefix.publishing():
        held = {
            entry: refused.get(entry, NOT_PASSED)
            for entry, build in staged.items()
            if entry in refused or build.result.verdict != "passed"
        }
        for entry in staged.keys() - held.keys():
            for new in unpublished(entry):
                old = store.published(new.module)
                if old and old not in staged[entry].live_before and old.built >= new.built:
                    held[entry] = f"another run has installed a newer {new.module} meanwhile"
                elif store.build_of(new) is None:
                    held[entry] = f"its build of {new.module} was removed meanwhile"
        while blocked := {
            entry: why
            for entry in staged.keys() - held.keys()
            for new in unpublished(entry)
            for other in held
            if (why := _why_tied(new.module, other, staged[other]))
        }:
            held.update(blocked)
        chosen = [new for entry in staged if entry not in held for new in unpublished(entry)]
        store.install_module_files(list(dict.fromkeys(chosen)))
        tools = HostTools(prefix)
        if chosen and not prefix.parent and (tool := tools.on_this_host(tools.module_tool)):
            for why in module_cache.refresh(prefix, tool.program):
                progress.say(f"warning: users may not see the new modules yet: {why}.", "yellow")
    for module in dict.fromkeys(new.module for new in chosen):
        if prefix.module_file(module).exists():
            warn_of_dependents(prefix, module)
    return {entry: why for entry, why in held.items() if unpublished(entry)}


def _why_tied(module: Module, id: str, held: StagedBuild) -> str | None:
    """Return why a new build of `module` must wait for one that is held back."""
    if str(module) == held.target:
        return f"it needs {module}, which is held back"
    if module in held.requires:
        return f"{module} goes together with {held.target}, which is held back"
    # A published module that is not replaced must keep the dependencies it was tested with.
    live = {str(old.module) for old in held.live_before}
    if live >= {str(module), held.target}:
        return f"it would replace {module} under {id}, which is held back"
    return None
