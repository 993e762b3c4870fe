"""From matrix.toml to cells."""

from fp8build.matrix.cells import Cell, Entry, Matrix, Node
from fp8build.matrix.load import load_matrix

__all__ = ["Cell", "Entry", "Matrix", "Node", "load_matrix"]
