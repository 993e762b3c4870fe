"""fp8ext holds memory and classes for as long as they are needed, and no longer."""

import gc
import weakref

import torch

import fp8ext
from fp8ext.testing.models import batch, mlp, sgd, warm_graph


def test_a_captured_step_keeps_other_layers_state_until_its_parameters_are_gone():
    x, other = batch([16, 32], "cuda"), mlp("delayed", "cuda")
    warm_graph(lambda model=other: model(x))
    trained = torch.nn.Linear(32, 32, device="cuda")
    trained(x).sum().backward()
    graph = warm_graph(sgd(trained).step)
    history = weakref.ref(other[0].fp8_state)
    del other
    gc.collect()
    assert history() is not None
    graph.replay()  # the simulation refuses freed memory
    del graph, trained
    gc.collect()
    assert history() is None


def test_a_converted_class_goes_with_its_last_layer():
    layer = fp8ext.convert(type("Temporary", (torch.nn.Linear,), {})(8, 8))
    converted = weakref.ref(type(layer))
    del layer
    gc.collect()
    assert converted() is None
