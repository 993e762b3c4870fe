"""Plans a rollback, a withdrawal or its undoing, as the changes that leave users a whole set."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.store import defaults, tested
from fp8build.store.builds import BuildStore, Installation
from fp8build.store.dependents import Dependents, loaded_by, name_of
from fp8build.store.ledger import Change, Ledger, Publication
from fp8build.util.errors import Failed


def is_meant(module: Module, name: str) -> bool:
    """Return whether `name` is the module's, in full, without its toolchain or with no suffix."""
    start = f"{module.name}/{module.version}"
    return name in (str(module), start + module.suffix, start, module.name)


class Planner:
    """Plans one change to a prefix, whose lock for publishing the caller holds."""

    def __init__(self, prefix: Prefix) -> None:
        self._prefix, self._store, self._ledger = prefix, BuildStore(prefix), Ledger(prefix)
        self._dependents = Dependents(prefix)
        self._changes: dict[Module, Change] = {}

    @functools.cached_property
    def _published(self) -> dict[Path, Installation]:
        found = map(self._store.published, tested.known_modules(self._prefix))
        return {self._prefix.module_file(each.module): each for each in found if each}

    def find(self, name: str) -> list[Installation]:
        """Return the published modules of this name. A bare one stands for its newest version."""
        found = [each for each in self._published.values() if is_meant(each.module, name)]
        if "/" in name:
            return found
        good = [each for each in found if each not in self._ledger.taken_back] or found
        newest = max((each.module.version for each in good), key=defaults.rank, default=None)
        return [each for each in good if each.module.version == newest]

    def rollback(self, chosen: Sequence[Installation]) -> Publication:
        for installed in chosen:
            if not self._take_back(installed):
                why = self._ledger.why_taken_back(installed)
                cause = (
                    f"Users have had no build or version before {installed.module} that is kept."
                )
                advice = f"To take it away, run fp8build withdraw {installed.module}."
                raise Failed(f"{why}." if why else f"{cause}\n{advice}")
        return self._checked(Publication(action="rollback", changes=[*self._changes.values()]))

    def withdraw(self, chosen: Sequence[Installation]) -> Publication:
        changes = [Change(module=each.module, before=each) for each in dict.fromkeys(chosen)]
        return self._checked(Publication(action="withdraw", changes=changes))

    def last(self, action: str, name: str) -> Publication | None:
        """Return the latest rollback or withdrawal of this module that still holds."""
        taken = self._ledger.taken_back.items()
        own = (by for each, by in taken if by.action == action and is_meant(each.module, name))
        return max(own, key=lambda by: by.number, default=None)

    def undo(self, publication: Publication) -> Publication:
        for change in publication.changes:
            if self._store.published(change.module) != change.after:
                cause = f"{change.module} has changed since that {publication.action}."
                raise Failed(f"{cause}\nfp8build history {change.module} shows how.")
        changes = [
            Change(module=c.module, before=c.after, after=c.before) for c in publication.changes
        ]
        undo = Publication(action="undo", changes=changes, undoes=publication.number)
        undo.given_back = [change.after for change in changes if change.after]
        return self._checked(undo)

    def _take_back(self, now: Installation, *, only_by_build: bool = False) -> bool:
        """Plan the step back from `now`, and all that goes along. Return whether there is one."""
        if now.module in self._changes:
            return True
        usable = (each for each in self._ledger.earlier(now) if self._is_usable(each))
        if before := next(usable, None):
            self._restore(now, before)
        elif not only_by_build and self._has_lower_version(now):
            self._changes[now.module] = Change(module=now.module, before=now, after=now)
            self._take_back_dependents(now, only_by_build=False)
        else:
            return False
        together = self._ledger.published_by(now)
        for below in self._loaded_by(now):
            if below.module.is_package and together and self._is_from(below, together):
                self._take_back(below)
        return True

    def _restore(self, now: Installation, before: Installation) -> None:
        self._changes[now.module] = Change(module=now.module, before=now, after=before)
        for below in self._loaded_by(before):
            current = self._store.published(below.module)
            if current and current != below and below.module not in self._changes:
                self._restore(current, below)
        self._take_back_dependents(now, only_by_build=True)

    def _take_back_dependents(self, now: Installation, *, only_by_build: bool) -> None:
        for file in self._built_on(now):
            if dependent := self._published.get(file):
                self._take_back(dependent, only_by_build=only_by_build)

    def _is_from(self, installed: Installation, publication: Publication) -> bool:
        is_live = self._store.published(installed.module) == installed
        return is_live and self._ledger.published_by(installed) is publication

    def _is_usable(self, installed: Installation) -> bool:
        """Return whether the build is kept, and loads nothing that is taken back."""
        bad = {*self._ledger.taken_back, *(change.before for change in self._changes.values())}
        return bool(self._store.build_of(installed)) and bad.isdisjoint(self._loaded_by(installed))

    def _has_lower_version(self, now: Installation) -> bool:
        file, bad = self._prefix.module_file(now.module), self._ledger.taken_back
        own = defaults.version_of(file)
        taken = {name_of(path) for path, each in self._published.items() if each in bad}
        others = defaults.like(own, defaults.versions_in(file.parent))
        lower = (other for other in others if defaults.rank(other) < defaults.rank(own))
        return now not in bad and any(f"{now.module.name}/{v}" not in taken for v in lower)

    def _loaded_by(self, installed: Installation) -> list[Installation]:
        """Return the builds that it was built against and loads."""
        build, name = self._store.build_of(installed), self._prefix.naming.name
        names = loaded_by(build.file) if build else set()
        against = build.record.against if build else []
        return [each for each in against if name(each.module) in names and not each.module.of_site]

    def _built_on(self, installed: Installation) -> Iterable[Path]:
        """Yield the files of the published modules that load this very build."""
        for file in self._dependents.of(installed.module):
            against = self._loaded_by(known) if (known := self._published.get(file)) else []
            if installed in against if against else file.stat().st_mtime >= installed.built:
                yield file

    def _checked(self, publication: Publication) -> Publication:
        """Raise Failed unless users are left with a whole set, and a default that is good."""
        after = {change.module: change.after for change in publication.changes}
        moving = [change for change in publication.changes if change.before != change.after]
        files = {self._prefix.module_file(change.module) for change in moving}
        for change in moving:
            module, old, new = change.module, change.before, change.after
            above = (self._built_on(old) if new else self._dependents.of(module)) if old else ()
            if stranded := " ".join(name_of(file) for file in above if file not in files):
                cause = f"That would strand what depends on {module}: {stranded}."
                raise Failed(
                    f"{cause}\nNothing was changed. First run: fp8build withdraw {stranded}"
                )
            if new and not self._store.build_of(new):
                raise Failed(f"The build in {new.root} has been pruned.\nNothing was changed.")
            for below in self._loaded_by(new) if new else ():
                has = after.get(below.module, self._store.published(below.module))
                # An undo may give back a module that was behind its dependency even then.
                then = publication.undoes and self._published_after(
                    publication.undoes, below.module
                )
                if has is None or has not in (below, then):
                    cause = f"{module} needs a build of {below.module} that users no longer have."
                    raise Failed(f"{cause}\nNothing was changed. Give that back first.")
        for change in publication.changes if publication.action != "undo" else ():
            if change.after in (None, change.before):
                self._require_other_default(change.module)
        return publication

    def _published_after(self, number: int, module: Module) -> Installation | None:
        later = reversed(list(self._ledger.newest_first(after=number)))
        changes = (change for each in later for change in each.changes if change.module == module)
        return next((change.before for change in changes), self._store.published(module))

    def _require_other_default(self, module: Module) -> None:
        file = self._prefix.module_file(module)
        version = rf"(?<![\w.-]){re.escape(defaults.version_of(file))}(\.lua)?(?![\w.-])"
        if (found := defaults.set_by_site(file.parent)) and re.search(version, found[1]):
            cause = f"{found[0]} makes {module} the default, and fp8build did not write it."
            raise Failed(f"{cause}\nNothing was changed. Remove that setting, or change it.")
