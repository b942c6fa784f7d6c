"""Cross entropy in which replicas exchange three numbers for each row, and never their logits."""

import jax
import jax.numpy as jnp

import popxl
from popart import popart_exception
from popxl import ReplicaGrouping, Tensor, TensorSpec
from popxl.extend import GradOp, Op, Primitive, Scope, as_classes, divide, label_slots, report_labels
from popxl_addons.ops._groups import collective_group
from popxl_addons.ops._sharded_softmax import Combine, check_shard, has_label, row_loss_gradients, row_losses

__all__ = ["cross_entropy_sharded_loss"]


def _infer(logits: Tensor, labels: Tensor, *ignored: Tensor, reduction: str, **_: object) -> TensorSpec:
    check_shard(logits, labels)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if ignored and ignored[0].nelms not in (1, labels.nelms):
        raise popart_exception(f"ignore_index must be a scalar, not of shape {ignored[0].shape}.")
    return TensorSpec(labels.shape if reduction == "none" else (), logits.dtype)


def _across_group(scope: Scope, op: Op) -> Combine:
    return lambda x, reduce: scope.replicas.all_reduce(x, op.attrs["group"], reduce)


def _kept_rows(op: Op, labels: jax.Array, ignored: jax.Array | None) -> tuple[jax.Array, jax.Array | int]:
    """Which rows count, and what the reduction divides by."""
    if ignored is None:
        kept = jnp.ones(labels.shape, bool)
    else:
        # Unsigned labels below the shard's offset have wrapped, and int32 undoes that.
        kept = as_classes(labels) != as_classes(ignored).ravel()
    return kept, jnp.maximum(kept.sum(), 1) if op.attrs["reduction"] == "mean" else 1


def _forward(
    scope: Scope, op: Op, logits: jax.Array, labels: jax.Array, ignored: jax.Array | None = None
) -> jax.Array:
    kept, divisor = _kept_rows(op, labels, ignored)
    is_stray = kept & ~has_label(logits, labels, _across_group(scope, op))
    # Only the first replica's labels are not shifted.
    report_labels(scope, op, as_classes(labels), is_stray & (scope.replicas.rank(op.attrs["group"]) == 0))
    losses = jnp.where(kept, row_losses(logits, labels, _across_group(scope, op)), 0)
    return (
        losses
        if op.attrs["reduction"] == "none"
        else divide(losses.sum(), jnp.asarray(divisor, losses.dtype))
    )


def _backward(
    scope: Scope,
    op: Op,
    dy: jax.Array,
    logits: jax.Array,
    labels: jax.Array,
    ignored: jax.Array | None = None,
) -> jax.Array:
    kept, divisor = _kept_rows(op, labels, ignored)
    gradients = row_loss_gradients(logits, labels, _across_group(scope, op))
    return jnp.where(kept[:, None], gradients * (dy / divisor).reshape(-1, 1), 0)


def _gradient(op: GradOp, dy: Tensor) -> Tensor:
    return _LOSS_GRAD(dy, *op.inputs, **op.attrs)


_LOSS = Primitive(
    "CrossEntropySharded",
    _infer,
    _forward,
    grad=_gradient,
    widen=True,
    contextual=True,
    slots=lambda op: label_slots(op, op.inputs[0].shape[1] * op.attrs["group"].group_size, is_fatal=False),
)
_LOSS_GRAD = Primitive(
    "CrossEntropyShardedGrad",
    lambda dy, logits, *_, **__: logits.spec,
    _backward,
    widen=True,
    contextual=True,
)


def cross_entropy_sharded_loss(
    logits: Tensor,
    indices: Tensor,
    ignore_index: Tensor | int | None = None,
    replica_grouping: ReplicaGrouping | None = None,
    reduction: str = "mean",
    available_memory_proportion: float = 0.4,
) -> Tensor:
    """The softmax cross entropy of classes that are split across a group; by default, all the replicas.

    Args:
        logits: `(rows, classes)`, for this replica's classes.
        indices: The labels, `(rows,)`, less the number of this replica's first class.
        ignore_index: A scalar, shifted as the labels are. Rows with this label have no loss.
        replica_grouping: The replicas that hold the classes between them.
        reduction: `"mean"` over the rows that are not ignored, `"sum"`, or `"none"` for `(rows,)`.
        available_memory_proportion: Only recorded.

    Every replica of the group gets the same loss. Each needs the loss's whole gradient, which is
    not summed over them. A label that no replica has gives a loss of 0, as the op is defined to,
    and a warning that names it.
    """
    operands = [logits, indices]
    if isinstance(ignore_index, Tensor):
        operands.append(ignore_index)
    elif ignore_index is not None:
        operands.append(popxl.constant(ignore_index, popxl.int32))
    return _LOSS(
        *operands,
        group=collective_group(replica_grouping),
        reduction=reduction,
        hints={"available_memory_proportion": available_memory_proportion},
    )
