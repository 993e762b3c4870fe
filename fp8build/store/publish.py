"""Publishes builds. Nothing else decides which ones users get."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Optional

from pydantic import BaseModel

from fp8build.host.module import Module
from fp8build.host.prefix import Prefix
from fp8build.results import BuildResult
from fp8build.store import defaults, switch
from fp8build.store.builds import BuildStore, Installation
from fp8build.store.dependents import Dependents, name_of
from fp8build.store.ledger import Change, Ledger, Publication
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
    prefix: Prefix,
    staged: Mapping[str, StagedBuild],
    refused: Mapping[str, str],
    *,
    run: str | None = None,
    force: bool = False,
) -> dict[str, str]:
    """Publish each target that built and is not `refused`. Return why any other is held back.

    Only `force` publishes a build that was rolled back or withdrawn.
    """
    store = BuildStore(prefix)
    switch.recover(prefix)

    def unpublished(entry: str) -> list[Installation]:
        return [new for new in staged[entry].installations if store.published(new.module) != new]

    if not (any(map(unpublished, staged)) or (force and Ledger(prefix).taken_back)):
        return {}
    with switch.locked(prefix):
        ledger = Ledger(prefix)
        bans: dict[str, dict[Installation, str]] = {entry: {} for entry in staged}
        for entry, build in staged.items():
            for new in build.installations if ledger.in_force else ():
                inputs = store.inputs_of(new) if store.published(new.module) != new else None
                bans[entry].update(ledger.bans(new, inputs))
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
            if bans[entry] and not force:
                held[entry] = next(iter(bans[entry].values()))
        while blocked := {
            entry: why
            for entry in staged.keys() - held.keys()
            for new in unpublished(entry)
            for other in held
            if (why := _why_tied(new.module, other, staged[other]))
        }:
            held.update(blocked)
        going = [e for e in staged if e not in held and (force or unpublished(e))]
        loaded = dict.fromkeys(each for entry in going for each in staged[entry].installations)
        back = [
            *(each for each in loaded if each in ledger.taken_back),
            *(b for e in going for b in bans[e]),
        ]
        changes = [
            Change(module=new.module, before=old, after=new)
            for new in loaded
            if (old := store.published(new.module)) != new or new in back
        ]
        if changes:
            publication = Publication(action="publish", changes=changes, run=run, given_back=back)
            carry_out(prefix, publication)
    _warn_of_dependents(prefix, (c.module for c in changes if c.before not in (None, c.after)))
    return {entry: why for entry, why in held.items() if unpublished(entry)}


def carry_out(prefix: Prefix, publication: Publication) -> None:
    """Make its changes, with the defaults that follow, in one step. Hold `switch.locked`."""
    store, ledger = BuildStore(prefix), Ledger(prefix)
    path, after = ledger.prepare(publication), {c.module: c.after for c in publication.changes}
    files: dict[Path, Path | str | None] = {}
    links: dict[Path, Path] = {}
    folders = set()  # of the packages
    for change in publication.changes:
        file = prefix.module_file(change.module)
        build = store.build_of(change.after) if change.after else None
        change.revision = build.record.revision if build else None
        if change.before != change.after:
            store.retire(change.module)
            if file.exists():  # also if the new one has another syntax, as Lmod prefers Lua
                files[file] = None
                links.update(dict.fromkeys(_class_links(prefix.modules, file), file))
            if build:
                file = prefix.modules / build.file.relative_to(build.modules)
                files[file] = build.file
                own = (
                    link.relative_to(build.modules) for link in _class_links(build.modules, file)
                )
                links.update(dict.fromkeys(map(prefix.modules.joinpath, own), file))
        if change.module.is_package:
            folders.add(file.parent)
    for folder in folders:
        coming = {defaults.version_of(f) for f, new in files.items() if new and f.parent == folder}
        going = {defaults.version_of(file) for file in files if file.parent == folder}
        present = defaults.versions_in(folder) - going | coming
        bad = {
            prefix.naming.name(each.module).partition("/")[2]
            for each in ledger.taken_back
            if each.module.name == folder.name
            if after.get(each.module, store.published(each.module)) == each
            if prefix.naming.folder(prefix.module_path, each.module) == folder
        }
        default = defaults.choose(present, bad)
        files.update(defaults.rc_change(prefix.naming, folder, default))
    switch.replace_files(prefix, files, links, (path, publication))


def _class_links(modules: Path, file: Path) -> list[Path]:
    """Return the links to a module file that eb sorts by moduleclass."""
    return [link for link in modules.glob(f"*/{file.parent.name}/{file.name}") if link.is_symlink()]


def _warn_of_dependents(prefix: Prefix, replaced: Iterable[Module]) -> None:
    """Name the published modules that were built against an earlier build of one of these."""
    dependents = Dependents(prefix)
    for module in replaced:
        built = prefix.module_file(module).stat().st_mtime
        if older := [name_of(f) for f in dependents.of(module) if f.stat().st_mtime < built]:
            text = f"warning: {module} is newer than {', '.join(older)}. Build these too."
            progress.say(text, "yellow")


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
