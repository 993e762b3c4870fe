"""Checks whether a patch applies to a source. One that fails is never assumed to be merged."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from fp8build.patches import gnu, levels
from fp8build.patches.port.patch import port
from fp8build.patches.port.splice import is_applied, remains
from fp8build.patches.port.tokens import Code, contains, language_of
from fp8build.patches.snapshot import Snapshot
from fp8build.sources.diff import Patch, decode, strip
from fp8build.sources.tree import File
from fp8build.util.errors import Error, Failed

Status = Literal["applies", "offset", "fuzz", "fails", "upstream", "no-source"]
APPLYING: tuple[Status, ...] = ("applies", "offset", "fuzz")


@dataclass(frozen=True)
class CheckResult:
    status: Status
    details: Sequence[str] = ()
    portable: bool = False  # it fails only because of formatting, so it can be ported
    after: dict[str, File | None] = field(default_factory=dict)  # the files that it would change

    def apply_to(self, files: dict[str, File], folder: str = "") -> None:
        for name, file in self.after.items():
            path = posixpath.join(folder, name)
            if file:
                files[path] = file
            else:
                files.pop(path, None)

    def require(self, patch: Patch, source: str) -> CheckResult:
        if self.status not in APPLYING:
            reasons = "".join(f"\n  {line}" for line in self.explanation())
            raise Failed(f"{patch.name} does not apply to {source}:{reasons}")
        return self

    def explanation(self) -> list[str]:
        hint = ["Only the layout differs: fp8build patches port can move it."]
        return [*self.details, *(hint if self.portable else [])]


def check(
    patch: Patch,
    snapshot: Snapshot,
    level: int | None = None,
    *,
    merged: Sequence[str] = (),
    options: Sequence[str] = (),
) -> CheckResult:
    """Try the patch. `merged` is code that shows upstream's fix, if that is not this patch."""
    level = levels.guess(patch, snapshot) if level is None else level
    files = snapshot.files
    targets = [(section, levels.target(section, level, files)) for section in patch.sections]
    for section, path in targets:
        if not any(strip(name, level) for name in section.names):
            detail = f"{path}: at level {level}, this is no path inside the source"
            return CheckResult("fails", [detail])
        if path not in files and (why := snapshot.why_absent(path)):
            return CheckResult("no-source", [why])
    attempt = gnu.attempt(patch, level, files, options)
    after = {path: attempt.files.get(path) for path in patch.paths(level)}
    if not attempt.failures and not attempt.fuzz:
        return CheckResult("offset" if attempt.offsets else "applies", attempt.offsets, after=after)
    if _reverse_applies(patch, level, snapshot) or _has_every_change(patch, level, snapshot):
        return CheckResult("upstream", ["the source already has every change"])
    if not attempt.failures:
        return CheckResult("fuzz", attempt.fuzz, after=after)
    if merged and _has_other_fix(patch, level, snapshot, merged):
        return CheckResult("upstream", ["the faulty code is gone, and upstream's fix is there"])
    intended = patch.paths(levels.plain_level(patch))  # a guessed level may find another file
    for path in () if snapshot.installed else intended:
        if path not in files and (why := snapshot.why_absent(path)):
            return CheckResult("no-source", [why])
    missing = [
        f"{path}: there is no such file"
        for section, path in targets
        if path not in files and path not in attempt.files and not section.creates
    ]
    failures = [text for text in attempt.failures if not missing or ": " in text]
    return CheckResult("fails", [*missing, *failures], _is_portable(patch, level, snapshot))


def _reverse_applies(patch: Patch, level: int, snapshot: Snapshot) -> bool:
    # Reversing the deletion of an absent file proves nothing: it may be another project's source.
    folders = {path.rpartition("/")[0] for path in patch.paths(level)}
    known = folders & snapshot.folders or snapshot.files.keys() & patch.paths(level)
    backwards = gnu.attempt(patch, level, snapshot.files, ["--reverse", "--fuzz=0"])
    if not known or backwards.failures:
        return False
    for section in patch.sections if backwards.offsets else ():
        code = _code(levels.target(section, level, snapshot.files), snapshot)
        if any(remains(code, hunk) for hunk in section.hunks):
            return False
    return True


def _code(path: str, snapshot: Snapshot) -> Code:
    file = snapshot.files.get(path)
    return Code(decode(file.content) if file else "", language_of(path))


def _has_every_change(patch: Patch, level: int, snapshot: Snapshot) -> bool:
    """Return whether every hunk is applied already, even if the source was reformatted since."""
    for section in patch.sections:
        code = _code(levels.target(section, level, snapshot.files), snapshot)
        if section.moves or not section.hunks:
            return False
        if not all(is_applied(code, hunk) for hunk in section.hunks):
            return False
    return True


def _has_other_fix(patch: Patch, level: int, snapshot: Snapshot, merged: Sequence[str]) -> bool:
    codes = [_code(levels.target(s, level, snapshot.files), snapshot) for s in patch.sections]
    faulty = any(contains(code, h.old) for code, s in zip(codes, patch.sections) for h in s.hunks)
    return not faulty and all(any(contains(code, text) for code in codes) for text in merged)


def _is_portable(patch: Patch, level: int, snapshot: Snapshot) -> bool:
    try:
        port(patch, snapshot, level)
    except Error:
        return False
    return True
