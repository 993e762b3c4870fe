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
from fp8build.patches.bugs import Result, TorchEnvironment
from fp8build.patches.catalog import CatalogPatch, covering
from fp8build.patches.hotfix import pack as hotfix
from fp8build.patches.releases import Releases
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
        torch = TorchEnvironment(interpreter.program)
        standard = interpreter.torch_build().cxx_standard
        return contextlib.nullcontext(cls(torch, interpreter.torch, standard))


class Candidate(NamedTuple):
    """A PyTorch to prove patches on. It is set up only if one of them covers its release."""

    id: str
    release: str
    set_up: Callable[[], AbstractContextManager[UnpatchedTorch]]


def exit_code(proofs: Sequence[Proof]) -> int:
    """Return 0 if every patch has one proof and no failure. Not every torch can have its bug."""
    if any(proof.verdict == "failed" for proof in proofs):
        return 1
    proved = {proof.patch for proof in proofs if proof.verdict == "proved"}
    return 0 if proofs and all(proof.patch in proved for proof in proofs) else 3


@dataclass(frozen=True)
class Prover:
    patches: Sequence[CatalogPatch]  # all, since one may need those before it
    chosen: Sequence[CatalogPatch]
    releases: Releases
    tools: HostTools

    def prove(self, candidates: Iterable[Candidate]) -> list[Proof]:
        proofs: list[Proof] = []
        for id, release, set_up in candidates:
            if patches := covering(self.chosen, release):
                try:
                    with set_up() as target:
                        proofs += [self._attempt(patch, target, id, release) for patch in patches]
                except Unavailable as error:
                    proofs += [Proof(patch.name, id, "not-run", str(error)) for patch in patches]
        for patch in self.chosen:
            if all(proof.patch != patch.name for proof in proofs):
                reason = f"there is no PyTorch in its range, {patch.range}"
                proofs.append(Proof(patch.name, "-", "not-run", reason))
        order = [patch.name for patch in self.chosen]
        return sorted(proofs, key=lambda proof: order.index(proof.patch))

    def _attempt(self, patch: CatalogPatch, target: UnpatchedTorch, id: str, release: str) -> Proof:
        with progress.step(f"Proving {patch.name} on {id}"):
            try:
                return Proof(patch.name, id, "proved", self._prove(patch, target, release))
            except Unavailable as error:
                return Proof(patch.name, id, "not-run", str(error))
            except Error as error:
                return Proof(patch.name, id, "failed", str(error))

    def _prove(self, patch: CatalogPatch, target: UnpatchedTorch, release: str) -> str:
        """Run the reproducer without and with the patch, and return how the bug showed."""
        if patch.reproducer is None:
            raise Unavailable("it has no reproducer")
        if not (patch.is_python or patch.table.hotfix):
            raise Unavailable("only a source build can take it")
        in_range = covering(self.patches, release)
        earlier = [other for other in in_range[: in_range.index(patch)] if other.is_python]
        without = self._run(patch, earlier, target, release)
        if without.outcome in ("not affected", "cannot run"):
            raise Unavailable(without.output)
        patched = self._run(patch, [*earlier, patch], target, release)
        if patched.outcome != "passes":
            raise Error(f"the reproducer does not pass with the patch: {patched.output}")
        if without.outcome == "passes":
            raise Error("the reproducer passes without the patch too, so it proves nothing")
        return f"without it: {without.output}"

    def _run(
        self, patch: CatalogPatch, series: list[CatalogPatch], target: UnpatchedTorch, release: str
    ) -> Result:
        assert patch.reproducer
        snapshot = hotfix.originals(target.folder, release, series, self.releases)
        for item in series:
            result = item.check(snapshot)
            if result.status == "upstream" and item is patch:
                raise Unavailable("this PyTorch has the patch already")
            if result.status != "upstream":
                result.require(item.patch, f"PyTorch {release}").apply_to(snapshot.files)
        env = clean_environment()
        if not all(item.is_python for item in series):
            gcc = Gcc(oldest_gcc(target.standard), None)
            compiler = self.tools.find(gcc) or self.tools.provide(gcc)
            env["CXX"] = shlex.join(compiler.programs["g++"])
        with tempfile.TemporaryDirectory(prefix="fp8build-prove") as scratch:
            source, site = Path(scratch, "source"), Path(scratch, "site")
            installer = hotfix.installer(target.folder, target.standard, series)
            write_tree({**snapshot.files, **installer}, source)
            command = target.torch.command(source / "install.py", site)
            built = capture(command, env=env, timeout=1800)
            if built.returncode:
                errors = [line for line in built.stderr.splitlines() if "error" in line]
                raise Error("\n".join([*errors[:1], stderr_tail(built, 1)]))
            torch = TorchEnvironment(target.torch.python, [site, *target.torch.folders])
            return torch.reproduce(patch.reproducer)
