"""Normalisation over groups of channels, and by given statistics."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from popxl import dtypes
from popxl._ir.gradients import GradOp, derived, no_gradient
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception

__all__ = ["batch_norm_inference", "group_norm", "layer_norm"]


def _per_channel(parameter: jax.Array, x: jax.Array) -> jax.Array:
    if parameter.size != x.shape[1]:
        raise popart_exception(
            f"A parameter of shape {parameter.shape} does not fit the {x.shape[1]} channels on axis 1 of "
            f"{x.shape}. To normalise the last axis, reshape the data to (rows, features)."
        )
    return parameter.reshape(-1, *[1] * (x.ndim - 2))


def _blocks(x: jax.Array, num_groups: int) -> jax.Array:
    """One row for each group of each sample."""
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise popart_exception(f"Axis 1 of the shape {x.shape} cannot be cut into {num_groups} equal groups.")
    return x.reshape(len(x) * num_groups, math.prod(x.shape[1:]) // num_groups)


def _group_norm_specs(t: Tensor, *_: Tensor, num_groups: int, eps: float) -> list[TensorSpec]:
    statistic = TensorSpec((math.prod(t.shape[:1]) * num_groups,), dtypes.float32)
    return [TensorSpec(t.shape, t.dtype), statistic, statistic]


def _group_norm(
    x: jax.Array, weight: jax.Array, bias: jax.Array, num_groups: int, eps: float
) -> list[jax.Array]:
    blocks = _blocks(x, num_groups)
    # When the mean dwarfs the spread, its own rounding error matters, and E[x²] − E[x]² cancels.
    estimate = blocks.mean(1)
    mean = estimate + (blocks - estimate[:, None]).mean(1)
    centred = blocks - mean[:, None]
    inverse_deviation = 1 / lax.sqrt((centred * centred).mean(1) + eps)
    normalised = (centred * inverse_deviation[:, None]).reshape(x.shape)
    return [normalised * _per_channel(weight, x) + _per_channel(bias, x), mean, inverse_deviation]


def _group_norm_gradients(
    x: jax.Array,
    weight: jax.Array,
    mean: jax.Array,
    inverse_deviation: jax.Array,
    dy: jax.Array,
    num_groups: int,
    specs: Sequence[TensorSpec],
) -> list[jax.Array]:
    normalised = (_blocks(x, num_groups) - mean[:, None]) * inverse_deviation[:, None]
    # Any other way, XLA stores a factor that does not depend on `dy`, from the forward pass until now.
    weighted = dy * normalised.reshape(x.shape)
    by_channel = weighted.sum(tuple(range(2, x.ndim))).reshape(len(x), num_groups, x.shape[1] // num_groups)
    projected = jnp.einsum(
        "ngc,gc->ng", by_channel, weight.reshape(by_channel.shape[1:]), precision="highest"
    )
    scaled = _blocks(dy * _per_channel(weight, x), num_groups)
    explained = scaled.mean(1, keepdims=True) + normalised * (projected.reshape(-1, 1) / scaled.shape[1])
    others = (0, *range(2, x.ndim))
    gradients = [(scaled - explained) * inverse_deviation[:, None], weighted.sum(others), dy.sum(others)]
    return [gradient.reshape(spec.shape) for gradient, spec in zip(gradients, specs, strict=True)]


def _group_norm_grad(op: GradOp, dy: Tensor | None, *statistics: Tensor | None) -> Sequence[Tensor | None]:
    if dy is None or any(gradient is not None for gradient in statistics):
        return derived(0, 1, 2)(op, dy, *statistics)
    specs = tuple(t.spec for t in op.inputs)
    saved = (*op.inputs[:2], *op.outputs[1:])
    return GROUP_NORM_GRAD.apply(*saved, dy, num_groups=op.attrs["num_groups"], specs=specs).outputs


def _batch_norm_spec(t: Tensor, *parameters: Tensor, epsilon: float) -> TensorSpec:
    if t.rank < 3:
        raise popart_exception(f"Batch norm needs data of shape (N, C, ...) and rank 3 or more: {t.shape}.")
    for parameter in parameters:
        if parameter.shape != t.shape[1:2]:
            raise popart_exception(f"{parameter} must have the shape {t.shape[1:2]}, one entry a channel.")
    return TensorSpec(t.shape, t.dtype)


def _batch_norm(x: jax.Array, *parameters: jax.Array, epsilon: float) -> jax.Array:
    scale, bias, mean, variance = (_per_channel(parameter, x) for parameter in parameters)
    return (x - mean) * (scale / lax.sqrt(variance + epsilon)) + bias


GROUP_NORM = Primitive(
    "GroupNormalization", _group_norm_specs, _group_norm, grad=_group_norm_grad, widen=True
)
GROUP_NORM_GRAD = Primitive(
    "GroupNormalizationGrad",
    lambda *_, num_groups, specs: specs,
    _group_norm_gradients,
    grad=derived(*range(5)),
    widen=True,
)
BATCH_NORM = Primitive("BatchNormalization", _batch_norm_spec, _batch_norm, grad=no_gradient, widen=True)


@located
def group_norm(t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-05) -> Tensor:
    """`t`, of shape `(N, C, ...)`, standardised, then scaled and shifted by `(C,)` parameters.

    Each sample has a mean and a biased variance for each of `num_groups` blocks of consecutive
    channels, taken over the block and all later axes.
    """
    names = ["group_norm_out", "group_norm_mean", "group_norm_inv_std_dev"]
    return GROUP_NORM(t, weight, bias, num_groups=int(num_groups), eps=float(eps), name=names)


@located
def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-05) -> Tensor:
    """`group_norm` with one group: for `(rows, features)` data and `(features,)` parameters, a layer norm.

    At a higher rank it standardises over every axis but the first, and `weight` still applies to axis 1.
    """
    return group_norm(t, weight, bias, 1, eps)


@located
def batch_norm_inference(
    t: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-05,
    momentum: float = 0.9,
) -> Tensor:
    """`(t - mean) / sqrt(var + epsilon) * scale + bias` for `(N, C, ...)` data and `(C,)` parameters.

    Nothing is updated, so `momentum` is only recorded. No gradient may reach the result.
    """
    return BATCH_NORM(t, scale, bias, mean, var, epsilon=float(epsilon), hints={"momentum": momentum})
