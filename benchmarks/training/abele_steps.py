"""A step of training as a PopXL program: AdamW for GPT-2, and plain descent for the perceptrons."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

import popxl
import popxl_addons as addons
from benchmarks.training.networks import ADAM, SGD_RATE, Network
from benchmarks.training.programs import running
from popxl import Tensor, ops
from popxl.ops.calls import CallSiteInfo
from popxl_addons.ops.cross_entropy import cross_entropy_with_grad
from popxl_addons.optimizers import AdamOptimizerStep

Tensors = dict[str, Tensor]
Update = Callable[[Tensor, Tensor], object]


def _linear(x: Tensor, w: Tensors, name: str) -> Tensor:
    return x @ w[name] + w[f"{name}_bias"]


def _norm(x: Tensor, w: Tensors, name: str) -> Tensor:
    return ops.layer_norm(x, w[name], w[f"{name}_bias"])


def _attend(network: Network, qkv: Tensor) -> Tensor:
    rows, depth = network.rows, network.width // network.heads
    q, k, v = (t.reshape((rows, -1, depth)).transpose((1, 0, 2)) for t in ops.split(qkv, 3, axis=1))
    future = popxl.constant(np.triu(np.full((rows, rows), -1e4), 1), qkv.dtype)
    shares = ops.softmax(q @ k.transpose((0, 2, 1)) * depth**-0.5 + future, axis=-1)
    return (shares @ v).transpose((1, 0, 2)).reshape((rows, -1))


def _block(network: Network, x: Tensor, w: Tensors) -> Tensor:
    if network.heads:
        x = x + _linear(_attend(network, _linear(_norm(x, w, "first"), w, "qkv")), w, "mix")
    return x + _linear(ops.gelu(_linear(_norm(x, w, "norm"), w, "up")), w, "down")


def _embed(tokens: Tensor, w: Tensors) -> Tensor:
    return ops.gather(w["table"], tokens) + w["places"][: tokens.shape[0]]


def _logits(x: Tensor, w: Tensors) -> Tensor:
    return _norm(x, w, "last") @ w["table"].T


class _Layer:
    """The graphs of `build(x, weights)` and its gradient. Calls go backward in the reverse order."""

    def __init__(
        self, build: Callable[..., Tensor], x: Tensor, like: Tensors, recompute: bool = False
    ) -> None:
        self._names = list(like)
        self._graph = popxl.gir().create_graph(
            lambda x, *weights: build(x, dict(zip(like, weights, strict=True))), x, *like.values()
        )
        required = [t for t in self._graph.inputs if not t.dtype.is_int]
        gradient = addons.autodiff(self._graph, grads_required=required)
        self._gradient = addons.recompute_graph(gradient) if recompute else gradient
        self._calls: list[CallSiteInfo] = []

    def forward(self, x: Tensor, weights: Tensors) -> Tensor:
        self._calls.append(ops.call_with_info(self._graph, x, *(weights[name] for name in self._names)))
        return self._calls[-1].outputs[0]

    def backward(self, dy: Tensor) -> tuple[Tensor, Tensors]:
        """The gradient of the input, unless that holds integers, and those of the weights."""
        saved = self._gradient.grad_graph_info.inputs_dict(self._calls.pop())
        gradients = self._gradient.call(dy, args=saved)
        return gradients[0], dict(zip(self._names, gradients[-len(self._names) :], strict=True))


def _adam(weight: Tensor, gradient: Tensor) -> None:
    state, graph = AdamOptimizerStep().create_graph(weight, gradient, first_order_dtype=weight.dtype, **ADAM)
    graph.bind(state.init()).call(weight, gradient)


def _descend(weight: Tensor, gradient: Tensor) -> None:
    ops.scaled_add_(weight, gradient, b=-SGD_RATE)


def _through_blocks(
    block: _Layer,
    x: Tensor,
    blocks: list[Tensors],
    score: Callable[..., tuple[Tensor, Tensor]],
    update: Update,
) -> tuple[Tensor, Tensor]:
    """Train the blocks, and return the loss and the gradient of `x`. `score` gives those of its input."""
    for weights in blocks:
        x = block.forward(x, weights)
    loss, dx = score(x)
    for weights in reversed(blocks):
        dx, gradients = block.backward(dx)
        for name, gradient in gradients.items():
            update(weights[name], gradient)
    return loss, dx


def _train_gpt2(
    make_block: Callable[[Tensor], _Layer],
    outer: Tensors,
    blocks: list[Tensors],
    tokens: Tensor,
    labels: Tensor,
) -> Tensor:
    embed = _Layer(_embed, tokens, {name: outer[name] for name in ("table", "places")})
    x = embed.forward(tokens, outer)
    head = _Layer(_logits, x, {name: outer[name] for name in ("table", "last", "last_bias")})
    totals: Tensors = {}

    def score(x: Tensor) -> tuple[Tensor, Tensor]:
        loss, dlogits = cross_entropy_with_grad(head.forward(x, outer), labels)
        dx, gradients = head.backward(dlogits)
        totals.update(gradients)
        return loss, dx

    loss, dx = _through_blocks(make_block(x), x, blocks, score, _adam)
    for name, gradient in embed.backward(dx)[1].items():
        totals[name] = totals[name] + gradient if name in totals else gradient
    for name, gradient in totals.items():
        _adam(outer[name], gradient)
    return loss


def _squared_error(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    error = x - target
    return ops.mean(error * error), error * (2 / x.nelms)


def step(network: Network, dtype: str, given: Tensor, wanted: Tensor, recompute: bool = False) -> Tensor:
    """Add the variables and one step on `network.batch(dtype)` to the main graph, and return the loss."""
    first, rest = network.weights(dtype)
    # Each array is let go as soon as its variable has a copy.
    outer, *blocks = ({name: popxl.variable(w.pop(name)) for name in list(w)} for w in (first, *rest))
    make_block = partial(_Layer, partial(_block, network), like=blocks[0], recompute=recompute)
    if network.heads:
        return _train_gpt2(make_block, outer, blocks, given, wanted)
    return _through_blocks(
        make_block(given), given, blocks, partial(_squared_error, target=wanted), _descend
    )[0]


@contextmanager
def stepping(network: Network, dtype: str = "float32") -> Iterator[Callable[[], float]]:
    """A function that takes a step, and returns the loss before it."""
    with running(partial(step, network, dtype), *network.batch(dtype)) as run:
        yield lambda: float(*run())
