import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from helpers import run_python

MODELS = {
    "dense": lambda: nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU()),
    "convolution": lambda: nn.Sequential(
        nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.MaxPool1d(2)
    ),
    "lstm": lambda: nn.LSTM(4, 5),
    "gru": lambda: nn.GRU(4, 5),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True),
}


def train(model, x):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        optimiser.zero_grad()
        y = model(x)
        (y[0] if isinstance(y, tuple) else y).sin().mean().backward()
        optimiser.step()
    return model


@pytest.mark.parametrize("name", MODELS)
def test_training_agrees_with_the_host(name):
    torch.manual_seed(0)
    model, x = MODELS[name](), torch.randn(2, 3, 4)
    moved = train(copy.deepcopy(model).npu(), x.npu())
    assert all(tensor.is_npu for tensor in moved.state_dict().values())
    torch.testing.assert_close(moved.cpu().state_dict(), train(model, x).state_dict())


def test_shared_parameters_stay_shared():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3))
    model[1].weight = model[0].weight
    model.npu()
    assert model[1].weight is model[0].weight
    assert model[0].weight.is_npu


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_checkpointing_replays_dropout(device):
    x = torch.ones(64, device=device, requires_grad=True)
    y = checkpoint(nn.Dropout(), x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_backward_works_after_one_on_the_host_and_exits_cleanly():
    program = """
import sys, torch
sys.setswitchinterval(1)
torch.ones(1, requires_grad=True).sum().backward()
import torch_npu
x = torch.tensor([3.0], device="npu", requires_grad=True)
(x * x).sum().backward()
print(x.grad.item())
"""
    assert run_python("-c", program) == "6.0\n"
