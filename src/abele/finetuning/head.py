"""The output head and the cross-entropy together, a few tokens at a time, so that few logits are held."""

import math

import jax
import jax.numpy as jnp

import popxl
from abele.finetuning.loops import Tensors, added_at, entry, fold
from abele.network.network import Network
from abele.network.programs import NamedGraph
from abele.network.stages import Stages
from popxl import Tensor, ops
from popxl.extend import Primitive, with_harmless_maxima
from popxl.transforms import autodiff

_LOGITS_AT_ONCE, _FEWEST_TOKENS = 2**22, 32


def _loss_and_gradient(
    logits: jax.Array, targets: jax.Array, shares: jax.Array
) -> tuple[jax.Array, jax.Array]:
    shifted = logits - with_harmless_maxima(lambda x: x.max(axis=1, keepdims=True), logits)
    odds, is_right = jnp.exp(shifted), jnp.arange(logits.shape[1], dtype=jnp.int32) == targets[:, None]
    total = odds.sum(axis=1, keepdims=True)
    losses = jnp.log(total) - jnp.take_along_axis(shifted, targets[:, None], axis=1)
    return (losses[:, 0] * shares).sum(), (odds / total - is_right) * shares[:, None]


_CROSS_ENTROPY = Primitive(
    "WeightedCrossEntropy",
    lambda logits, *_: [popxl.TensorSpec((), popxl.float32), logits.spec],
    _loss_and_gradient,
)


def cross_entropy(
    network: Network, weights: Tensors, x: Tensor, targets: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    """The losses of the rows of the last hidden state `x`, summed with weights `shares`, and the gradient.

    Where the gradient is not used, XLA drops the work for it.
    """
    tokens = x.shape[0]
    count = math.ceil(tokens / max(_FEWEST_TOKENS, _LOGITS_AT_ONCE // network.architecture.vocabulary))
    length = math.ceil(tokens / count)

    def in_chunks(t: Tensor) -> Tensor:
        spare = count * length - tokens
        padded = ops.concat([t, ops.init((spare, *t.shape[1:]), t.dtype)]) if spare else t
        return padded.reshape((count, length, *t.shape[1:]))

    own = {name: weights[name] for name in network.names(None).values()}
    chunks = {"xs": in_chunks(x), "targets": in_chunks(targets), "shares": in_chunks(shares)}
    head = NamedGraph.trace(
        "head", lambda given: [Stages(network, given).head(given["x"])], {"x": x[:length], **own}
    )
    gradient = autodiff(head.graph, grads_required=[head.inputs["x"]])

    def take_chunk(index: Tensor, given: Tensors) -> Tensors:
        rows, *labels = (entry(given[name], index) for name in chunks)
        site = head.call({**given, "x": rows})
        loss, dlogits = _CROSS_ENTROPY.apply(site.outputs[0], *labels).outputs
        (dx,) = ops.call(gradient.graph, dlogits, inputs_dict=gradient.inputs_dict(site))
        return {"loss": given["loss"] + loss, "dxs": added_at(given["dxs"], index, dx)}

    first = {"loss": ops.init((), popxl.float32), "dxs": ops.init(chunks["xs"].shape, popxl.float32)}
    last = fold(count, take_chunk, first, {**chunks, **own})
    return last["loss"], last["dxs"].reshape((-1, x.shape[1]))[:tokens]
