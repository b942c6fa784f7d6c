"""Adam with decoupled weight decay."""

import math
from functools import partial

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.ops import var_updates
from popxl.ops.utils import cast_if_needed
from popxl_addons.module import Module

__all__ = ["AdamOptimizerStep"]


def _as_float32(value: float | Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return cast_if_needed(value, popxl.float32)
    return popxl.constant(value, popxl.float32)


def _unscaled(
    grad: Tensor, loss_scaling: float | Tensor, norm: float | Tensor | None, max_norm: float | Tensor | None
) -> Tensor:
    """`grad` without the loss scale, and shrunk so that the global norm is at most `max_norm`."""
    if norm is None and not isinstance(loss_scaling, Tensor) and loss_scaling == 1:
        return grad
    scale = 1 / _as_float32(loss_scaling)
    if norm is not None:
        if max_norm is None:
            raise AssertionError("Clipping by global_norm needs global_norm_max too.")
        limit = _as_float32(max_norm)
        scale = scale * (limit / ops.maximum(_as_float32(norm), limit))
    return _as_float32(grad) * scale


class AdamOptimizerStep(Module):
    """One AdamW step on one variable, or on this replica's shard of it, in place.

    Its state starts at zero: `first_order` and `second_order`, shaped and sharded like the variable,
    and, with bias correction, a float32 scalar `step`.
    """

    @popxl.in_sequence()
    def build(
        self,
        var: popxl.TensorByRef,
        grad: Tensor,
        replica_grouping: popxl.ReplicaGrouping | None = None,
        *,
        lr: float | Tensor,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        eps: float | Tensor = 1e-5,
        weight_decay: float | Tensor = 0.01,
        first_order_dtype: popxl.dtype = popxl.float16,
        bias_correction: bool = True,
        loss_scaling: float | Tensor = 1,
        global_norm: float | Tensor | None = None,
        global_norm_max: float | Tensor | None = None,
    ) -> None:
        """Update `var` from `grad`, of the same shape. Hyper-parameters are numbers or scalar tensors.

        `grad` is divided by `loss_scaling` and, if `global_norm` is above `global_norm_max`, by their
        ratio. `replica_grouping` is that of the two moments.
        """
        grad = _unscaled(grad, loss_scaling, global_norm, global_norm_max)
        first = self._add_moment("first_order", var, first_order_dtype, replica_grouping)
        second = self._add_moment("second_order", var, popxl.float32, replica_grouping)
        step = None
        if bias_correction:
            step = self.add_variable_input("step", partial(np.zeros, ()), popxl.float32, by_ref=True)

        var_updates.accumulate_moving_average_(first, grad, beta1)
        var_updates.accumulate_moving_average_square_(second, grad, beta2)
        update = var_updates.adam_updater(first, second, var, step, weight_decay, beta1, beta2, eps)
        ops.scaled_add_(var, update, b=-lr)

    def _add_moment(
        self, name: str, var: Tensor, dtype: popxl.dtype, grouping: popxl.ReplicaGrouping | None
    ) -> Tensor:
        zeros = partial(np.zeros, var.meta_shape or var.shape, dtype.as_numpy())
        if not var.meta_shape:
            return self.add_variable_input(name, zeros, dtype, by_ref=True, replica_grouping=grouping)
        shards, padding = divmod(math.prod(var.meta_shape), var.nelms)
        if padding:
            raise ValueError(
                f"Shards of {var.nelms} elements do not divide the shape {var.meta_shape} evenly."
            )
        return self.add_replica_sharded_variable_input(
            name, zeros, dtype, by_ref=True, replica_grouping=grouping, shard_over=shards
        )
