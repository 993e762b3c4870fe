"""Trains a small language model in FP8 on several ranks, on the bytes of Python's help texts.

    torchrun --nproc_per_node 4 examples/train_across_ranks.py --context 2

Each run of `--context` ranks shares its sequences. The weights are sharded over all ranks and
gathered as FP8, or before PyTorch 2.6 kept on every rank by DDP.
"""

from __future__ import annotations

import argparse
import os
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import fp8ext

HEAD = 32  # features in one
HAS_FSDP2 = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 6)


class Block(nn.Module):
    def __init__(self, width: int, ring: Any) -> None:
        super().__init__()
        self.ring = ring
        self.heads = [width // HEAD, width // HEAD // 2, width // HEAD // 2]  # of Q, K and V
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, sum(self.heads) * HEAD))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.project(x).view(*x.shape[:2], -1, HEAD).transpose(1, 2)
        q, k, v = heads.split(self.heads, 1)
        seen = fp8ext.attention(q, k, v, causal=True, group=self.ring, layout="balanced")
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        out: torch.Tensor = x + self.mlp(x)
        return out


class Model(nn.Module):
    def __init__(self, width: int, length: int, ring: Any) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, ring) for _ in range(2)))
        self.lm_head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        logits: torch.Tensor = self.lm_head(self.blocks(x))
        return logits


def distribute(model: Model, device: torch.device) -> nn.Module:
    fp8ext.convert(model, fp8ext.Recipe("delayed"), group=dist.group.WORLD, all_gather=HAS_FSDP2)
    if not HAS_FSDP2:
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, torch.float32)
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--context", type=int, default=1, help="ranks that share a sequence")
    parser.add_argument("--length", type=int, default=128, help="of a whole sequence")
    parser.add_argument("--width", type=int, default=128, help="a multiple of 64")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    if options.context < 1 or int(os.environ["WORLD_SIZE"]) % options.context:
        parser.error(f"--context must divide the {os.environ['WORLD_SIZE']} ranks")
    if options.width < 1 or options.width % (2 * HEAD):
        parser.error(f"--width must be a multiple of {2 * HEAD}")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    runs = [list(range(at, at + options.context)) for at in range(0, size, options.context)]
    ring = [dist.new_group(run) for run in runs][rank // options.context]

    torch.manual_seed(0)
    model = distribute(Model(options.width, options.length, ring).to(device), device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    whole = torch.arange(options.length, device=device)
    positions = fp8ext.sequence_slice(whole, ring, layout="balanced", dim=0)
    generator = torch.Generator().manual_seed(rank // options.context)  # one text for a ring
    if rank == 0:
        how = "FSDP2 with FP8 all-gather" if HAS_FSDP2 else "DDP"
        print(f"{how} on {size} {device.type} ranks, {options.context} to a sequence")

    for step in range(options.steps):
        starts = torch.randint(len(text) - options.length, (4, 1), generator=generator)
        places = starts.to(device) + positions
        logits = model(text[places], positions).float()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), text[places + 1].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == options.steps - 1:
            mean = loss.detach() / size
            dist.all_reduce(mean)
            if rank == 0:
                print(f"step {step}: loss {mean.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
