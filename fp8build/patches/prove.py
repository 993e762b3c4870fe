"""Shows on a real torch that each reproducer fails without its patch and passes with it."""

from __future__ import annotations

import contextlib
import shlex
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from fp8build.host.interpreter import Interpreter
from fp8build.host.requirements import Gcc
from fp8build.host.tools import HostTools
from fp8build.host.torch_build import oldest_gcc
from fp8build.patches.catalog import CatalogPatch, covering
from fp8build.patches.hotfix import pack as hotfix
from fp8build.patches.releases import Releases
from fp8build.patches.reproducer import Result, TorchEnvironment
from fp8build.sources.tree import write_tree
from fp8build.util import progress
from fp8build.util.errors import Error, Unavailable
from fp8build.util.process import capture, clean_environment, stderr_tail


@dataclass(frozen=True)
class Proof:
    patch: str
    pytorch: str
    verdict: Literal["proved", "failed", "not-run"]
    reason: str


@dataclass(frozen=True)
class UnpatchedTorch:
    torch: TorchEnvironment
    folder: Path  # of the torch package
    standard: int  # of C++

    @classmethod
    def of(cls, interpreter: Interpreter) -> AbstractContextManager[UnpatchedTorch]:
        torch, standard = (
            TorchEnvironment(interpreter.program),
            interpreter.torch_build().cxx_standard,
        )
        return contextlib.nullcontext(cls(torch, interpreter.torch, standard))


class Candidate(NamedTuple):
    """A PyTorch to prove patches on. It is set up only if one of them covers its release."""

    id: str
    release: str
    set_up: Callable[[], AbstractContextManager[UnpatchedTorch]]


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
    tools: HostTools

    def prove(self, candidates: Iterable[Candidate]) -> list[Proof]:
        proofs: list[Proof] = []
        for id, release, set_up in candidates:
            if fixes := covering(self.chosen, release):
                try:
                    with set_up() as witness:
                        proofs += [self._attempt(fix, witness, id, release) for fix in fixes]
                except Unavailable as error:
                    proofs += [Proof(fix.name, id, "not-run", str(error)) for fix in fixes]
        for fix in self.chosen:
            if all(proof.patch != fix.name for proof in proofs):
                reason = f"there is no PyTorch in its range, {fix.range}"
                proofs.append(Proof(fix.name, "-", "not-run", reason))
        order = [fix.name for fix in self.chosen]
        return sorted(proofs, key=lambda proof: order.index(proof.patch))

    def _attempt(self, fix: CatalogPatch, witness: UnpatchedTorch, id: str, release: str) -> Proof:
        with progress.step(f"Proving {fix.name} on {id}"):
            try:
                return Proof(fix.name, id, "proved", self._prove(fix, witness, release))
            except Unavailable as error:
                return Proof(fix.name, id, "not-run", str(error))
            except Error as error:
                return Proof(fix.name, id, "failed", str(error))

    def _prove(self, fix: CatalogPatch, witness: UnpatchedTorch, release: str) -> str:
        """Returns how the fault showed."""
        if fix.reproducer is None:
            raise Unavailable("it has no reproducer")
        if not (fix.is_python or fix.table.hotfix):
            raise Unavailable("only a source build can take it")
        in_range = covering(self.fixes, release)
        earlier = [other for other in in_range[: in_range.index(fix)] if other.is_python]
        without = self._run(fix, earlier, witness, release)
        if without.outcome in ("not affected", "cannot run"):
            raise Unavailable(without.words)
        patched = self._run(fix, [*earlier, fix], witness, release)
        if patched.outcome != "passes":
            raise Error(f"the reproducer does not pass with the patch: {patched.words}")
        if without.outcome == "passes":
            raise Error("the reproducer passes without the patch too, so it proves nothing")
        return f"without it: {without.words}"

    def _run(
        self,
        fix: CatalogPatch,
        series: Sequence[CatalogPatch],
        witness: UnpatchedTorch,
        release: str,
    ) -> Result:
        assert fix.reproducer
        snapshot = hotfix.originals(witness.folder, release, series, self.releases)
        for one in series:
            fit = one.check(snapshot)
            if fit.status == "upstream" and one is fix:
                raise Unavailable("this PyTorch has the patch already")
            if fit.status != "upstream":
                fit.require(one.patch, f"PyTorch {release}").apply_to(snapshot.files)
        env = clean_environment()
        if not all(one.is_python for one in series):
            need = Gcc(oldest_gcc(witness.standard), None)
            compiler = self.tools.find(need) or self.tools.provide(need)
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
