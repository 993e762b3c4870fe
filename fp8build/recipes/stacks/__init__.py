"""One module for each kind of [[pytorch]] entry, which gives its locks and its recipes."""

from __future__ import annotations

from collections.abc import Sequence

from fp8build.host.prefix import Prefix
from fp8build.matrix.cells import Cell, Matrix, Target, targets_of
from fp8build.recipes.stacks.base import Stack
from fp8build.recipes.stacks.conda import CondaStack
from fp8build.recipes.stacks.easyconfig import EasyconfigStack
from fp8build.recipes.stacks.interpreter import InterpreterStack
from fp8build.recipes.stacks.wheel import WheelStack

_KINDS: dict[str, type[Stack]] = {
    "wheel": WheelStack,
    "conda": CondaStack,
    "interpreter": InterpreterStack,
    "easyconfig": EasyconfigStack,
}


def stacks_of(
    matrix: Matrix,
    prefix: Prefix,
    cells: Sequence[Cell] | None = None,
    *,
    for_any_site: bool = False,
) -> list[Stack]:
    """Return one for each target of the cells, by default of the whole matrix, in build order."""
    stacks: dict[Target, Stack] = {}
    for target in targets_of(matrix.cells if cells is None else cells):
        stacks[target] = stack = _KINDS[target.entry.origin](matrix, target, prefix)
        stack.for_any_site = for_any_site
        stack.requires = [stacks[required] for required in target.requires]
    return list(stacks.values())
