"""What is left to do once torch is imported."""

from __future__ import annotations

from types import ModuleType

import torch

from simulated_gpu import cuda_only_ops, storage


def install(_: ModuleType) -> None:
    torch.version.cuda = "13.0"
    vars(torch.cuda)["_device_count_nvml"] = lambda: -1  # it would count this host's real cards
    storage.install()
    cuda_only_ops.install()
