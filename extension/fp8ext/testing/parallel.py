"""Models, plans and checks for tensor parallelism. They run on ranks, from PyTorch 2.6."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fp8ext
from fp8ext._gemm import cublaslt
from fp8ext.testing.models import GatedMlp, RmsNorm, batch, filled
from fp8ext.testing.sharding import full_state

_meshes: dict[object, Any] = {}


def mesh_of(device: str, data_ranks: int = 0) -> Any:
    """Return a mesh of all ranks, named "tp", or with `data_ranks` one of "dp" x "tp"."""
    from torch.distributed.device_mesh import DeviceMesh

    if data_ranks not in _meshes:  # a new one would make new process groups
        ranks = torch.arange(dist.get_world_size())
        grid, names = (ranks.view(data_ranks, -1), ("dp", "tp")) if data_ranks else (ranks, ("tp",))
        _meshes[data_ranks] = DeviceMesh(device, grid, mesh_dim_names=names)
    return _meshes[data_ranks]


class Projections(nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.q, self.k = nn.Linear(size, width), nn.Linear(size, width, bias=False)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [self.q(x), self.k(x)]


class Branches(nn.Module):
    """Layers side by side, so that no order of summation can change what another quantizes."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.both, self.up = Projections(size, width), nn.Linear(size, width)
        self.down = nn.Linear(width, size)

    def forward(self, x: Tensor, y: Tensor, hidden: Tensor) -> list[Tensor]:
        return [*self.both(x), self.up(y), self.down(hidden)]

    def parallelize(self, mesh: Any, *, sequence: bool) -> Branches:
        from torch.distributed.tensor import Replicate, Shard, parallel

        tokens = Shard(1) if sequence else Replicate()
        plan = {
            "both": parallel.PrepareModuleInput(
                input_layouts=tokens, desired_input_layouts=Replicate()
            ),
            "both.q": parallel.ColwiseParallel(use_local_output=False),
            "both.k": parallel.ColwiseParallel(use_local_output=False),
            "up": parallel.ColwiseParallel(input_layouts=tokens, use_local_output=False),
            "down": parallel.RowwiseParallel(output_layouts=tokens, use_local_output=False),
        }
        parallel.parallelize_module(self, mesh, plan)
        return self


class Attention(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(size, size, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            layer(x).view(*x.shape[:2], -1, 16).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        mixed = (q @ k.transpose(2, 3) / 4).softmax(-1) @ v
        out: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return out


class Block(nn.Module):
    """A Llama block, with the plan that torchtitan has for one."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = RmsNorm(size), Attention(size)
        self.mlp_norm, self.mlp = RmsNorm(size), GatedMlp(size, 2 * size)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        out: Tensor = x + self.mlp(self.mlp_norm(x))
        return out

    def parallelize(self, mesh: Any) -> Block:
        from torch.distributed.tensor import Replicate, Shard, parallel

        gather = parallel.PrepareModuleInput(
            input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)
        )
        plan = {
            "*_norm": parallel.SequenceParallel(),
            "attention": gather,
            "attention.[qkv]": parallel.ColwiseParallel(),
            "attention.out": parallel.RowwiseParallel(output_layouts=Shard(1)),
            "mlp.gate": parallel.ColwiseParallel(),
            "mlp.up": parallel.ColwiseParallel(),
            "mlp.down": parallel.RowwiseParallel(output_layouts=Shard(1)),
            "mlp": gather,
        }
        parallel.parallelize_module(self, mesh, plan)
        return self


def sloped(shape: Sequence[int], device: str, seed: int) -> Tensor:
    """Return values that grow along every dimension, so that no two ranks have the same amaxes."""
    x = torch.randn(*shape, generator=torch.Generator().manual_seed(seed))
    for dim, size in enumerate(shape):
        x *= torch.logspace(-1.5, 0, size).view(-1, *[1] * (len(shape) - 1 - dim))
    return x.to(device)


def branches(device: str, size: int = 32, width: int = 64) -> Branches:
    model = Branches(size, width)
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = sloped(parameter.shape, "cpu", seed)
    return model.to(device)


def whole(x: Any) -> Tensor:
    result: Tensor = x.full_tensor() if hasattr(x, "full_tensor") else x
    return result.detach()


def placed(x: Tensor, mesh: Any, dim: int | None) -> Any:
    """Return `x`, which all ranks have, as a DTensor that is split along `dim`."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    replicated = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    return replicated if dim is None else replicated.redistribute(placements=[Shard(dim)])


def run_branches(
    model: Any, step: int, tokens: Sequence[int], mesh: Any = None, *, sequence: bool = False
) -> dict[str, Tensor]:
    """Run a forward and a backward pass, and return the whole outputs and gradients."""
    size, width, device = model.up.in_features, model.up.out_features, model.up.bias.device.type
    inputs = [
        (sloped((*tokens, features), device, 10 * step + seed) * (2 - step % 2)).requires_grad_()
        for seed, features in enumerate((size, size, width))
    ]
    dims = (1, 1, 2) if sequence else (None, None, 2)
    outputs = model(*(x if mesh is None else placed(x, mesh, d) for x, d in zip(inputs, dims)))
    found = {f"output {number}": whole(out) for number, out in enumerate(outputs)}
    if not torch.is_grad_enabled():
        return found
    grads = [sloped(out.shape, device, step + 5 + n).to(out.dtype) for n, out in enumerate(outputs)]
    if mesh is not None:
        grads = [placed(grad, mesh, dim) for grad, dim in zip(grads, (2, 2, 2, dims[0]))]
    torch.autograd.backward(outputs, grads)
    found.update({f"input {number}": whole(x.grad) for number, x in enumerate(inputs)})
    return {**found, **gradients(model)}


def gradients(model: nn.Module) -> dict[str, Tensor]:
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def step_exactly(model: nn.Module) -> None:
    """Take an optimizer's step that gives the same bits on any number of ranks."""
    trained = [param for param in model.parameters() if param.requires_grad]
    for param in trained:
        param.grad = param.detach() * -0.25
    torch.optim.SGD(trained, 1).step()
    model.zero_grad()


def assert_close(found: dict[str, Tensor], wanted: dict[str, Tensor], bound: float = 0) -> None:
    """Check each tensor's relative error. By default it may only be that of another order of sums.

    Other FP8 data would make it about 0.03.
    """
    assert list(found) == list(wanted)
    for name, own in found.items():
        allowed = 2e-3 if cublaslt.has_fp8_cores(own.device) else 2e-6
        allowed = bound or max(allowed, torch.finfo(own.dtype).eps)
        assert own.dtype == wanted[name].dtype, name
        error = float((own.float() - wanted[name].float()).norm() / wanted[name].float().norm())
        assert error <= allowed, f"{name} is off by {error:.2g}"


def assert_same_state(found: nn.Module, wanted: nn.Module) -> None:
    a, b = full_state(found), full_state(wanted)
    assert sorted(a) == sorted(b)
    assert [name for name in a if not torch.equal(a[name], b[name])] == []


def converted_pair(
    model: Any, mesh: Any, recipe: fp8ext.Recipe, first: str, plan: dict[str, Any], **options: Any
) -> tuple[Any, Any]:
    """Return a parallel and a one-rank copy. `first` is "convert" or "parallelize"."""
    alone = fp8ext.convert(copy.deepcopy(model), recipe, **options)
    if first == "convert":
        return fp8ext.convert(model, recipe, **options).parallelize(mesh, **plan), alone
    return fp8ext.convert(model.parallelize(mesh, **plan), recipe, **options), alone


def run_block(model: nn.Module, x: Tensor, mesh: Any = None) -> dict[str, Tensor]:
    """Run a forward and a backward pass, and return the whole output and gradients."""
    x = x.clone().requires_grad_()
    grad = batch(x.shape, x.device.type, seed=9)
    if mesh is None:
        out = model(x)
    else:
        from torch.distributed.tensor import DTensor, Shard

        part = model(placed(x, mesh, 1).to_local())
        out = DTensor.from_local(part, mesh, [Shard(1)]).full_tensor()
    out.backward(grad.to(out.dtype))
    found = {"output": whole(out), "input": whole(x.grad), **gradients(model)}
    model.zero_grad()
    return found


def block(device: str, size: int = 32) -> Block:
    return filled(Block(size)).to(device)
