"""A pytest plugin for the installed suite: the CPU passes for a GPU with FP8 tensor cores.

Layers then keep the layouts of such a GPU, and their products go to the double of cuBLASLt.
"""

import pytest

from fp8ext import _cublaslt, _gemm

_cublaslt.capability = lambda device: (9, 0)


@pytest.fixture(autouse=True)
def _only_cublaslt(monkeypatch):
    monkeypatch.setattr(_gemm, "_forced", "cublaslt")
    monkeypatch.setattr(_gemm, "_checked", lambda name: "cublaslt")
