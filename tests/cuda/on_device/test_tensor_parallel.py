"""What a tensor-parallel layer costs, on a mesh of one simulated GPU."""

import pytest
import torch

import fp8ext
import simulated_gpu
from fp8ext._native import compat
from fp8ext.testing import Ranks
from fp8ext.testing.parallel import block, mesh_of


def on_rank_waits():
    """Return the waits for the device in the second step, under each recipe."""
    waits = {}
    for scaling in ("current", "delayed", "rowwise", "blockwise"):
        model = fp8ext.convert(block("cuda"), fp8ext.Recipe(scaling)).parallelize(mesh_of("cuda"))
        x = torch.ones(1, 128, 32, device="cuda").cumsum(1).sin().requires_grad_()
        for _ in range(2):
            with simulated_gpu.counting() as counts:
                model(x).square().sum().backward()
                fp8ext.step(model)
        assert counts.gemms == 21
        waits[scaling] = counts.waits
    return waits


@pytest.mark.skipif(bool(compat.why_no_tensor_parallelism()), reason="needs PyTorch 2.6")
def test_a_step_never_waits_for_the_device():
    with Ranks(1, "cuda") as ranks:
        assert set(ranks.run(on_rank_waits)[0].values()) == {0}
