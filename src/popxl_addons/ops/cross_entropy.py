"""Softmax cross entropy."""

from typing import Literal

from popxl import Tensor, ops

__all__ = ["cross_entropy", "cross_entropy_with_grad"]

_Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    x: Tensor, labels: Tensor, ignore_index: int | None = None, reduction: _Reduction = "mean"
) -> Tensor:
    """The loss of logits `(..., classes)` for integer labels `(...)`: a scalar, or `(...)` for `"none"`."""
    return ops.nll_loss(ops.softmax(x, axis=-1), labels, ignore_index=ignore_index, reduction=reduction)


def cross_entropy_with_grad(
    x: Tensor,
    labels: Tensor,
    loss_scaling: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: _Reduction = "mean",
) -> tuple[Tensor, Tensor]:
    """`cross_entropy`, and its gradient, shaped like `x`. Only the gradient is scaled by `loss_scaling`."""
    return ops.nll_loss_with_softmax_grad(
        ops.softmax(x, axis=-1),
        labels,
        loss_grad=loss_scaling,
        ignore_index=ignore_index,
        reduction=reduction,
    )
