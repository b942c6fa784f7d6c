"""The output head and the cross-entropy together, a block of the vocabulary at a time.

The softmax is kept as a running maximum and sum, so neither all the logits nor the float head is built.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import popxl
from abele.finetuning.loops import Tensors, fold, rows
from abele.models.layers import positions_from
from abele.weights.formats import Format
from popxl import Tensor, ops
from popxl.extend import Primitive, like_input, with_harmless_maxima

_BLOCK_ROWS = 1024


def _raise_top(top: jax.Array, logits: jax.Array) -> jax.Array:
    return with_harmless_maxima(lambda t, x: jnp.maximum(t, x.max(axis=1, keepdims=True)), top, logits)


_RUNNING_MAXIMUM = Primitive("RunningMaximum", like_input, _raise_top)


def cross_entropy(
    x: Tensor, targets: Tensor, stored_as: Format, head: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The loss `(T, 1)` of each row of `x (T, width)`, and its gradient `(T, width)`.

    `head` is the parts of the matrix. Where the gradient is not used, XLA drops the work for it.
    """
    vocabulary, parts = head[0].shape[0], {str(index): part for index, part in enumerate(head)}
    blocks = math.ceil(vocabulary / _BLOCK_ROWS)
    length = math.ceil(vocabulary / blocks)

    def take_block(index: Tensor, given: Tensors) -> Tensors:
        # The last block ends with the vocabulary, so it may overlap the one before.
        start = -ops.maximum(-index * length, popxl.constant(length - vocabulary, popxl.int32))
        matrix = stored_as.decode([rows(given[name], start, length) for name in parts], (length, x.shape[1]))
        is_repeated = ops.greater(index * length, positions_from(start, length))
        logits = ops.where(is_repeated, popxl.constant(-np.inf, popxl.float32), given["x"] @ matrix.T)
        top = _RUNNING_MAXIMUM(given["top"], logits)
        odds, shrink = ops.exp(logits - top), ops.exp(given["top"] - top)
        return {
            "top": top,
            "total": given["total"] * shrink + ops.sum(odds, axis=1, keepdims=True),
            "mixture": given["mixture"] * shrink + odds @ matrix,
        }

    zeros = ops.init((x.shape[0], 1), popxl.float32)
    first = {"top": zeros - np.inf, "total": zeros, "mixture": ops.init(x.shape, popxl.float32)}
    top, total, mixture = fold(blocks, take_block, first, {"x": x, **parts}).values()
    right = ops.gather(stored_as.decode(head, (vocabulary, x.shape[1])), targets)
    return top + ops.log(total) - ops.sum(x * right, axis=1, keepdims=True), mixture / total - right
