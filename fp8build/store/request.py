"""Turns one rollback or withdraw command into a plan for each of the site's prefixes."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from typing import Literal

from fp8build.host.prefix import Prefix
from fp8build.store import defaults
from fp8build.store.ledger import Publication, Request
from fp8build.store.rollback import Planner
from fp8build.util.errors import BadInput

Action = Literal["rollback", "withdraw"]
Planners = Mapping[Prefix, Planner]
_ADVICE = "fp8build status lists those that it has built or tested."


def plan(planners: Planners, action: Action, names: Sequence[str]) -> dict[Prefix, Publication]:
    """Return the changes. After a kill, the same command plans only what it had not done."""
    request = _interrupted(planners, action, names)
    if request is None:
        meant = [_with_version(planners, name) for name in names]
        having = [p.root for p, planner in planners.items() if any(map(planner.find, meant))]
        request = Request(id=uuid.uuid4().hex, typed=list(names), names=meant, prefixes=having)
    plans = {}
    for prefix, planner in planners.items():
        if prefix.root in request.prefixes and not planner.ledger.has_done(request):
            chosen = {each: name for name in request.names for each in planner.find(name)}
            plans[prefix] = getattr(planner, action)(chosen).model_copy(update={"request": request})
    return plans


def plan_undo(planners: Planners, action: Action, name: str) -> dict[Prefix, Publication]:
    """Return the changes that reverse the last such command, wherever it still holds."""
    last = {prefix: by for prefix, each in planners.items() if (by := each.last(action, name))}
    if not last:
        raise BadInput(f"There is no {action} of {name} to undo.\nSee fp8build history.")
    request = max(last.values(), key=lambda by: by.request.time if by.request else 0).request
    return {p: planners[p].undo(by) for p, by in last.items() if by.request == request}


def _interrupted(planners: Planners, action: Action, names: Sequence[str]) -> Request | None:
    for planner in planners.values():
        latest = next(planner.ledger.newest_first(), None)
        request = latest.request if latest and latest.action == action else None
        if request and request.typed == list(names):
            meant = (each for prefix, each in planners.items() if prefix.root in request.prefixes)
            if not all(each.ledger.has_done(request) for each in meant):
                return request
    return None


def _with_version(planners: Planners, name: str) -> str:
    """Return the name. A bare one stands for its newest good version in any prefix."""
    found = [(each, planner) for planner in planners.values() for each in planner.find(name)]
    if not found:
        raise BadInput(f"No published module is called {name}.\n{_ADVICE}")
    good = [each for each, planner in found if each not in planner.ledger.taken_back]
    versions = [each.module.version for each in good] or [found[0][0].module.version]
    return name if "/" in name else f"{name}/{max(versions, key=defaults.rank)}"
