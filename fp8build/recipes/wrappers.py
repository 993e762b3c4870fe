"""Recipes for modules that wrap what the host already has, without changing it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path, PurePosixPath

from fp8build.host.interpreter import Interpreter
from fp8build.host.module import Module
from fp8build.host.requirements import Cuda, Gcc, Python, Tool, ToolRequirement
from fp8build.recipes.render import Recipe, render
from fp8build.util.files import read_text


def wrap_tool(requirement: ToolRequirement, tool: Tool) -> Recipe:
    if isinstance(requirement, Python):
        return wrap_python(requirement.module, tool.program)
    # Scripts rather than links, because these programs find their files from their own path.
    files = {
        f"bin/{name}": f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'
        for name, command in tool.programs.items()
    }
    variables = {}
    if isinstance(requirement, Cuda):
        variables = {"CUDA_HOME": str(tool.root)}
    elif isinstance(requirement, Gcc):
        variables = {"CC": "gcc", "CXX": "g++"}
    return _wrapper(
        requirement.module,
        f"{requirement.module.name} {tool.version} of this host",
        files,
        after=["chmod +x bin/*"],
        variables=variables,
        check=f"{next(iter(tool.programs))} --version",
        moduleclass="devel",
    )


def find_tool(wanted: ToolRequirement) -> Recipe:
    """Return a wrapper's recipe without a path: it looks for the tool when eb builds it."""
    oldest = newest = wanted.module.version
    if isinstance(wanted, Gcc):
        oldest, newest = str(wanted.oldest), str(wanted.newest or 999)
        majors = range(wanted.newest or 20, wanted.oldest - 1, -1)
        program, candidates = "g++", ["g++", *(f"g++-{major}" for major in majors)]
    elif isinstance(wanted, Cuda):
        folders = ('"$CUDA_HOME"', f"/usr/local/cuda-{oldest}", "/usr/local/cuda")
        program, candidates = "nvcc", [*(f"{folder}/bin/nvcc" for folder in folders), "nvcc"]
    elif isinstance(wanted, Python):
        program, candidates = "python", [f"/usr/bin/python{oldest}", f"python{oldest}", "python3"]
    else:
        program, candidates, newest = "cmake", ["cmake"], "999"
    return render(
        "found_tool",
        wanted.module,
        homepage="(none)",
        description=f"{wanted}, as this host has it",
        wanted=wanted,
        program=program,
        candidates=candidates,
        oldest=oldest,
        newest=newest,
    )


def wrap_python(module: Module, program: Path) -> Recipe:
    """Return the recipe of a venv, which ignores ~/.local and gives eb a `python` with pip."""
    customize = resources.files(__package__).joinpath("templates/sitecustomize.py.txt").read_text()
    return _wrapper(
        module,
        f"Python {module.version} of this host",
        {"lib/python/sitecustomize.py": customize},
        after=[shlex.join([str(program), "-I", "-m", "venv", "."])],
        paths={"PYTHONPATH": "lib/python"},
        check="python -m pip --version",
        moduleclass="lang",
    )


def _link_to(interpreter: Interpreter) -> str:
    return "".join(f"import site; site.addsitedir({folder!a})\n" for folder in interpreter.sites)


def wraps_another(folder: Path, interpreter: Interpreter) -> bool:
    """Return whether `folder` has an installation that does not wrap this environment."""
    links = [read_text(path) for path in folder.glob("lib/*/site-packages/environment.pth")]
    return folder.exists() and links != [_link_to(interpreter)]


def wrap_environment(module: Module, interpreter: Interpreter, python: Module) -> Recipe:
    return _wrapper(
        module,
        f"PyTorch {interpreter.identity()}, from {interpreter.program}",
        {f"lib/python{interpreter.python}/site-packages/environment.pth": _link_to(interpreter)},
        dependencies=[python],
        paths={"EBPYTHONPREFIXES": ""},
        check="python -c 'import torch'",
        moduleclass="ai",
    )


def _wrapper(
    module: Module,
    description: str,
    files: Mapping[str, str],
    *,
    check: str,
    moduleclass: str,
    after: Sequence[str] = (),
    dependencies: Sequence[Module] = (),
    paths: Mapping[str, str] | None = None,
    variables: Mapping[str, str] | None = None,
) -> Recipe:
    writes = [
        f"mkdir -p {PurePosixPath(name).parent} && printf %s {shlex.quote(text)} > {name}"
        for name, text in files.items()
    ]
    return render(
        "host_files",
        module,
        dependencies=dependencies,
        homepage="(none)",
        description=description,
        commands=[*writes, *after],
        files=list(files),
        paths=paths,
        variables=variables,
        check=check,
        moduleclass=moduleclass,
    )
