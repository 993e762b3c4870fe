"""Plans a rollback, a withdrawal or its undoing, as the changes that leave users a whole set."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.store import defaults, tested
from fp8build.store.builds import BuildStore, Installation
from fp8build.store.dependents import Dependents, loaded_by, name_of
from fp8build.store.ledger import Change, Ledger, Publication
from fp8build.util.errors import Failed


class Planner:
    """Plans one change to a prefix, whose lock for publishing the caller holds."""

    def __init__(self, prefix: Prefix) -> None:
        self._prefix, self._store, self.ledger = prefix, BuildStore(prefix), Ledger(prefix)
        self._dependents = Dependents(prefix)
        self._changes: dict[Module, Change] = {}

    @functools.cached_property
    def _published(self) -> dict[Path, Installation]:
        found = map(self._store.published, tested.known_modules(self._prefix))
        return {self._prefix.module_file(each.module): each for each in found if each}

    def find(self, name: str) -> list[Installation]:
        return [each for each in self._published.values() if each.module.is_called(name)]

    def rollback(self, chosen: Mapping[Installation, str]) -> Publication:
        """`chosen` has the name by which the admin chose each."""
        left = [each for each in chosen if each not in self.ledger.taken_back]
        for installed in left or chosen:
            if not (left and self._take_back(installed)):
                module = installed.module
                cause = f"Users have had no build or version before {module} that is kept."
                cause = cause if left else f"{module} is rolled back already."
                raise Failed(f"{cause}\nTo take it away, run fp8build withdraw {module}.")
        return self._taking("rollback", chosen)

    def withdraw(self, chosen: Mapping[Installation, str]) -> Publication:
        self._changes = {each.module: Change(module=each.module, before=each) for each in chosen}
        return self._taking("withdraw", chosen)

    def _taking(
        self, action: Literal["rollback", "withdraw"], chosen: Mapping[Installation, str]
    ) -> Publication:
        for installed, name in chosen.items():
            if change := self._changes.get(installed.module):
                change.named, change.inputs = name, self._store.inputs_of(installed)
        return self._checked(Publication(action=action, changes=[*self._changes.values()]))

    def needed(self) -> set[Installation]:
        """Return the builds that a rollback of any package, or an undo, would give users."""
        found: set[Installation | None] = set()
        for installed in (each for each in self._published.values() if each.module.is_package):
            self._changes = {}
            self._take_back(installed)
            found.update(change.after for change in self._changes.values())
        for change, _ in self.ledger.in_force:
            left = change.after
            if self._store.published(change.module) == left or left in self.ledger.taken_back:
                found.add(change.before)
        return set(filter(None, found))

    def last(self, action: str, name: str) -> Publication | None:
        """Return the latest rollback or withdrawal of this module that still holds."""
        own = (by for change, by in reversed(self.ledger.in_force) if change.module.is_called(name))
        return next((by for by in own if by.action == action), None)

    def undo(self, publication: Publication) -> Publication:
        for change in publication.changes:
            if self._store.published(change.module) != change.after:
                cause = f"{change.module} has changed since that {publication.action}."
                raise Failed(f"{cause}\nfp8build history {change.module} shows how.")
        changes = [
            Change(module=c.module, before=c.after, after=c.before) for c in publication.changes
        ]
        undo = Publication(action="undo", changes=changes, undoes=publication.number)
        return self._checked(undo)

    def _take_back(self, now: Installation, *, only_by_build: bool = False) -> bool:
        """Plan the step back from `now`, and all that goes along. Return whether there is one."""
        if now.module in self._changes:
            return True
        usable = (each for each in self.ledger.earlier(now) if self._is_usable(each))
        if before := next(usable, None):
            self._restore(now, before)
        elif not only_by_build and self._has_lower_version(now):
            self._changes[now.module] = Change(module=now.module, before=now, after=now)
            self._take_back_dependents(now, only_by_build=False)
        else:
            return False
        together = self.ledger.published_by(now)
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
        return is_live and self.ledger.published_by(installed) is publication

    def _is_usable(self, installed: Installation) -> bool:
        """Return whether the build is kept, and loads nothing that is taken back."""
        bad = {*self.ledger.taken_back, *(change.before for change in self._changes.values())}
        return bool(self._store.build_of(installed)) and bad.isdisjoint(self._loaded_by(installed))

    def _has_lower_version(self, now: Installation) -> bool:
        file, bad = self._prefix.module_file(now.module), self.ledger.taken_back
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
        for change in publication.changes:
            module, new = change.module, change.after
            if new == change.before and publication.undoes:
                continue
            self._require_none_stranded(change, publication)
            if new == change.before:
                continue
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

    def _require_none_stranded(self, change: Change, publication: Publication) -> None:
        if change.before is None:
            return
        file_of, stays = self._prefix.module_file, change.after == change.before
        # What stays loadable by its full name keeps its dependency only if that stays too.
        settled = {file_of(c.module) for c in publication.changes if stays or c.after != c.before}
        settled |= {f for f, e in self._published.items() if stays and e in self.ledger.taken_back}
        if change.after:
            above = list(self._built_on(change.before))
        else:
            folder = file_of(change.module).parent
            going = {defaults.version_of(file) for file in settled if file.parent == folder}
            above = self._dependents.of(
                change.module, by_bare_name=defaults.versions_in(folder) <= going
            )
        if stranded := [file for file in above if file not in settled]:
            names = " ".join(map(name_of, stranded))
            cause = f"That would strand what depends on {change.module}: {names}."
            own = " ".join(name_of(file) for file in stranded if file in self._published)
            advice = [f"run fp8build withdraw {own}"] * bool(own)
            advice += [f"move away {file}" for file in stranded if file not in self._published]
            raise Failed(f"{cause}\nNothing was changed. First {', and '.join(advice)}")

    def _published_after(self, number: int, module: Module) -> Installation | None:
        later = reversed(list(self.ledger.newest_first(after=number)))
        changes = (change for each in later for change in each.changes if change.module == module)
        return next((change.before for change in changes), self._store.published(module))

    def _require_other_default(self, module: Module) -> None:
        file = self._prefix.module_file(module)
        version = rf"(?<![\w.-]){re.escape(defaults.version_of(file))}(\.lua)?(?![\w.-])"
        if (found := defaults.set_by_site(file.parent)) and re.search(version, found[1]):
            cause = f"{found[0]} makes {module} the default, and fp8build did not write it."
            raise Failed(f"{cause}\nNothing was changed. Remove that setting, or change it.")
