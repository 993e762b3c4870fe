"""Inductor's mode="reduce-overhead". A layer alone has no kernel that would need Triton."""

import importlib

import pytest
import torch

from fp8ext._native.compat import RELEASE
from fp8ext.testing.models import assert_same_state, batch, mlp

pytestmark = pytest.mark.skipif(RELEASE < (2, 9), reason="needs PyTorch 2.9")


def test_a_layer_stays_out_of_the_graphs_and_trains_as_in_eager_mode(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch._inductor.scheduler.has_triton", lambda: True)
    eager, layer = (mlp("delayed", "cuda", cache_weights=True)[0] for _ in range(2))

    def train(model, run):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(4):
            for part in range(2):
                run(batch([24, 32], "cuda", 2 * step + part)).square().mean().backward()
            optimizer.step()

    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    with_code = importlib.import_module("torch._inductor.utils").run_and_get_code
    _, (forward, backward) = with_code(train, layer, compiled)
    train(eager, eager)
    assert_same_state(eager, layer)
    assert "partitions=[]" in forward
    assert "partitions=[]" in backward
