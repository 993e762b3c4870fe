"""Whether a patch fits a source. That it fails is never taken to mean that it was merged."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from fp8build.patches import gnu, levels
from fp8build.patches.port.patch import port
from fp8build.patches.port.splice import is_applied, remains
from fp8build.patches.port.tokens import Code, holds, language_of
from fp8build.patches.snapshot import Snapshot
from fp8build.sources.diff import Patch, decode, strip
from fp8build.sources.tree import File
from fp8build.util.errors import Error, Failed

Status = Literal["applies", "offset", "fuzz", "fails", "upstream", "no-source"]
FITTING: tuple[Status, ...] = ("applies", "offset", "fuzz")


@dataclass(frozen=True)
class CheckResult:
    status: Status
    details: Sequence[str] = ()
    portable: bool = False  # it fails, but only for the layout
    after: dict[str, File | None] = field(default_factory=dict)  # the files that it would change

    def apply_to(self, files: dict[str, File], folder: str = "") -> None:
        for name, file in self.after.items():
            path = posixpath.join(folder, name)
            if file:
                files[path] = file
            else:
                files.pop(path, None)

    def require(self, patch: Patch, source: str) -> CheckResult:
        if self.status not in FITTING:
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
    """`merged` is code that shows upstream's own fix, where that is not this patch."""
    level = levels.guess(patch, snapshot) if level is None else level
    files = snapshot.files
    targets = [(section, levels.target(section, level, files)) for section in patch.sections]
    for section, path in targets:
        if not any(strip(name, level) for name in section.names):
            return CheckResult(
                "fails", [f"{path}: at level {level}, this is no path inside the source"]
            )
        if path not in files and (why := snapshot.cannot_tell(path)):
            return CheckResult("no-source", [why])
    tried = gnu.attempt(patch, level, files, options)
    after = {path: tried.files.get(path) for path in patch.paths(level)}
    if not tried.failures and not tried.fuzz:
        return CheckResult("offset" if tried.offsets else "applies", tried.offsets, after=after)
    if _is_undone(patch, level, snapshot) or _has_every_change(patch, level, snapshot):
        return CheckResult("upstream", ["the source already has every change"])
    if not tried.failures:
        return CheckResult("fuzz", tried.fuzz, after=after)
    if merged and _has_other_fix(patch, level, snapshot, merged):
        return CheckResult("upstream", ["the faulty code is gone, and upstream's fix is there"])
    meant = patch.paths(levels.plain_level(patch))  # a guess may have hit a namesake
    for path in () if snapshot.installed else meant:
        if path not in files and (why := snapshot.cannot_tell(path)):
            return CheckResult("no-source", [why])
    missing = [
        f"{path}: there is no such file"
        for section, path in targets
        if path not in files and path not in tried.files and not section.creates
    ]
    failures = [text for text in tried.failures if not missing or ": " in text]
    return CheckResult("fails", [*missing, *failures], _is_portable(patch, level, snapshot))


def _is_undone(patch: Patch, level: int, snapshot: Snapshot) -> bool:
    # Deleting a file that is absent proves nothing: the source may be quite another one.
    paths = patch.paths(level)
    known = any(
        path in snapshot.files or path.rpartition("/")[0] in snapshot.folders for path in paths
    )
    backwards = gnu.attempt(patch, level, snapshot.files, ["--reverse", "--fuzz=0"])
    if not known or backwards.failures:
        return False
    return not backwards.offsets or not any(
        remains(code, hunk)
        for section in patch.sections
        for code in [_code(levels.target(section, level, snapshot.files), snapshot)]
        for hunk in section.hunks
    )


def _code(path: str, snapshot: Snapshot) -> Code:
    file = snapshot.files.get(path)
    return Code(decode(file.content) if file else "", language_of(path))


def _has_every_change(patch: Patch, level: int, snapshot: Snapshot) -> bool:
    """Also if the source was reformatted since."""
    for section in patch.sections:
        code = _code(levels.target(section, level, snapshot.files), snapshot)
        if section.moves or not section.hunks:
            return False
        if not all(is_applied(code, hunk) for hunk in section.hunks):
            return False
    return True


def _has_other_fix(patch: Patch, level: int, snapshot: Snapshot, merged: Sequence[str]) -> bool:
    codes = [_code(levels.target(s, level, snapshot.files), snapshot) for s in patch.sections]
    faulty = any(holds(code, h.old) for code, s in zip(codes, patch.sections) for h in s.hunks)
    return not faulty and all(any(holds(code, text) for code in codes) for text in merged)


def _is_portable(patch: Patch, level: int, snapshot: Snapshot) -> bool:
    try:
        port(patch, snapshot, level)
    except Error:
        return False
    return True
