"""Shows on a real torch that each reproducer fails without its patch and passes with it."""

from __future__ import annotations

import contextlib
import shlex
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fp8build.host.interpreter import Interpreter
from fp8build.host.requirements import Gcc, Python
from fp8build.host.tools import HostTools
from fp8build.matrix.cells import PyTorchEntry
from fp8build.patches.catalog import CatalogPatch, covering
from fp8build.patches.hotfix import pack as hotfix
from fp8build.patches.releases import Releases
from fp8build.patches.reproducer import Result, TorchEnvironment
from fp8build.recipes.stack import oldest_gcc
from fp8build.sources import wheels
from fp8build.sources.tree import write_tree
from fp8build.util import progress
from fp8build.util.errors import Error, Unavailable
from fp8build.util.process import capture, clean_environment, stderr_tail
from fp8build.workspace import Workspace


@dataclass(frozen=True)
class Proof:
    patch: str
    pytorch: str
    verdict: Literal["proved", "failed", "not-run"]
    reason: str


@dataclass(frozen=True)
class UnpatchedTorch:
    """An unpatched torch."""

    id: str
    release: str
    torch: TorchEnvironment
    folder: Path  # of the torch package
    standard: int

    @classmethod
    def of(cls, interpreter: Interpreter, id: str | None = None) -> UnpatchedTorch:
        release = interpreter.torch_version.partition("+")[0]
        standard = interpreter.torch_build().cxx_standard
        torch = TorchEnvironment(interpreter.program)
        return cls(id or str(interpreter.program), release, torch, interpreter.torch, standard)


def exit_code(proofs: Sequence[Proof]) -> int:
    """A patch needs one proof. That another torch cannot show its fault is no flaw."""
    if any(proof.verdict == "failed" for proof in proofs):
        return 1
    proved = {proof.patch for proof in proofs if proof.verdict == "proved"}
    return 0 if proofs and all(proof.patch in proved for proof in proofs) else 3


@dataclass(frozen=True)
class Prover:
    fixes: Sequence[CatalogPatch]  # all, since one may need those before it
    chosen: Sequence[CatalogPatch]
    releases: Releases
    host: HostTools
    offline: bool

    def prove(
        self,
        workspace: Workspace | None,
        entries: Sequence[PyTorchEntry],
        more: Iterable[Interpreter],
    ) -> list[Proof]:
        proofs: list[Proof] = []
        for entry in entries:
            assert workspace
            fixes = covering(self.chosen, entry.release)
            try:
                with _witness(workspace, entry) if fixes else contextlib.nullcontext() as witness:
                    proofs += self._on(witness) if witness else []
            except Unavailable as error:
                proofs += [Proof(fix.name, entry.id, "not-run", str(error)) for fix in fixes]
        for interpreter in more:
            proofs += self._on(UnpatchedTorch.of(interpreter))
        for fix in self.chosen:
            if all(proof.patch != fix.name for proof in proofs):
                reason = f"there is no PyTorch in its range, {fix.range}"
                proofs.append(Proof(fix.name, "-", "not-run", reason))
        order = [fix.name for fix in self.chosen]
        return sorted(proofs, key=lambda proof: order.index(proof.patch))

    def _on(self, witness: UnpatchedTorch) -> Iterator[Proof]:
        for fix in covering(self.chosen, witness.release):
            with progress.step(f"Proving {fix.name} on {witness.id}"):
                try:
                    yield Proof(fix.name, witness.id, "proved", self._prove(fix, witness))
                except Unavailable as error:
                    yield Proof(fix.name, witness.id, "not-run", str(error))
                except Error as error:
                    yield Proof(fix.name, witness.id, "failed", str(error))

    def _prove(self, fix: CatalogPatch, witness: UnpatchedTorch) -> str:
        """Returns how the fault showed."""
        if fix.reproducer is None:
            raise Unavailable("it has no reproducer")
        if not (fix.is_python or fix.table.hotfix):
            raise Unavailable("only a source build can take it")
        in_range = covering(self.fixes, witness.release)
        earlier = [other for other in in_range[: in_range.index(fix)] if other.is_python]
        without = self._run(fix, earlier, witness)
        if without.outcome in ("not affected", "cannot run"):
            raise Unavailable(without.words)
        patched = self._run(fix, [*earlier, fix], witness)
        if patched.outcome != "passes":
            raise Error(f"the reproducer does not pass with the patch: {patched.words}")
        if without.outcome == "passes":
            raise Error("the reproducer passes without the patch too, so it proves nothing")
        return f"without it: {without.words}"

    def _run(
        self, fix: CatalogPatch, series: Sequence[CatalogPatch], witness: UnpatchedTorch
    ) -> Result:
        assert fix.reproducer
        snapshot = hotfix.originals(witness.folder, witness.release, series, self.releases)
        for one in series:
            fit = one.check(snapshot)
            if fit.status == "upstream" and one is fix:
                raise Unavailable("this PyTorch has the patch already")
            if fit.status != "upstream":
                fit.require(one.patch, f"PyTorch {witness.release}").apply_to(snapshot.files)
        env = clean_environment()
        if not all(one.is_python for one in series):
            need = Gcc(oldest_gcc(witness.standard), None)
            compiler = self.host.find(need) or self.host.provide(need, offline=self.offline)
            env["CXX"] = shlex.join(compiler.programs["g++"])
        with tempfile.TemporaryDirectory(prefix="fp8build-prove") as scratch:
            source, site = Path(scratch, "source"), Path(scratch, "site")
            installer = hotfix.installer(witness.folder, witness.standard, series)
            write_tree({**snapshot.files, **installer}, source)
            built = capture(
                witness.torch.command(source / "install.py", site), env=env, timeout=1800
            )
            if built.returncode:
                errors = [line for line in built.stderr.splitlines() if "error" in line]
                raise Error("\n".join([*errors[:1], stderr_tail(built, 1)]))
            torch = TorchEnvironment(witness.torch.python, [site, *witness.torch.folders])
            return torch.reproduce(fix.reproducer)


@contextlib.contextmanager
def _witness(workspace: Workspace, entry: PyTorchEntry) -> Iterator[UnpatchedTorch]:
    """An installed wheel is patched, so a fresh copy is unpacked."""
    if entry.interpreter:
        yield UnpatchedTorch.of(entry.interpreter, entry.id)
        return
    if entry.origin != "wheel":
        raise Unavailable("only wheels and interpreters give a torch without the patch")
    prefix = workspace.prefix
    with prefix.locked():
        python, stack = workspace.provide(Python(entry.python)).program, workspace.stack(entry)
        paths = []
        for recipe in stack.portable_recipes():
            folder = prefix.sources / recipe.module.folder
            wheels.fetch(recipe.wheels, entry.python, folder, offline=workspace.offline)
            paths += [folder / wheel.filename for wheel in recipe.wheels]
    prefix.build.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=prefix.build) as name:
        with progress.step(f"Unpacking the wheels of PyTorch {entry.version}"):
            for path in paths:
                with zipfile.ZipFile(path) as archive:
                    archive.extractall(name)
        site = Path(name)
        torch = TorchEnvironment(python, [site])
        yield UnpatchedTorch(
            entry.id, entry.release, torch, site / "torch", stack.torch.cxx_standard
        )
