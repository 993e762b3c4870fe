"""What `module help` says of a package: what it is, its GPUs, and how to check it."""

from __future__ import annotations

import re

from fp8build.recipes.stacks.base import Stack

# A module file is Lua or Tcl, and eb does not quote all of a help text for them.
_PLAIN = re.compile(r"[\w ./=:,'+-]{1,100}", re.ASCII)


def of_gpus(stack: Stack) -> list[str]:
    if stack.is_prebuilt:
        return ["It came compiled, for the GPUs that its makers chose."]
    if not stack.capabilities:
        return ["It is built for the CPU only."]
    built = "It is built for the CUDA compute capabilities %(cuda_compute_capabilities)s"
    return [f"{built} (A100: 8.0, H100: 9.0)."]


def of_package(stack: Stack, imported: str | None) -> list[str]:
    lines = [f"This is {stack.module.name} for PyTorch {stack.entry.release}, which it loads."]
    lines += of_gpus(stack)
    torch, gpus = stack.torch, dict.fromkeys(item.capability for item in stack.capabilities)
    unserved = [str(gpu) for gpu in gpus if not gpu.runs(torch.architectures)]
    if unserved and (torch.architectures or not torch.cuda):
        lines.append(f"This PyTorch has no code for {', '.join(unserved)}, so use the CPU there.")
    commands = [*stack.environment.sanity, *([f"python -c 'import {imported}'"] * bool(imported))]
    check = next(filter(_PLAIN.fullmatch, commands), "python -m pip check")
    return [*lines, "To check it, load it and run:", f"  {check}"]
