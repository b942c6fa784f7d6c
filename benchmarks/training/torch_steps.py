"""The same steps of training in eager PyTorch, with its fused attention and loss."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.training.networks import ADAM, SGD_RATE, Network

Tensors = dict[str, Tensor]


def _linear(x: Tensor, w: Tensors, name: str) -> Tensor:
    return torch.addmm(w[f"{name}_bias"], x, w[name])


def _norm(x: Tensor, w: Tensors, name: str) -> Tensor:
    return functional.layer_norm(x, x.shape[1:], w[name], w[f"{name}_bias"])


def _block(network: Network, x: Tensor, w: Tensors) -> Tensor:
    if network.heads:
        qkv = _linear(_norm(x, w, "first"), w, "qkv").view(1, network.rows, 3 * network.heads, -1)
        mixed = functional.scaled_dot_product_attention(*qkv.transpose(1, 2).chunk(3, 1), is_causal=True)
        x = x + _linear(mixed.transpose(1, 2).reshape(x.shape), w, "mix")
    return x + _linear(functional.gelu(_linear(_norm(x, w, "norm"), w, "up"), approximate="tanh"), w, "down")


def stepping(network: Network, fused_adam: bool = False) -> Callable[[], float]:
    """A function that takes a step, and returns the loss before it."""
    first, rest = network.weights()
    outer, *blocks = (
        {name: torch.from_numpy(array).requires_grad_() for name, array in w.items()} for w in (first, *rest)
    )
    parameters = [t for w in (outer, *blocks) for t in w.values()]
    optimiser = (
        torch.optim.AdamW(parameters, fused=fused_adam, **ADAM)
        if network.heads
        else torch.optim.SGD(parameters, SGD_RATE)
    )
    batch = network.batch()

    def step() -> float:
        x, wanted = map(torch.from_numpy, batch)
        if network.heads:
            x = functional.embedding(x, outer["table"]) + outer["places"][: network.rows]
        for weights in blocks:
            x = _block(network, x, weights)
        if network.heads:
            loss = functional.cross_entropy(_norm(x, outer, "last") @ outer["table"].T, wanted.long())
        else:
            loss = functional.mse_loss(x, wanted)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step
