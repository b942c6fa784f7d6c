"""Negative log-likelihood."""

import math
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from popxl import dtypes
from popxl._compiler.scope import Scope
from popxl._ir.gradients import GradOp, derived
from popxl._ir.locating import located
from popxl._ir.op import Op
from popxl._ir.primitive import Primitive
from popxl._ir.slots import Counter
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._labels import as_classes, label_slots, report_labels
from popxl.ops._rules import check_choice, like_input, required_tensor
from popxl.ops.arithmetic import divide
from popxl.tensor import constant

__all__ = ["nll_loss", "nll_loss_with_softmax_grad"]

REDUCTION_TYPE = Literal["mean", "sum", "none"]

# The least probability that the loss takes the logarithm of, and that its gradient divides by.
_FLOORS = (1e-7, 1e-10)
_FLOAT16_FLOORS = (6.104e-5, 6.104e-5)


class _Labels:
    """The labelled class of each row of `probs`, and how the rows count towards the loss."""

    def __init__(self, probs: jax.Array, labels: jax.Array, ignore_index: int | None, reduction: str) -> None:
        if probs.ndim == 0 or labels.size != math.prod(probs.shape[:-1]):
            raise popart_exception(_shape_mismatch(probs.shape, labels.shape))
        self.classes = classes = as_classes(labels).reshape(probs.shape[:-1])
        self._reduction, self._shape = reduction, labels.shape
        wanted = True if ignore_index is None else classes != np.int64(ignore_index).astype(np.int32)
        is_class = (classes >= 0) & (classes < probs.shape[-1])
        # A stray label fails the run only at its end, and must not spoil the weights before that.
        self.counted, self.is_stray = wanted & is_class, wanted & ~is_class
        self.divisor = jnp.maximum(self.counted.sum() if reduction == "mean" else 1, 1).astype(probs.dtype)
        self.one_hot = classes[..., None] == jnp.arange(probs.shape[-1])
        self.chosen = jnp.take_along_axis(probs, classes[..., None], -1, mode="clip")[..., 0]

    def reduce(self, losses: jax.Array) -> jax.Array:
        losses = jnp.where(self.counted, losses, 0)
        return (
            losses.reshape(self._shape) if self._reduction == "none" else divide(losses.sum(), self.divisor)
        )

    def spread(self, dy: jax.Array, gradients: jax.Array) -> jax.Array:
        """The gradient of the reduced loss, given `gradients` of each row's own loss."""
        dy = dy.reshape(() if dy.size == 1 else self.classes.shape)
        return jnp.where(self.counted[..., None], gradients * (dy / self.divisor)[..., None], 0)


def _shape_mismatch(probs: tuple[int, ...], labels: tuple[int, ...]) -> str:
    return f"Probabilities of shape (..., classes) need labels of shape (...), not {probs} and {labels}."


def _loss_spec(probs: Tensor, labels: Tensor, reduction: str) -> TensorSpec:
    check_choice("reduction", reduction, get_args(REDUCTION_TYPE))
    return TensorSpec(labels.shape if reduction == "none" else (), probs.dtype)


def _nll_spec(probs: Tensor, labels: Tensor, reduction: str, **_: object) -> TensorSpec:
    spec = _loss_spec(probs, labels, reduction)
    if probs.rank == 0 or labels.shape != probs.shape[:-1]:
        raise popart_exception(_shape_mismatch(probs.shape, labels.shape))
    if not labels.dtype.is_int:
        raise popart_exception(f"Labels must be integers, not {labels.dtype.name}.")
    return spec


def _checked_rows(scope: Scope, op: Op, probs: jax.Array, labels: jax.Array) -> _Labels:
    rows = _Labels(probs, labels, op.attrs["ignore_index"], op.attrs["reduction"])
    report_labels(scope, op, rows.classes, rows.is_stray)
    return rows


def _nll(scope: Scope, op: Op, probs: jax.Array, labels: jax.Array) -> jax.Array:
    rows, floors = _checked_rows(scope, op, probs, labels), op.attrs["floors"]
    return rows.reduce(-rows.chosen if floors is None else -jnp.log(jnp.maximum(rows.chosen, floors[0])))


def _nll_gradient(
    probs: jax.Array,
    labels: jax.Array,
    dy: jax.Array,
    ignore_index: int | None,
    reduction: str,
    floors: tuple[float, float] | None,
) -> jax.Array:
    rows = _Labels(probs, labels, ignore_index, reduction)
    slope = -1.0 if floors is None else -1 / jnp.maximum(rows.chosen, floors[1])[..., None]
    return rows.spread(dy, jnp.where(rows.one_hot, slope, 0))


def _nll_grad(op: GradOp, dy: Tensor) -> Tensor:
    return NLL_GRAD(*op.inputs, dy, **op.attrs)


def _fused_specs(
    probs: Tensor, labels: Tensor, loss_grad: Tensor, ignore_index: int | None, reduction: str
) -> list[TensorSpec]:
    return [_loss_spec(probs, labels, reduction), TensorSpec(probs.shape, probs.dtype)]


def _fused(
    scope: Scope, op: Op, probs: jax.Array, labels: jax.Array, loss_grad: jax.Array
) -> list[jax.Array]:
    rows = _checked_rows(scope, op, probs, labels)
    return [rows.reduce(-jnp.log(rows.chosen + _FLOORS[0])), rows.spread(loss_grad, probs - rows.one_hot)]


def _slots(op: Op) -> list[Counter]:
    return label_slots(op, math.prod(op.inputs[0].shape[-1:]))


NLL = Primitive("Nll", _nll_spec, _nll, grad=_nll_grad, widen=True, contextual=True, slots=_slots)
NLL_GRAD = Primitive("NllGrad", like_input, _nll_gradient, grad=derived(0, 2), widen=True)
NLL_WITH_SOFTMAX_GRAD = Primitive(
    "NlllWithSoftmaxGradDirect", _fused_specs, _fused, widen=True, contextual=True, slots=_slots
)


@located
def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
    log_prob: bool = False,
) -> Tensor:
    """`-log(probs[..., label])` for `(..., classes)` probabilities and integer `labels` of shape `(...)`.

    The result is a scalar, or with the reduction `"none"` shaped like `labels`. Labels that equal
    `ignore_index` add nothing, and a mean leaves them out. With `log_prob`, `probs` are logarithms
    already; otherwise a probability of 0 is raised to a small floor. Any other label that is no class
    makes the run raise.
    """
    floors = _FLOAT16_FLOORS if required_tensor(probs, "probs").dtype is dtypes.float16 else _FLOORS
    return NLL(
        probs, labels, ignore_index=ignore_index, reduction=reduction, floors=None if log_prob else floors
    )


@located
def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
) -> tuple[Tensor, Tensor]:
    """The `nll_loss` of the results of a softmax, and its gradient with respect to the logits.

    That gradient is shaped like `probs`, and is scaled by `loss_grad`: a scalar or, with the
    reduction `"none"`, a tensor shaped like `labels`. No gradient flows through either result.
    `labels` may have any shape with one element for each row.
    """
    if not isinstance(loss_grad, Tensor):
        loss_grad = constant(loss_grad, dtypes.float32, name="loss_grad")
    loss, dx = NLL_WITH_SOFTMAX_GRAD.apply(
        probs, labels, loss_grad, ignore_index=ignore_index, reduction=reduction, name=["loss", "dx"]
    ).outputs
    return loss, dx
