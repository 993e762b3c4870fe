"""Checks of built libraries that EasyBuild's sanity check does not make."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile

from fp8build.host.cuda import Architecture
from fp8build.host.module import Module
from fp8build.host.tools import HostTools
from fp8build.recipes.stacks.base import Stack
from fp8build.store.builds import BuildStore
from fp8build.store.installed import Selection
from fp8build.util.errors import Failed
from fp8build.util.process import Command, capture, stderr_tail


def architectures(
    stack: Stack, tools: HostTools, module: Module, selection: Selection
) -> list[str]:
    """Return the module's GPU architectures. Raise Failed if they are not as declared."""
    build = BuildStore(tools.prefix).build_of(selection[module])
    if build and build.record.architectures is not None:
        return build.record.architectures
    _check_search_paths(selection[module].root)
    if stack.toolkit is None or stack.is_prebuilt:
        return []
    if stack.host_cuda is None:
        cuobjdump = [str(selection[stack.toolkit].root / "bin" / "cuobjdump")]
    elif toolkit := tools.find(stack.host_cuda):
        cuobjdump = toolkit.programs["cuobjdump"]
    else:
        return []
    is_package = module == stack.module
    folders = [selection[part].root for part in [module, *(stack.libraries if is_package else [])]]
    prebuilt = stack.package_lock.device_code if stack.package_lock else ()
    found = _device_code(folders, cuobjdump, stack.capabilities, prebuilt)
    if is_package and not found and _is_meant_for_cuda(stack, tools):
        cause = "The build holds no CUDA code, though its PyTorch entry names a toolkit."
        raise Failed(f"{cause}\nMake the package use nvcc, or remove cuda from the entry.")
    return found


def _is_meant_for_cuda(stack: Stack, tools: HostTools) -> bool:
    """Return False for one without CUDA files, if the entry's toolkit may be for another."""
    if len(stack.matrix.packages) == 1:
        return True
    files = stack.fetched_files(tools.prefix) or stack.package.source.files
    return not files or any(name.endswith((".cu", ".cuh")) for name in files)


def _libraries(folders: Sequence[Path]) -> Iterator[tuple[Path, ELFFile]]:
    for path in sorted(path for folder in folders for path in folder.rglob("*.so*")):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                try:
                    elf = ELFFile(file)
                except ELFError:
                    continue
                yield path, elf


def _check_search_paths(folder: Path) -> None:
    """Refuse CUDA's stubs in an RPATH: a stub in place of the driver hides every GPU."""
    for path, elf in _libraries([folder]):
        dynamic = elf.get_section_by_name(".dynamic")
        for tag in dynamic.iter_tags() if isinstance(dynamic, DynamicSection) else ():
            for entry in (getattr(tag, "rpath", "") or getattr(tag, "runpath", "")).split(":"):
                if "stubs" in Path(entry).parts:
                    advice = "Give that folder to the linker with -L only."
                    raise Failed(f"{path.name} has CUDA's stubs in its RPATH: {entry}\n{advice}")


def _device_code(
    folders: list[Path], cuobjdump: Command, wanted: Sequence[Architecture], prebuilt: Sequence[str]
) -> list[str]:
    """Return the GPU architectures in the libraries under `folders`.

    Each library with any must have all `wanted`, unless it came `prebuilt` in a dependency's wheel.
    """
    found: set[str] = set()
    for path, elf in _libraries(folders):
        if elf.get_section_by_name(".nv_fatbin") is None:
            continue
        result = capture([*cuobjdump, "--list-elf", path])
        if result.returncode:
            raise Failed(f"cuobjdump cannot read {path}: {stderr_tail(result)}")
        own = set(re.findall(r"\.(sm_\d+[a-z]?)\.cubin", result.stdout))
        # cuobjdump lists the code for 10.0f as sm_100.
        plain = {name.rstrip("af") for name in own}
        lacking = [str(item) for item in wanted if item.sm.removesuffix("f") not in own | plain]
        if lacking and not any(str(path).endswith(f"/site-packages/{name}") for name in prebuilt):
            raise Failed(
                f"{path.name} has code for {', '.join(sorted(own)) or 'no GPU'}, but none for "
                f"capability {', '.join(lacking)}.\nBuild it so, or set package.capabilities."
            )
        found |= own
    return sorted(found, key=lambda name: (len(name), name))
