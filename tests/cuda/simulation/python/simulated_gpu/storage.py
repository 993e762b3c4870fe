"""CUDA storages, which a CPU build cannot make. deepcopy, pickle, torch.load and FSDP use them."""

from __future__ import annotations

from typing import Any

import torch


def install() -> None:
    if hasattr(torch, "UntypedStorage"):
        _allow_storages()
    else:
        _do_without_storages()


def _allow_storages() -> None:
    storage: Any = torch.UntypedStorage
    base: Any = torch._C.StorageBase

    def new(cls: type, *size: Any, **options: Any) -> Any:
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return base.__new__(cls, *size, **options)
        return torch.empty(*size or [0], dtype=torch.uint8, device=device).untyped_storage()

    def resize(self: Any, size: int) -> Any:
        if self.device.type != "cuda":
            return base.resize_(self, size)
        with torch.utils._python_dispatch._disable_current_modes():
            whole = torch.empty(0, dtype=torch.uint8, device=self.device).set_(self)
            torch.ops.simulated.resize_storage(whole, size)
        return self

    storage.__new__, storage.resize_ = staticmethod(new), resize


def _do_without_storages() -> None:
    """Send CUDA tensors by the CPU: in PyTorch 1.11 each device has a class of storage."""
    tensor: Any = torch.Tensor
    deep_copy, reduce = tensor.__deepcopy__, tensor._reduce_ex_internal

    def copied(self: Any, memo: dict[int, Any]) -> Any:
        if not self.is_cuda or id(self) in memo:
            return deep_copy(self, memo)
        return memo.setdefault(id(self), self.detach().clone().requires_grad_(self.requires_grad))

    def reduced(self: Any, protocol: int) -> Any:
        if not self.is_cuda:
            return reduce(self, protocol)
        return _rebuild, (self.detach().cpu(), self.device, self.requires_grad)

    tensor.__deepcopy__, tensor._reduce_ex_internal = copied, reduced


def _rebuild(data: torch.Tensor, device: torch.device, requires_grad: bool) -> torch.Tensor:
    return data.to(device).requires_grad_(requires_grad)
