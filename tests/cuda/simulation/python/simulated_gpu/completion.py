"""What is left to do once torch is imported."""

from __future__ import annotations

import atexit
import contextlib
from types import ModuleType

import torch

from simulated_gpu import cuda_only_ops, storage


def install(_: ModuleType) -> None:
    torch.version.cuda = "13.0"
    vars(torch.cuda)["_device_count_nvml"] = lambda: -1  # it would count this host's real cards
    storage.install()
    cuda_only_ops.install()
    atexit.register(_wait_for_autograd)


def _wait_for_autograd() -> None:
    """Wait until autograd's thread for each device has let go of the last backward pass.

    It does so after backward() has returned, and needs the GIL for it. If Python is finalizing by
    then, the process aborts. Each thread works in order, so one more pass is a barrier. This one
    goes to the engine directly, and so leaves it no Python object.
    """
    run_backward = torch.autograd.Variable._execution_engine.run_backward
    with contextlib.suppress(RuntimeError):  # such as after a fork, or a capture left open
        for index in range(torch._C._cuda_getDeviceCount()):
            leaf = torch.empty(0, device=f"cuda:{index}", requires_grad=True)
            run_backward((leaf,), (torch.empty_like(leaf),), False, False, (), True, True)
