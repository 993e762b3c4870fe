"""What a training script does besides FP8 works on the simulated GPU, and equals the CPU's."""

import copy
import io

import pytest
import torch
from torch import nn

import fp8ext


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        self.convolution = nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8))
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(32, 50)

    def forward(self, tokens):
        logits = self.head(self.block(self.convolution(self.embedding(tokens))))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def losses(model, device, autocast=False):
    data = torch.arange(24 * 8).view(24, 8) % 50
    optimizer, found = torch.optim.AdamW(model.to(device).parameters(), lr=0.01), []
    for tokens in torch.utils.data.DataLoader(data, 4, pin_memory=device == "cuda"):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(tokens.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        found.append(loss.item())
    return found


def test_a_network_trains_as_on_the_cpu():
    torch.manual_seed(0)
    model = Network()
    wanted = losses(copy.deepcopy(model), "cpu")
    assert losses(copy.deepcopy(model), "cuda") == pytest.approx(wanted, rel=1e-3)
    assert losses(fp8ext.convert(model), "cuda", autocast=True) == pytest.approx(wanted, rel=0.05)


def test_the_device_has_random_numbers_of_its_own():
    def draw(seed):
        torch.cuda.manual_seed(seed)
        return nn.functional.dropout(torch.randn(99, device="cuda"))

    on_cpu = torch.get_rng_state()
    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))
    assert 0 < draw(1).count_nonzero() < 99
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_a_checkpoint_comes_back_on_its_device():
    file, state = io.BytesIO(), nn.Linear(4, 4).cuda(1).state_dict()
    torch.save(state, file)
    file.seek(0)
    assert torch.equal(torch.load(file)["weight"], state["weight"])


def test_graphed_callables():
    layer, x = fp8ext.Linear(32, 32, device="cuda"), torch.randn(16, 32, device="cuda")
    twin = torch.cuda.make_graphed_callables(copy.deepcopy(layer), (x.clone(),))
    for module in (layer, twin):
        module(2 * x).square().sum().backward()
    assert torch.equal(layer.weight.grad, twin.weight.grad)
