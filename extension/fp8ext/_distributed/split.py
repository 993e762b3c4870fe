"""How tensor parallelism has split a layer's weight among the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fp8ext._distributed.collectives import ProcessGroup
from fp8ext._native import compat


class Split:
    """The layout of a DTensor weight of outputs x inputs, for which `why_unsplittable` is None.

    Attributes:
        axis: 0 in a column-wise layer, whose ranks each compute some of the outputs. 1 in a
            row-wise one, whose ranks each take some of the inputs and give a partial sum.
        packed: The matrices that lie in the weight along `axis`, such as gate and up.
        run: The rows or columns that a rank has of each of them. The last may have fewer.
        scatter_dim: The dimension along which the layer's style reduce-scatters its output.
    """

    def __init__(self, weight: Any, scatter_dim: int | None = None) -> None:
        self.mesh, self.mesh_dim = weight.device_mesh, split_mesh_dim(weight)
        self.mesh_ndim: int = self.mesh.ndim
        placement = weight.placements[self.mesh_dim]
        self.axis: int = placement.dim
        self.size: int = weight.shape[self.axis]
        self.ranks: int = self.mesh.size(self.mesh_dim)
        self.rank: int = self.mesh.get_local_rank(self.mesh_dim)
        self.packed = int(getattr(placement, "split_factor", 1))
        self.run = -(-self.size // (self.ranks * self.packed))
        self.scatter_dim = scatter_dim

    @property
    def group(self) -> ProcessGroup:
        return self.mesh.get_group(self.mesh_dim)

    def check_blocks(self, block: Sequence[int], layer: str) -> None:
        """Raise unless each rank's part consists of whole blocks of this shape."""
        side = block[self.axis]
        if side and self.ranks > 1 and self.run % side:
            raise ValueError(
                f"tensor parallelism gives a rank {self.run} of the {self.size} "
                f"{'input' if self.axis else 'output'} features of {layer}, which splits its "
                f"blocks of {side}. Use fewer ranks or another recipe, or leave the layer out with "
                "convert's filter."
            )

    def local_scales(self, grid: Tensor, block: Sequence[int]) -> Tensor:
        """Return the part of the whole weight's `grid` of scales that this rank's part needs."""
        axis, side = self.axis, block[self.axis]
        if not side or self.ranks == 1:
            return grid
        if self.packed > 1:
            runs = grid.unflatten(axis, (self.packed, self.ranks, -1))
            own: Tensor = runs.select(axis + 1, self.rank).flatten(axis, axis + 1)
            return own
        start = self.rank * self.run // side
        return grid.narrow(axis, start, min(self.run // side, grid.shape[axis] - start))


def split_mesh_dim(weight: Any) -> int:
    """Return the dimension of the mesh along which `weight` is split."""
    return next(dim for dim, place in enumerate(weight.placements) if not place.is_replicate())


def why_unsplittable(weight: Any) -> str | None:
    """Return why an FP8 layer cannot work with this DTensor as its weight, or None."""
    if too_old := compat.why_no_tensor_parallelism():
        return too_old
    places = [place for place in weight.placements if not place.is_replicate()]
    if len(places) != 1 or places[0].is_partial():
        return f"its weight is placed as {weight.placements}, not split along one mesh dimension"
    split = Split(weight)
    if split.packed > 1 and split.size % (split.ranks * split.packed):
        return f"its {split.size} packed features do not divide among {split.ranks} ranks"
    if (split.ranks - 1) * split.run >= split.size:
        return f"its {split.size} features leave one of {split.ranks} ranks without any"
    return None
