"""Checks each patch alone against each release or source."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from fp8build.patches import levels
from fp8build.patches.catalog import CatalogPatch
from fp8build.patches.check import APPLYING, CheckResult, check
from fp8build.patches.releases import Releases, to_try
from fp8build.patches.snapshot import Snapshot, Source
from fp8build.sources.diff import Patch, read_patch
from fp8build.util.errors import BadInput, Unavailable


@dataclass(frozen=True)
class CheckRow:
    patch: str
    source: str
    result: CheckResult
    in_range: bool = True
    warning: str | None = None

    @property
    def exit_code(self) -> int:
        bad = {"fails": 1, "upstream": 1, "no-source": 3}
        return bad.get(self.result.status, 0) if self.in_range else 0

    @property
    def details(self) -> list[str]:
        return [self.result.status, *self.result.explanation()]

    def as_json(self) -> dict[str, object]:
        core = {"patch": self.patch, "source": self.source, "status": self.result.status}
        details = self.result.explanation()
        return {**core, "in_range": self.in_range, "details": details, "warning": self.warning}


def exit_code(rows: Iterable[CheckRow]) -> int:
    return min((row.exit_code for row in rows if row.exit_code), default=0)


@dataclass(frozen=True)
class PatchToCheck:
    """A patch, with its entry in patches.toml if it has one."""

    patch: Patch
    listed: CatalogPatch | None
    named: bool = False  # on the command line

    @property
    def paths(self) -> list[str]:
        return self.listed.paths if self.listed else self.patch.paths(levels.in_pytorch(self.patch))

    def row(
        self, label: str, release: str | None, result: CheckResult, catalog: Sequence[CatalogPatch]
    ) -> CheckRow:
        if self.listed is None or release is None or release in self.listed.range:
            return CheckRow(self.patch.name, label, result)
        if self.named and result.status in ("fails", "no-source"):
            return CheckRow(self.patch.name, label, result)
        own, warning = self.listed, None
        siblings = [f for f in catalog if f.table.fixes == own.table.fixes and release in f.range]
        if siblings or result.status == "upstream":
            pass
        elif result.status in APPLYING or result.portable:
            warning = f"the bug is still there in {release}, outside the range {own.range}"
        else:
            warning = f"nothing shows that {release} is free of the bug"
        return CheckRow(self.patch.name, label, result, in_range=False, warning=warning)

    def check(self, snapshot: Snapshot) -> CheckResult:
        return check(self.patch, snapshot, merged=self.listed.table.merged if self.listed else ())


def patches_to_check(paths: Sequence[Path], catalog: Sequence[CatalogPatch]) -> list[PatchToCheck]:
    """Return the named files, or else all patches of the catalog."""
    if not paths:
        return [PatchToCheck(listed.patch, listed) for listed in catalog]
    found = []
    for patch in map(read_patch, paths):
        listed = next((item for item in catalog if _same(item.patch, patch)), None)
        found.append(PatchToCheck(patch, listed.with_patch(patch) if listed else None, named=True))
    return found


def _same(listed: Patch, given: Patch) -> bool:
    return listed.name == given.name or listed.content == given.content


def on_sources(
    chosen: Sequence[PatchToCheck], sources: Sequence[Source], catalog: Sequence[CatalogPatch]
) -> list[CheckRow]:
    wanted = {path for subject in chosen for path in levels.candidates(subject.patch)}
    snapshots = [source.read(wanted) for source in sources]
    return [
        subject.row(str(source.path), snapshot.version, subject.check(snapshot), catalog)
        for subject in chosen
        for source, snapshot in zip(sources, snapshots)
    ]


def on_releases(
    chosen: Sequence[PatchToCheck],
    releases: Releases,
    catalog: Sequence[CatalogPatch],
    own: Sequence[str],
    asked: Sequence[str] = (),
) -> list[CheckRow]:
    """Check the `asked` releases, or else those in and next to each range, and the matrix's."""
    for subject in chosen:
        if not (asked or own or subject.listed):
            message = f"Nothing says what to check {subject.patch.name} against."
            raise BadInput(f"{message}\nGive --source, --pytorch or a matrix.")

    def check_release(pair: tuple[PatchToCheck, str]) -> CheckRow:
        subject, release = pair
        try:
            snapshot = releases.read([release], subject.paths)
            result = (subject.listed or subject).check(snapshot)
        except Unavailable as error:
            result = CheckResult("no-source", str(error).splitlines())
        return subject.row(release, release, result, catalog)

    pairs = []
    for subject in chosen:
        default = to_try(subject.listed.range, own) if subject.listed else set(own)
        pairs += [(subject, release) for release in sorted(asked or default, key=Version)]
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(check_release, pairs))
