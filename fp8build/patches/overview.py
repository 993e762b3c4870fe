"""Which patch fits which release, each patch taken alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from fp8build.patches import levels
from fp8build.patches.catalog import CatalogPatch
from fp8build.patches.check import FITTING, CheckResult, check
from fp8build.patches.releases import Releases, to_try
from fp8build.patches.snapshot import Snapshot, Source
from fp8build.sources.diff import Patch, read_patch
from fp8build.util.errors import BadInput, Unavailable


@dataclass(frozen=True)
class CheckRow:
    patch: str
    source: str
    fit: CheckResult
    in_range: bool = True
    warning: str | None = None

    @property
    def exit_code(self) -> int:
        bad = {"fails": 1, "upstream": 1, "no-source": 3}
        return bad.get(self.fit.status, 0) if self.in_range else 0

    def as_json(self) -> dict[str, object]:
        core = {"patch": self.patch, "source": self.source, "status": self.fit.status}
        details = self.fit.explanation()
        return {**core, "in_range": self.in_range, "details": details, "warning": self.warning}


def exit_code(rows: Iterable[CheckRow]) -> int:
    return min((row.exit_code for row in rows if row.exit_code), default=0)


@dataclass(frozen=True)
class Subject:
    """A patch to check. `fix` is what patches.toml knows of it."""

    patch: Patch
    fix: CatalogPatch | None
    named: bool = False  # on the command line

    @property
    def paths(self) -> list[str]:
        return self.fix.paths if self.fix else self.patch.paths(levels.in_pytorch(self.patch))

    def row(
        self, label: str, release: str | None, fit: CheckResult, fixes: Sequence[CatalogPatch]
    ) -> CheckRow:
        if self.fix is None or release is None or release in self.fix.range:
            return CheckRow(self.patch.name, label, fit)
        if self.named and fit.status in ("fails", "no-source"):
            return CheckRow(self.patch.name, label, fit)
        own, warning = self.fix, None
        siblings = [f for f in fixes if f.table.fixes == own.table.fixes and release in f.range]
        if siblings or fit.status == "upstream":
            pass
        elif fit.status in FITTING or fit.portable:
            warning = f"the fault is still there in {release}, outside the range {own.range}"
        else:
            warning = f"nothing shows that {release} is free of the fault"
        return CheckRow(self.patch.name, label, fit, in_range=False, warning=warning)

    def check(self, snapshot: Snapshot) -> CheckResult:
        return check(self.patch, snapshot, merged=self.fix.table.merged if self.fix else ())


def subjects(paths: Sequence[Path], fixes: Sequence[CatalogPatch]) -> list[Subject]:
    """The named files, or else all of patches.toml."""
    if not paths:
        return [Subject(fix.patch, fix) for fix in fixes]
    found = []
    for patch in map(read_patch, paths):
        listed = next((fix for fix in fixes if _same(fix.patch, patch)), None)
        found.append(Subject(patch, listed.with_patch(patch) if listed else None, named=True))
    return found


def _same(listed: Patch, given: Patch) -> bool:
    return listed.name == given.name or listed.content == given.content


def on_sources(
    chosen: Sequence[Subject], sources: Sequence[Source], fixes: Sequence[CatalogPatch]
) -> list[CheckRow]:
    wanted = {path for subject in chosen for path in levels.candidates(subject.patch)}
    snapshots = [source.read(wanted) for source in sources]
    return [
        subject.row(source.label, snapshot.version, subject.check(snapshot), fixes)
        for subject in chosen
        for source, snapshot in zip(sources, snapshots)
    ]


def on_releases(
    chosen: Sequence[Subject],
    releases: Releases,
    fixes: Sequence[CatalogPatch],
    own: Sequence[str],
    asked: Sequence[str] = (),
) -> list[CheckRow]:
    """On the releases `asked` for; else in and round each range, which the matrix's `own` join."""
    for subject in chosen:
        if not (asked or own or subject.fix):
            message = f"Nothing says what to check {subject.patch.name} against."
            raise BadInput(f"{message}\nGive --source, --pytorch or a matrix.")

    def job(subject: Subject, release: str) -> Callable[[], CheckRow]:
        def run() -> CheckRow:
            try:
                snapshot = releases.read([release], subject.paths)
                fit = subject.fix.check(snapshot) if subject.fix else subject.check(snapshot)
            except Unavailable as error:
                fit = CheckResult("no-source", str(error).splitlines())
            return subject.row(release, release, fit, fixes)

        return run

    jobs = [
        job(subject, release)
        for subject in chosen
        for release in sorted(
            asked or (to_try(subject.fix.range, own) if subject.fix else set(own)), key=Version
        )
    ]
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda run: run(), jobs))
