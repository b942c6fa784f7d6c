"""The model of examples/train_gpt.py in PyTorch, on whole weights."""

import numpy as np
import torch
from torch.nn import functional


def loss(weights, windows, config):
    """The mean loss of predicting each next byte of `windows`, `(batch, sequence + 1)`."""

    def norm(x, name):
        return functional.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    tokens = torch.from_numpy(windows.astype(np.int64))
    x = weights["embed.0.weights.table.weight"][tokens[:, :-1]] + weights["embed.0.weights.positions"]
    for block in (f"block.{n}.weights" for n in range(config.layers)):
        h = norm(x, f"{block}.attention_norm")
        heads = [
            (h @ weights[f"{block}.{name}.weight"]).unflatten(-1, (config.heads, -1)).transpose(1, 2)
            for name in ("query", "key", "value")
        ]
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        x = x + attended @ weights[f"{block}.mix.weight"]
        h = norm(x, f"{block}.perceptron_norm") @ weights[f"{block}.up.weight"]
        x = x + functional.gelu(h, approximate="tanh") @ weights[f"{block}.down.weight"]
    logits = norm(x, "head.0.weights.norm") @ weights["head.0.weights.logits.weight"]
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def losses(initial, batches, config):
    """The loss at each step of training with AdamW."""
    weights = {name: torch.tensor(array, requires_grad=True) for name, array in initial.items()}
    optimiser = torch.optim.AdamW(weights.values(), config.learning_rate, eps=1e-5, weight_decay=0.01)
    history = []
    for windows in batches:
        optimiser.zero_grad()
        value = loss(weights, windows, config)
        value.backward()
        optimiser.step()
        history.append(value.item())
    return history
