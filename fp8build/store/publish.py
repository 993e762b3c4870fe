"""Decides which of a run's builds users get."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Optional

from pydantic import BaseModel

from fp8build.host.prefix import Prefix
from fp8build.results import BuildResult
from fp8build.store import installed
from fp8build.store.builds import BuildStore, Installation


class StagedBuild(BaseModel):
    """What the build of one entry came to."""

    result: BuildResult
    installations: list[Installation] = []  # each after its dependencies
    live_before: list[Installation] = []  # what users had of these modules at the time
    target: Optional[str] = None  # the module that was asked for


def publish(
    prefix: Prefix, staged: Mapping[str, StagedBuild], passed: Collection[str]
) -> dict[str, str]:
    """Shows users the entries that have `passed`. Returns, for each that they lack, why."""
    store = BuildStore(prefix)

    def unseen(entry: str) -> list[Installation]:
        return [one for one in staged[entry].installations if store.live(one.module) != one]

    if not any(map(unseen, staged)):
        return {}
    with prefix.unchanging():
        held = {entry: "not all of its cells passed" for entry in staged if entry not in passed}
        for entry in passed:
            for one in unseen(entry):
                live = store.live(one.module)
                changed = live and live not in staged[entry].live_before
                if changed and live and live.built >= one.built:
                    held[entry] = f"another run has installed a newer {one.module} meanwhile"
                elif store.build_of(one) is None:
                    held[entry] = f"its build of {one.module} was removed meanwhile"
        # An old module that stays must keep the modules that it was tested on.
        while blocked := {
            entry: f"it would replace {one.module} under {other}, which is held back"
            for entry in staged.keys() - held.keys()
            for one in unseen(entry)
            for other in held
            if any(old.module == one.module for old in staged[other].live_before)
            if any(str(old.module) == staged[other].target for old in staged[other].live_before)
        }:
            held.update(blocked)
        shown = [one for entry in staged if entry not in held for one in unseen(entry)]
        store.publish(list(dict.fromkeys(shown)))
    installed.warn_of_dependents(prefix, dict.fromkeys(one.module for one in shown))
    return {entry: why for entry, why in held.items() if unseen(entry)}
