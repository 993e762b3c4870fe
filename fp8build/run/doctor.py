"""Finds in seconds what would fail after minutes. It installs and writes nothing."""

from __future__ import annotations

import itertools
import os
import platform
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from packaging.version import Version

from fp8build.build import committed
from fp8build.build.site_modules import why_not_offline
from fp8build.host.arch import host_arch
from fp8build.host.cuda import Capability
from fp8build.host.prefix import Prefix
from fp8build.host.requirements import Gcc, ToolRequirement, why_not_compiling
from fp8build.host.tools import HostTools
from fp8build.jobs.schedulers import new_schedulers
from fp8build.matrix import exclusions
from fp8build.matrix.cells import Cell, Matrix, targets_of
from fp8build.matrix.pytest_paths import gather_tests
from fp8build.recipes.generate import portable_recipes, site_modules
from fp8build.recipes.stacks import stacks_of
from fp8build.recipes.stacks.base import Stack
from fp8build.run.builds import by_prefix
from fp8build.store.builds import BuildStore
from fp8build.store.installed import find_current
from fp8build.util.errors import FETCH_FIRST, BadInput, Error, Failed, Unavailable
from fp8build.util.files import is_writable, nearest_existing
from fp8build.util.process import capture

_UNLOCKED_GB = 9.0  # the largest release, downloaded and installed
_CONDA_GROWTH = 5  # from its packages to an environment
_SPARE_GB = 0.5  # for build folders and logs
_StacksByPrefix = list[tuple[Prefix, list[Stack]]]


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    text: str
    exit_code: int = 0
    of_host: bool = False  # the cause is this host, not the matrix or the source

    @classmethod
    def of(cls, error: Error) -> Finding:
        return cls("error", str(error), error.exit_code)


def examine(matrix: Matrix, cells: Sequence[Cell], tools: HostTools) -> list[Finding]:
    stacks = {stack.target: stack for stack in stacks_of(matrix, tools.prefix, cells)}
    locked = [stack for stack in stacks.values() if stack.is_locked]
    native = [stack for stack in locked if stack.arch == host_arch()]
    of_stacks = (requirement for stack in native for requirement in stack.host_tools)
    wanted = list(dict.fromkeys([tools.module_tool, *of_stacks]))
    groups = [
        (group.prefix, [stacks[target] for target in targets_of(group.cells)])
        for group in by_prefix(matrix, tools.prefix, cells)
    ]
    by_entry = {stack.entry: stack for stack in native}
    unlocked = {(stack.entry, stack.arch) for stack in stacks.values() if stack not in locked}
    of_input = [
        *_matrix(matrix, stacks.values(), tools.prefix),
        *(() if tools.offline else _origins(stacks.values())),
        *(finding for cell in cells for finding in _processor(stacks[cell.target], cell, tools)),
        *(finding for cell in cells for finding in _gpu(stacks[cell.target], cell)),
        *(finding for stack in by_entry.values() for finding in _patches(stack, tools.prefix)),
    ]
    of_host = [
        *(
            f
            for prefix, own in groups
            for stack in own
            for f in _site(stack, prefix, tools.offline)
        ),
        *_system(locked),
        *(_tool(tools, requirement) for requirement in wanted),
        *_schedulers(cells),
        *_disk(tools, groups, wanted, unlocked=len(unlocked)),
    ]
    return list(dict.fromkeys([*of_input, *(replace(f, of_host=True) for f in of_host)]))


def _matrix(matrix: Matrix, stacks: Iterable[Stack], prefix: Prefix) -> Iterator[Finding]:
    try:
        for package in matrix.packages:
            gather_tests(package)
        if committed.folder(matrix).exists() and committed.check(matrix, prefix):
            yield Finding("warning", "easyconfigs/ is out of date. Run fp8build recipes.")
        for problem in committed.lacking_patches(matrix, generated=False):
            yield Finding("warning", problem)
    except BadInput as error:
        yield Finding.of(error)
    for stack in stacks:
        if not stack.is_locked:
            text = f"Entry {stack.target} lacks a lock, so it is not checked yet."
            yield Finding("warning", text)
        elif not stack.is_prebuilt and (why := stack.why_no_compiler()):
            yield Finding.of(stack.key_error("toolchain" if stack.toolchain else "cuda", why))
    for expired in filter(exclusions.is_expired, matrix.exclusions):
        yield Finding("warning", f"The exclusion of {expired.tests} expired on {expired.expires}.")


def _origins(stacks: Iterable[Stack]) -> Iterator[Finding]:
    for stack in {stack.package: stack for stack in stacks}.values():
        try:
            if warning := stack.source.check_origin():
                yield Finding("warning", warning)
        except Failed as error:
            yield Finding.of(error)


def _site(stack: Stack, prefix: Prefix, offline: bool) -> Iterator[Finding]:
    pytorch = [stack.entry.module] if stack.entry.module.of_site else []
    modules, store = site_modules(stack) if stack.is_locked else pytorch, BuildStore(prefix)
    if missing := [module for module in modules if not store.published(module)]:
        text = f"The site lacks {', '.join(map(str, missing))}. eb will build that from source"
        yield Finding("warning", f"{text} into {prefix.root}, which may take hours.")
        try:
            why = offline and why_not_offline(stack, HostTools(prefix, offline=True), missing)
        except Error as error:
            why = str(error)
        if why:
            yield Finding.of(Unavailable(f"{stack.entry.id}: {why}"))
    elif modules:
        yield Finding("ok", f"{stack.entry.id} depends on the site's {modules[-1]}")


def _schedulers(cells: Sequence[Cell]) -> Iterator[Finding]:
    for node in dict.fromkeys(cell.node for cell in cells):
        if why := new_schedulers()[node.scheduler].why_unusable(node):
            yield Finding.of(Unavailable(why))


def _processor(stack: Stack, cell: Cell, tools: HostTools) -> Iterator[Finding]:
    """Name what there is none of for a node of another architecture."""
    node, key = cell.node, ["nodes", cell.node.name]
    if node.arch == host_arch():
        return
    if why := stack.why_not_for_arch(offline=tools.offline):
        advice = 'Limit the node with a key such as pytorch = ">=2.0", or change the entry.'
        yield Finding.of(stack.matrix.key_error(key, f"{why}.\n{advice}"))
    if node.scheduler is None:
        cause = f"Node {node.name} is {node.arch}, and this host is {host_arch()}."
        yield Finding.of(Unavailable(f"{cause}\nGive the node its sbatch options."))
    if not node.setup:
        cause = f"This fp8build does not run on {node.arch}, so jobs on {node.name} need another."
        yield Finding("warning", f"{cause}\nPut one on PATH with the node's setup.")
    own = HostTools(node.prefix_in(tools.prefix))
    wanted = [own.module_tool, *(stack.host_tools if stack.is_locked else ())]
    if lacking := [str(tool) for tool in wanted if not own.is_fetched(tool)]:
        then = "It must have its own" + ", unless conda-forge has them" * (not tools.offline)
        text = f"Node {node.name} has no {', '.join(lacking)} for {node.arch} yet. {then}."
        yield Finding("warning", text)


def _gpu(stack: Stack, cell: Cell) -> Iterator[Finding]:
    if cell.node.capability is None or not stack.is_locked:
        return
    if problem := _why_no_code(stack, cell.node.capability):
        yield Finding.of(stack.matrix.key_error(["nodes", cell.node.name], problem))
    elif cell.node.scheduler is None:
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        if (wanted := str(cell.node.capability)) not in capture(query, timeout=10).stdout.split():
            text = f"{cell.id} needs a GPU of capability {wanted}, and nvidia-smi shows none here."
            yield Finding("warning", text)


def _why_no_code(stack: Stack, gpu: Capability) -> str | None:
    entry, torch = stack.entry, stack.torch
    pytorch = f"PyTorch {entry.version}" + f" for {stack.arch}" * (stack.arch != host_arch())
    limit = 'limit the node with a key such as pytorch = ">=2.0"'
    if torch.cuda is None:
        return f"{pytorch} is built without CUDA.\nUse a CUDA build, or {limit}."
    if torch.architectures and not gpu.runs(torch.architectures):
        cause = f"{pytorch} (CUDA {torch.cuda}) has no code for capability {gpu}."
        return f"{cause}\nUse a PyTorch that has on this node, or {limit}."
    if stack.is_prebuilt:
        return None  # only its tests can show that
    if entry.cuda is None:
        return f"{entry.id} is a build for the CPU only.\nGive its entry a cuda key, or {limit}."
    built = [capability.sm for capability in stack.capabilities]
    if not gpu.runs([*built, built[-1].replace("sm", "compute")]):
        return f"nothing is built for capability {gpu}.\nAdd it to package.capabilities."
    return None


def _patches(stack: Stack, prefix: Prefix) -> Iterator[Finding]:
    try:
        stack.check_patches(prefix)
        for patch in stack.patches:
            if bug := stack.find_bug(patch, prefix):
                is_fixed, remedy = stack.remedy(patch, bug)
                has = "has" if bug.certain else "may have"
                text = f"PyTorch {stack.entry.id} {has} a bug: {patch.table.fixes} ({bug.evidence})"
                yield Finding("ok" if is_fixed else "warning", f"{text}.\n{remedy}")
    except Error as error:
        yield Finding.of(error)


def _system(stacks: Sequence[Stack]) -> Iterator[Finding]:
    if os.getuid() == 0:
        yield Finding("warning", "You are root. EasyBuild is safer under an ordinary user.")
    programs = ["bash", "tar", *(["make"] if any(stack.libraries for stack in stacks) else [])]
    if any(recipe.patches for stack in stacks for recipe in portable_recipes(stack)):
        programs.append("patch")
    for program in itertools.filterfalse(shutil.which, programs):
        yield Finding.of(Failed(f"There is no {program} on PATH.\nInstall it."))
    chosen = os.environ.get("CXX")
    if chosen and (why := why_not_compiling(chosen.split())):
        message = f"The compiler CXX={chosen} does not work: {why}\nCorrect CXX, or unset it."
        yield Finding.of(Failed(message))
    glibc = platform.libc_ver()[1]
    for stack in stacks if glibc and Version(glibc) >= Version("2.41") else ():
        if stack.is_binary and Version(stack.entry.release) < Version("1.13"):
            text = f"wants an executable stack, which glibc {glibc} denies."
            yield Finding("warning", f"PyTorch {stack.entry.id} {text}")


def _tool(tools: HostTools, wanted: ToolRequirement) -> Finding:
    name = f"compiler {wanted}" if isinstance(wanted, Gcc) else str(wanted)
    tool = tools.find(wanted)
    if tool is None and tools.offline:
        return Finding.of(Unavailable(f"This host has no {name}.\n{FETCH_FIRST}"))
    if tool is None:
        return Finding("warning", f"This host has no {name}. It will come from conda-forge.")
    if isinstance(wanted, Gcc) and (why := why_not_compiling(tool.programs["g++"])):
        return Finding.of(Failed(f"The compiler {tool.program} does not work: {why}\nRepair it."))
    return Finding("ok", f"{name}: {tool.version} at {tool.program}")


def _disk(
    tools: HostTools, groups: _StacksByPrefix, wanted: list[ToolRequirement], *, unlocked: int
) -> Iterator[Finding]:
    main, downloads, installs, has_work = tools.prefix, {}, [], False
    for prefix, stacks in groups:
        recipes = {r.module: r for s in stacks if s.is_locked for r in portable_recipes(s)}
        current = find_current(BuildStore(prefix), list(recipes.values()))
        todo = [recipe for module, recipe in recipes.items() if module not in current]
        top = prefix.sources.relative_to(main.sources)
        downloads.update(
            {top / r.module.folder / f.filename: f.size for r in todo for f in r.downloads}
        )
        size = sum(wheel.unpacked_size for recipe in todo for wheel in recipe.wheels)
        size += _CONDA_GROWTH * sum(item.size for recipe in todo for item in recipe.packages)
        has_work |= bool(todo)
        if prefix.shared_state is None or is_writable(prefix.software):  # else only its nodes write
            installs.append((prefix.software, size / 1e9))
    sources = [prefix.sources for prefix in (main, main.parent) if prefix]
    present = {path for path in downloads for folder in sources if (folder / path).exists()}
    absent = {path: size for path, size in downloads.items() if path not in present}
    if absent and tools.offline:
        names = ", ".join(sorted({path.parent.name for path in absent}))
        cause = f"{main.sources} lacks {len(absent)} files for {names}."
        yield Finding.of(Unavailable(f"{cause}\n{FETCH_FIRST}"))
    needed = [
        (main.sources, sum(absent.values()) / 1e9),
        *installs,
        (main.software, _UNLOCKED_GB * unlocked),
        (main.state, sum(tool.gigabytes for tool in wanted if not tools.find(tool))),
        (main.build, _SPARE_GB if has_work else 0),
    ]
    disks: dict[int, tuple[Path, float]] = {}
    for folder, gigabytes in needed:
        if not is_writable(folder):
            yield Finding.of(BadInput(f"{folder}: cannot write there.\nChoose one with --prefix."))
            return
        device = nearest_existing(folder).stat().st_dev
        first, total = disks.get(device, (folder.parent, 0.0))
        disks[device] = first, total + gigabytes
    for folder, gigabytes in disks.values():
        free = shutil.disk_usage(nearest_existing(folder)).free / 1e9
        text = f"disk: {gigabytes:.1f} GB needed, {free:.1f} GB free at {folder}"
        if free < gigabytes:
            advice = "Make room, choose a folder with --prefix, or build fewer with --pytorch."
            yield Finding.of(Failed(f"{text}.\n{advice}"))
        else:
            yield Finding("ok", text)


def exit_code(findings: Sequence[Finding]) -> int:
    codes = {finding.exit_code for finding in findings}
    by_priority = BadInput.exit_code, Failed.exit_code, Unavailable.exit_code
    return next((code for code in by_priority if code in codes), 0)
