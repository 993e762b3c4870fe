"""Names in seconds what would fail after minutes. It installs and writes nothing."""

from __future__ import annotations

import os
import platform
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from packaging.version import Version

from fp8build.build import committed
from fp8build.build.trees import trees_of
from fp8build.host.requirements import Gcc, ToolRequirement, module_tool, why_not_compiling
from fp8build.jobs.schedulers import slurm
from fp8build.matrix import exclusions
from fp8build.matrix.cells import Cell, Node
from fp8build.matrix.pytest_paths import gather_tests
from fp8build.recipes import faults
from fp8build.recipes.render import Recipe
from fp8build.recipes.stack import Stack
from fp8build.store import installed
from fp8build.util.errors import BadInput, Error, Failed, Unavailable
from fp8build.util.files import is_writable, nearest_existing
from fp8build.util.process import capture
from fp8build.workspace import Workspace, entries_of

_UNLOCKED_GB = 9.0  # the largest release, downloaded and installed
_CONDA_GROWTH = 5  # from its packages to an environment
_SPARE_GB = 0.5  # for build folders and logs


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    text: str
    exit_code: int = 0
    of_host: bool = False  # the fault is not the matrix's or the source's

    @classmethod
    def of(cls, error: Error) -> Finding:
        return cls("error", str(error), error.exit_code)


def examine(workspace: Workspace, cells: Sequence[Cell]) -> list[Finding]:
    stacks = list(filter(None, map(workspace.known_stack, entries_of(cells))))
    own = (need for stack in stacks for need in stack.needs)
    needs = list(dict.fromkeys([module_tool(workspace.prefix.naming), *own]))
    of_input = [
        *_matrix(workspace, cells),
        *(finding for cell in cells for finding in _gpu(workspace, cell)),
        *(finding for stack in stacks for finding in _patches(workspace, stack)),
    ]
    of_host = [
        *_site(workspace, cells),
        *_system(stacks),
        *(_tool(workspace, need) for need in needs),
        *(one for node in dict.fromkeys(cell.node for cell in cells) for one in _slurm(node)),
        *_disk(workspace, cells, stacks, needs),
    ]
    return [*of_input, *(replace(finding, of_host=True) for finding in of_host)]


def _matrix(workspace: Workspace, cells: Sequence[Cell]) -> Iterator[Finding]:
    matrix = workspace.matrix
    try:
        gather_tests(matrix)
        stale = committed.check(workspace)
        if stale and committed.folder(workspace).exists():
            yield Finding("warning", "easyconfigs/ is out of date. Run fp8build recipes.")
        for lack in committed.lacking_patches(workspace, generated=False):
            yield Finding("warning", lack)
    except BadInput as error:
        yield Finding.of(error)
    for entry in entries_of(cells):
        stack = workspace.known_stack(entry)
        if stack is None:
            yield Finding("warning", f"Entry {entry.id} lacks a lock, so it is not checked yet.")
        elif why := _why_no_compiler(stack):
            key = "toolchain" if entry.toolchain else "cuda"
            yield Finding.of(matrix.mistake(["pytorch", entry.index, key], why))
    for one in matrix.exclusions:
        if exclusions.is_expired(one):
            yield Finding("warning", f"The exclusion of {one.tests} expired on {one.expires}.")


def _why_no_compiler(stack: Stack) -> str | None:
    entry, gcc = stack.entry, stack.gcc_range
    if entry.easyconfig or stack.is_prebuilt:
        return None
    if gcc.oldest > (gcc.newest or gcc.oldest):
        return (
            f"PyTorch {entry.version} needs GCC {gcc.oldest}, and CUDA {entry.cuda} takes none "
            f"after {gcc.newest}.\nChoose a newer toolkit."
        )
    has = stack.base and stack.base.gcc
    if has and not gcc.oldest <= Version(has).major <= (gcc.newest or 999):
        return f"it has GCC {has}, and this entry needs {gcc}.\nChoose another toolchain."
    return None


def _site(workspace: Workspace, cells: Sequence[Cell]) -> Iterator[Finding]:
    for tree in trees_of(workspace, cells):
        for entry in tree.entries:
            stack = tree.workspace.known_stack(entry)
            modules = stack.site_modules if stack else [entry.module] if entry.easyconfig else []
            found = installed.of_site(tree.workspace.prefix, modules)
            if missing := [module for module in modules if module not in found]:
                names, root = ", ".join(map(str, missing)), tree.workspace.prefix.root
                text = f"The site lacks {names}. eb will build that from source into {root}"
                yield Finding("warning", f"{text}, which may take hours.")
            elif modules:
                yield Finding("ok", f"{entry.id} stands on the site's {modules[-1]}")


def _slurm(node: Node) -> Iterator[Finding]:
    if node.sbatch is None:
        return
    if not slurm.is_installed():
        message = f"nodes.{node.name} has sbatch options, but this host has no Slurm on PATH."
        yield Finding.of(Unavailable(f"{message}\nRun on a login node, or choose with --node."))
    elif why := slurm.why_never(node.sbatch):
        message = f"nodes.{node.name}: Slurm would not start its jobs now: {why}"
        yield Finding.of(Unavailable(f"{message}\nCheck its sbatch options, and sinfo."))


def _gpu(workspace: Workspace, cell: Cell) -> Iterator[Finding]:
    entry, capability = cell.entry, cell.node.capability
    stack = workspace.known_stack(entry)
    if capability is None or stack is None:
        return
    torch, problem = stack.torch, None
    limit = 'limit the node with a key such as pytorch = ">=2.0"'
    if torch.cuda is None:
        problem = f"PyTorch {entry.version} is built without CUDA.\nUse a CUDA build, or {limit}."
    elif torch.architectures and not capability.runs(torch.architectures):
        problem = (
            f"PyTorch {entry.version} (CUDA {torch.cuda}) has no code for capability {capability}."
            f"\nUse a PyTorch that has on this node, or {limit}."
        )
    elif stack.is_prebuilt:
        pass  # only its tests can tell
    elif entry.cuda is None:
        problem = f"{entry.id} is a build for the CPU only.\nGive its entry a cuda key, or {limit}."
    elif capability < entry.capabilities[0] or not capability.runs(
        [
            *(one.sm for one in entry.capabilities),
            entry.capabilities[-1].sm.replace("sm", "compute"),
        ]
    ):
        problem = f"nothing is built for capability {capability}.\nAdd it to package.capabilities."
    if problem:
        yield Finding.of(workspace.matrix.mistake(["nodes", cell.node.name], problem))
    elif cell.node.sbatch is None and str(capability) not in _local_capabilities():
        text = f"{cell.id} needs a GPU of capability {capability}, and nvidia-smi shows none here."
        yield Finding("warning", text)


def _patches(workspace: Workspace, stack: Stack) -> Iterator[Finding]:
    try:
        faults.require_fit(stack, workspace.prefix)
        for cured, text in faults.describe(stack, workspace.prefix):
            yield Finding("ok" if cured else "warning", text)
    except Error as error:
        yield Finding.of(error)


def _local_capabilities() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return capture(query, timeout=10).stdout.split()


def _system(stacks: Sequence[Stack]) -> Iterator[Finding]:
    if os.getuid() == 0:
        yield Finding("warning", "You are root. EasyBuild is safer under an ordinary user.")
    programs = ["bash", "tar", *(["make"] if any(stack.libraries for stack in stacks) else [])]
    if any(recipe.patches for stack in stacks for recipe in stack.portable_recipes()):
        programs.append("patch")
    for program in programs:
        if shutil.which(program) is None:
            yield Finding.of(Failed(f"There is no {program} on PATH.\nInstall it."))
    chosen = os.environ.get("CXX")
    if chosen and (why := why_not_compiling(chosen.split())):
        message = f"The compiler CXX={chosen} does not work: {why}\nCorrect CXX, or unset it."
        yield Finding.of(Failed(message))
    glibc = platform.libc_ver()[1]
    for stack in stacks:
        old = (stack.lock or stack.conda) and Version(stack.entry.release) < Version("1.13")
        if old and glibc and Version(glibc) >= Version("2.41"):
            text = (
                f"PyTorch {stack.entry.id} wants an executable stack, which glibc {glibc} denies."
            )
            yield Finding("warning", text)


def _tool(workspace: Workspace, need: ToolRequirement) -> Finding:
    name = f"compiler {need}" if isinstance(need, Gcc) else str(need)
    tool = workspace.host.find(need)
    if tool is None and workspace.offline:
        message = f"This host has no {name}.\nRun fp8build fetch where there is a network."
        return Finding.of(Unavailable(message))
    if tool is None:
        return Finding("warning", f"This host has no {name}. It will come from conda-forge.")
    if isinstance(need, Gcc) and (why := why_not_compiling(tool.programs["g++"])):
        return Finding.of(Failed(f"The compiler {tool.program} does not work: {why}\nRepair it."))
    return Finding("ok", f"{name}: {tool.version} at {tool.program}")


def _installed_size(recipe: Recipe) -> int:
    packed = sum(package.size for package in recipe.packages)
    return sum(wheel.unpacked_size for wheel in recipe.wheels) + _CONDA_GROWTH * packed


def _disk(
    workspace: Workspace,
    cells: Sequence[Cell],
    stacks: Sequence[Stack],
    needs: Sequence[ToolRequirement],
) -> Iterator[Finding]:
    prefix = workspace.prefix
    todos = {}
    for tree in trees_of(workspace, cells):
        own = [stack for stack in stacks if stack.entry in tree.entries]
        recipes = {recipe.module: recipe for stack in own for recipe in stack.portable_recipes()}
        todos[tree.workspace.prefix] = installed.unbuilt(tree.workspace.prefix, recipes.values())
    todo = [recipe for recipes_of_tree in todos.values() for recipe in recipes_of_tree]
    downloads = {
        path: file.size
        for recipe in todo
        for file in recipe.downloads
        if not (path := prefix.sources / recipe.module.folder / file.filename).exists()
        if not (
            prefix.parent and (prefix.parent.sources / path.relative_to(prefix.sources)).exists()
        )
    }
    wanted = [
        (prefix.sources, sum(downloads.values()) / 1e9),
        *(
            (one.software, sum(map(_installed_size, todos[one])) / 1e9)
            for one in todos
            if one.shared_state is None
            or is_writable(one.software)  # only its nodes may be able to write
        ),
        (prefix.software, _UNLOCKED_GB * (len(entries_of(cells)) - len(stacks))),
        (prefix.state, sum(need.gigabytes for need in needs if not workspace.host.find(need))),
        (prefix.build, _SPARE_GB if todo else 0),
    ]
    disks: dict[int, tuple[Path, float]] = {}
    for folder, gigabytes in wanted:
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
            way_out = "Make room, choose a folder with --prefix, or build fewer with --pytorch."
            yield Finding.of(Failed(f"{text}.\n{way_out}"))
        else:
            yield Finding("ok", text)


def exit_code(findings: Sequence[Finding]) -> int:
    codes = {finding.exit_code for finding in findings}
    return next(
        (kind.exit_code for kind in (BadInput, Failed, Unavailable) if kind.exit_code in codes), 0
    )
