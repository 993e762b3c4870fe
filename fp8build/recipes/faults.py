"""Whether the PyTorch of a matrix's entry has the faults that patches.toml knows."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from fp8build.host.prefix import Prefix
from fp8build.patches.catalog import CatalogPatch
from fp8build.patches.check import FITTING
from fp8build.patches.reproducer import TorchEnvironment
from fp8build.patches.snapshot import Archive, Folder
from fp8build.recipes.stack import Stack


def require_fit(stack: Stack, prefix: Prefix) -> None:
    """Raises Failed if a patch does not fit the entry's wheel. That may not be here yet."""
    fixes = [fix for fix in stack.fixes if fix.is_python]
    for wheel in stack.lock.wheels if stack.lock and fixes else ():
        path = prefix.sources / stack.entry.module.folder / wheel.filename
        if wheel.name == "torch" and path.exists() and path.stat().st_size == wheel.size:
            snapshot = Archive(path).read({name for fix in fixes for name in fix.paths})
            for fix in fixes:
                fix.check(snapshot).require(fix.patch, wheel.filename).apply_to(snapshot.files)


def describe(stack: Stack, prefix: Prefix) -> Iterator[tuple[bool, str]]:
    """For each fault that the installed torch has or may have: whether it is cured, and a text."""
    entry = stack.entry
    for fix in stack.fixes:
        present, evidence = _examine(stack, prefix, fix)
        if present is False:
            continue
        has = "has" if present else "may have"
        text = f"PyTorch {entry.id} {has} a fault: {fix.table.fixes} ({evidence})."
        curable = present and entry.interpreter and (fix.is_python or fix.table.hotfix)
        if curable and entry.hotfix:
            yield True, f"{text}\n{entry.hotfix_module} mends it."
        elif curable:
            yield False, f"{text}\nGive its entry hotfix = true."
        else:
            yield False, f"{text}\nBuild it from source with {fix.name}."


def _examine(stack: Stack, prefix: Prefix, fix: CatalogPatch) -> tuple[bool | None, str]:
    interpreter, root = stack.entry.interpreter, prefix.install_folder(stack.entry.module)
    if stack.entry.easyconfig:  # eb keeps a copy of each patch that it has applied
        if not root.exists() or any(
            (root / "easybuild" / name).exists() for name in (fix.name, *fix.table.same_as)
        ):
            return False, ""
        site = next(root.glob("lib/python*/site-packages"), None)
        if not (fix.is_python and site):
            return None, "it was built without the patch"
        return _in_files(fix, site)
    if fix.is_python:
        if interpreter is None:
            return False, ""  # a wheel is patched as it is installed
        return _in_files(fix, interpreter.torch.parent)
    if interpreter:
        torch = TorchEnvironment(interpreter.program)
    else:
        sites = [*root.glob("lib/python*/site-packages"), *root.glob("env/lib/*/site-packages")]
        if not sites or stack.toolchain:
            return False, ""  # there is nothing to try, or not outside its module
        torch = TorchEnvironment(prefix.install_folder(stack.python) / "bin" / "python", sites)
    if fix.reproducer is None:
        return None, "it has no reproducer"
    outcome, words = torch.reproduce(fix.reproducer)
    return (None if outcome == "cannot run" else outcome == "fails"), words


def _in_files(fix: CatalogPatch, site: Path) -> tuple[bool | None, str]:
    fit = fix.check(Folder(site).read(fix.paths))
    if fit.status in FITTING or fit.portable:
        return True, f"{fix.paths[0]} is not patched"
    return (False if fit.status == "upstream" else None), "its files are not the release's"
