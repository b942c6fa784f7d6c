"""The cross entropy of one shard of the classes, given a way to combine numbers with the other shards."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from popart import popart_exception
from popxl import Tensor
from popxl.extend import as_classes

# `(x, reduce)` to `x` reduced over the shards, where `reduce` is `jnp.sum` or `jnp.max`.
Combine = Callable[[jax.Array, Callable[..., jax.Array]], jax.Array]


def check_shard(logits: Tensor, labels: Tensor) -> None:
    """Require logits `(rows, classes)` and labels `(rows,)`."""
    if logits.rank != 2 or labels.shape != logits.shape[:1]:
        raise popart_exception(
            f"Logits must be (rows, classes) and labels (rows,), not {logits.shape} and {labels.shape}."
        )


def _log_softmax(logits: jax.Array, combine: Combine) -> jax.Array:
    shifted = logits - combine(logits.max(axis=1, keepdims=True), jnp.max)
    return shifted - jnp.log(combine(jnp.exp(shifted).sum(axis=1, keepdims=True), jnp.sum))


def _is_label(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.arange(logits.shape[1], dtype=jnp.int32) == as_classes(labels)[:, None]


def has_label(logits: jax.Array, labels: jax.Array, combine: Combine) -> jax.Array:
    """Whether some shard has the class of each row's label, `(rows,)`."""
    classes = as_classes(labels)
    return combine(((classes >= 0) & (classes < logits.shape[1])).astype(jnp.int32), jnp.sum) > 0


def row_losses(logits: jax.Array, labels: jax.Array, combine: Combine) -> jax.Array:
    """The loss of each row, `(rows,)`. `labels` count from this shard's first class."""
    own = jnp.where(_is_label(logits, labels), -_log_softmax(logits, combine), 0)
    return combine(own.sum(axis=1), jnp.sum)


def row_loss_gradients(logits: jax.Array, labels: jax.Array, combine: Combine) -> jax.Array:
    """The gradient of each row's loss with respect to this shard's logits, `(rows, classes)`."""
    return jnp.exp(_log_softmax(logits, combine)) - _is_label(logits, labels)
