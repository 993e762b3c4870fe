"""Removes the builds that no user, running job or rollback needs."""

from __future__ import annotations

import itertools
import time

from fp8build.host.prefix import Prefix
from fp8build.store import switch
from fp8build.store.builds import SANITY_RECORD, Build, BuildStore, Installation
from fp8build.store.ledger import Ledger

KEEP_DAYS = 30  # longer than any job that may have loaded it


def prune(prefix: Prefix, days: float = KEEP_DAYS, *, for_rollback: bool = True) -> list[Build]:
    """Remove builds that did not compile, or are unused for `days`. Lock the prefix first."""
    store, limit = BuildStore(prefix), time.time() - days * 86400
    with switch.locked(prefix):
        builds = list(store.builds())
        published = set(filter(None, (store.published(b.record.module) for b in builds)))
        needed = published | (_for_rollback(prefix, published) if for_rollback else set())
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


def _for_rollback(prefix: Prefix, published: set[Installation]) -> set[Installation]:
    """Return the build before each package's, and those that an undo would give back."""
    ledger, store = Ledger(prefix), BuildStore(prefix)
    packages = (installed for installed in published if installed.module.is_package)
    needed = {old for new in packages for old in itertools.islice(ledger.earlier(new), 1)}
    for installed, by in ledger.taken_back.items():
        left = next(change.after for change in by.changes if change.before == installed)
        if store.published(installed.module) == left or left in ledger.taken_back:
            needed.add(installed)
    return needed
