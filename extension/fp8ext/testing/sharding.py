"""Checks a model's run under DDP, FSDP1 or FSDP2 against its own run without them."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map

import fp8ext
from fp8ext._distributed import collectives
from fp8ext._distributed.collectives import ProcessGroup
from fp8ext._distributed.reduction import AmaxReductionGroup
from fp8ext._linear.module import STATE_KEY
from fp8ext._model.conversion import scaling_states


def assert_sharded_matches(
    model: nn.Module,
    shard: Callable[[nn.Module], nn.Module | None],
    loss: Callable[[nn.Module, int], Tensor],
    *,
    steps: int = 3,
    param_dtype: torch.dtype | None = None,
    group: ProcessGroup = None,
    learning_rate: float = 0.01,
) -> list[float]:
    """Train two copies of `model` by plain SGD, one sharded, and return this rank's losses.

    All ranks call it, and all raise an AssertionError if one finds a difference. In each step the
    losses and the FP8 states must be bit-equal, and the new weights may differ only by the order
    in which the ranks' gradients were summed. The unsharded copy then takes over those weights.

    Args:
        model: Converted, on its device, and with the same weights on all ranks. It is not changed.
        shard: Shards or wraps the model that it gets. It returns the wrapper, if there is one.
        loss: Runs the model that it gets on this rank's batch for a step.
        param_dtype: That of the mixed precision policy which `shard` uses, if any.
        group: The data-parallel ranks. By default all.
    """
    group = collectives.checked_group(dist.group.WORLD if group is None else group)
    if group is None:
        raise RuntimeError("assert_sharded_matches needs torch.distributed.init_process_group()")
    if steps < 1 or not scaling_states(model):
        raise ValueError("nothing would be checked: give a converted model, and at least one step")
    plain, inner = _Unsharded(model, param_dtype, group), copy.deepcopy(model)
    wrapper = shard(inner)
    sharded = inner if wrapper is None else wrapper
    trained = [param for param in sharded.parameters() if param.requires_grad]
    optimizer, losses = torch.optim.SGD(trained, learning_rate), []
    for step in range(steps):
        with torch.random.fork_rng([plain.device] if plain.device.type == "cuda" else []):
            wanted = loss(plain.model, step)  # with the same dropout
            wanted.backward()
        fp8ext.step(plain.model)
        optimizer.zero_grad()
        found = loss(sharded, step)
        found.backward()
        gradients = _full_gradients(inner)
        optimizer.step()
        losses.append(found.item())
        is_ddp = isinstance(sharded, nn.parallel.DistributedDataParallel)
        state = full_state(inner if is_ddp else sharded)
        faults = plain.step_to(state, gradients, learning_rate)
        if losses[-1] != wanted.item():
            faults.insert(0, f"the loss is {losses[-1]!r}, not {wanted.item()!r}")
        raise_on_all([f"step {step}: {fault}" for fault in faults], group, plain.device)
    return losses


def full_state(model: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the state dict, with whole tensors in place of FSDP2's shards."""
    state = model.state_dict().items()
    return {_plain(name): _whole(tensor) for name, tensor in state if isinstance(tensor, Tensor)}


def _full_gradients(model: nn.Module) -> dict[str, Tensor]:
    """Return the whole gradients, but for those that FSDP1 has flattened."""
    return {
        _plain(name): _whole(param.grad)
        for name, param in model.named_parameters()
        if param.grad is not None and not getattr(param, "_fsdp_flattened", False)
    }


def _whole(x: Tensor) -> Tensor:
    sharded: Any = x
    if not hasattr(x, "full_tensor"):
        return x.clone()
    whole: Tensor = sharded.to(sharded.device_mesh.device_type).full_tensor()  # it may be offloaded
    return whole


def _plain(name: str) -> str:
    return re.sub(r"\b(_orig_mod|_checkpoint_wrapped_module)\.", "", name)


def raise_on_all(faults: Sequence[str], group: ProcessGroup, device: torch.device) -> None:
    worst = torch.tensor([dist.get_rank() if faults else -1], dtype=torch.int32, device=device)
    rank = int(collectives.all_reduce_max(worst, [group]))
    if rank >= 0:
        raise AssertionError("; ".join(faults[:5]) or f"rank {rank} found a difference")


class _Unsharded:
    """Does by hand what the wrappers do: mixed precision, and the mean of the gradients."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, group: ProcessGroup) -> None:
        self.model, self.group = copy.deepcopy(model), group
        self.device = next(model.parameters()).device
        self.masters = {name: param.detach().clone() for name, param in model.named_parameters()}
        reduction_group = AmaxReductionGroup(self.model, group, [])
        for index, state in enumerate(scaling_states(self.model)):
            state.join(reduction_group, index, all_gather=False)
        if dtype is None:
            return

        def narrowed(x: Any) -> Any:
            return x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x

        for parameter in self.model.parameters():
            parameter.data = narrowed(parameter.data)
        forward = self.model.forward
        vars(self.model)["forward"] = lambda *args, **kwargs: forward(
            *tree_map(narrowed, args), **tree_map(narrowed, kwargs)
        )

    @torch.no_grad()
    def step_to(
        self, state: dict[str, Tensor], gradients: dict[str, Tensor], rate: float
    ) -> list[str]:
        """Check the sharded model's `state` after a step, take its weights, and list faults."""
        faults, count, is_blind = [], dist.get_world_size(self.group), True
        for name, parameter in self.model.named_parameters():
            master, found = self.masters[name], state[_plain(name)].to(self.device)
            grad = torch.zeros_like(master) if parameter.grad is None else parameter.grad
            sums = torch.stack([grad, grad.abs()]).double() / count
            dist.all_reduce(sums, group=self.group)
            # Each rank's term may be rounded as it is divided and as it is added, in the narrowest
            # type that a wrapper would reduce in. Then the step rounds the weight.
            kind, master_kind = torch.finfo(parameter.dtype), torch.finfo(master.dtype)
            slack, wanted = (count + 1) * kind.eps * (sums[1] + kind.tiny), master - rate * sums[0]
            allowed = rate * slack + master_kind.eps * (wanted.abs() + master_kind.tiny)
            off = ~((found - wanted).abs() <= allowed)
            if (reduced := gradients.get(_plain(name))) is not None:
                off |= ~((reduced.to(self.device) - sums[0]).abs() <= slack)
            is_blind &= reduced is None and not (rate * sums[0].abs() > 4 * allowed).any()
            if wrong := int(off.sum()):
                faults.append(f"{wrong} of {found.numel()} values of {name} are off")
            master.copy_(found)
            parameter.data.copy_(found)
            parameter.grad = None
        if is_blind:
            faults.append("no update is large enough to show a fault: raise the learning_rate")
        for name, own in full_state(self.model).items():
            if name.endswith(STATE_KEY) and not torch.equal(own, state[name].to(self.device)):
                faults.append(f"{name} differs. Under DDP and FSDP1, give convert the group")
        return faults
