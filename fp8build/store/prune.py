"""Removes the builds that no user, running job or rollback needs."""

from __future__ import annotations

import time

from fp8build.host.prefix import Prefix
from fp8build.store import switch
from fp8build.store.builds import SANITY_RECORD, Build, BuildStore
from fp8build.store.rollback import Planner

KEEP_DAYS = 30  # longer than any job that may have loaded it


def prune(prefix: Prefix, days: float = KEEP_DAYS, *, for_rollback: bool = True) -> list[Build]:
    """Remove builds that did not compile, or are unused for `days`. Lock the prefix first."""
    store, limit = BuildStore(prefix), time.time() - days * 86400
    with switch.locked(prefix):
        builds = list(store.builds())
        published = set(filter(None, (store.published(b.record.module) for b in builds)))
        has_old = any(b.record.used <= limit and b.installation not in published for b in builds)
        needed = published | (Planner(prefix).needed() if for_rollback and has_old else set())
        finished = (build for build in builds if build.record.finished)
        kept = [b for b in finished if b.record.used > limit or b.installation in needed]
        compiled = (b for b in builds if b not in kept and (b.folder / SANITY_RECORD).exists())
        kept += [build for build in compiled if build.record.used > limit]
        others = {build.installation: build for build in builds if build not in kept}
        for build in kept:  # and what those were built against, which their RPATHs name
            kept += [others.pop(below) for below in build.record.against if below in others]
        expired = [build for build in builds if build not in kept]
        for build in expired:
            store.discard(build)
    return expired
