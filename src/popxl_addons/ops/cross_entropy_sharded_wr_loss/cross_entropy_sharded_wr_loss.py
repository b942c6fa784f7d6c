"""Cross entropy of logits that one replica holds in several pieces."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import popxl
from popart import popart_exception
from popxl import Tensor, TensorSpec, ops
from popxl.errors import UndefinedValue
from popxl.extend import GradOp, Op, Primitive, Scope, as_classes, label_slots, report_labels
from popxl_addons.ops._sharded_softmax import check_shard, has_label, row_loss_gradients, row_losses

__all__ = ["cross_entropy_sharded_wr_loss", "handle_ipus"]


def _infer(*operands: Tensor, ipus: tuple[int, ...]) -> TensorSpec:
    logits, labels = operands[: len(ipus)], operands[len(ipus) :]
    for piece, copy in zip(logits, labels, strict=True):
        check_shard(piece, copy)
        if (piece.dtype, copy.dtype, copy.shape) != (logits[0].dtype, labels[0].dtype, labels[0].shape):
            raise popart_exception(
                f"{piece} and {copy} must have the dtypes and the rows of {logits[0]} and {labels[0]}."
            )
    return TensorSpec(labels[0].shape, logits[0].dtype)


def _alone(x: jax.Array, reduce: Callable[..., jax.Array]) -> jax.Array:
    return x


def _forward(scope: Scope, op: Op, *operands: jax.Array) -> jax.Array:
    pieces = len(op.attrs["ipus"])
    logits, labels = jnp.concatenate(operands[:pieces], axis=1), operands[pieces]
    report_labels(scope, op, as_classes(labels), ~has_label(logits, labels, _alone))
    return row_losses(logits, labels, _alone)


def _backward(dy: jax.Array, labels: jax.Array, *logits: jax.Array) -> list[jax.Array]:
    joined = jnp.concatenate(logits, axis=1)
    dy = jnp.where(has_label(joined, labels, _alone), dy, 0)
    gradient = dy[:, None] * row_loss_gradients(joined, labels, _alone)
    return jnp.split(gradient, np.cumsum([piece.shape[1] for piece in logits[:-1]], dtype=int), axis=1)


def _gradient(op: GradOp, dy: Tensor) -> list[Tensor]:
    ipus = op.attrs["ipus"]
    pieces = _LOSS_GRAD.apply(dy, op.inputs[len(ipus)], *op.inputs[: len(ipus)]).outputs
    return [ops.ipu_copy(piece, ipu, ipus[0]) for piece, ipu in zip(pieces, ipus, strict=True)]


_LOSS = Primitive(
    "CrossEntropyShardedWR",
    _infer,
    _forward,
    grad=_gradient,
    widen=True,
    contextual=True,
    slots=lambda op: label_slots(op, sum(t.shape[1] for t in op.inputs[: len(op.attrs["ipus"])])),
    same_placement=False,
)
_LOSS_GRAD = Primitive(
    "CrossEntropyShardedWRGrad", lambda dy, labels, *logits: [t.spec for t in logits], _backward, widen=True
)


def handle_ipus(ts: Sequence[Tensor], ipus: Sequence[int] | None) -> list[int]:
    """One IPU for each of `ts`: those given, or else the ones that the tensors are on."""
    if ipus is None:
        try:
            return [t.ipu for t in ts]
        except UndefinedValue as error:
            raise ValueError(f"Pass `ipus`, which could not be inferred. {error}") from error
    if len(ipus) != len(ts):
        raise ValueError(f"There are {len(ts)} tensors but {len(ipus)} IPUs.")
    return list(ipus)


def cross_entropy_sharded_wr_loss(
    logits: Sequence[Tensor], indices: Sequence[Tensor], ipus: Sequence[int] | None = None
) -> Tensor:
    """The softmax cross entropy, `(rows,)`, of pieces `(rows, classes_k)` of the logits, side by side.

    `indices` has a copy of the labels, `(rows,)` and not shifted, for each piece. The loss is
    recorded as being on the first of `ipus`, and each piece's gradient on its own.
    """
    if len(logits) != len(indices) or not logits:
        raise ValueError(
            f"At least one piece of the logits is needed, and a copy of the labels for each. There are "
            f"{len(logits)} pieces and {len(indices)} copies."
        )
    ipus = handle_ipus(logits, ipus)
    with popxl.ipu(ipus[0]):
        return _LOSS(*logits, *indices, ipus=tuple(ipus))
