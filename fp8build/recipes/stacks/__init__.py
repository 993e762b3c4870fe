"""One module for each kind of [[pytorch]] entry, which gives its locks and its recipes."""

from __future__ import annotations

from collections.abc import Sequence

from fp8build.host.prefix import Prefix
from fp8build.matrix.cells import Cell, Matrix, entries_of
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
    """Return one for each entry of the cells, by default for each of the matrix."""
    entries = matrix.entries if cells is None else entries_of(cells)
    stacks = [_KINDS[entry.origin](matrix, entry, prefix) for entry in entries]
    for stack in stacks:
        stack.for_any_site = for_any_site
    return stacks
