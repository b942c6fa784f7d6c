"""Layer normalisation in which replicas exchange only a few numbers for each row."""

import jax
import jax.numpy as jnp
from jax import lax

from popart import popart_exception
from popxl import ReplicaGrouping, Tensor, TensorSpec
from popxl.extend import GradOp, Op, Primitive, Scope, divide, like_input
from popxl_addons.ops._groups import collective_group

__all__ = ["layer_norm_distributed"]

# Rows whose magnitudes total _LARGE are multiplied by _SHRINK, which is exact, so that their squares fit.
_LARGE = 2.0**62
_SHRINK = 2.0**-80
_HEADROOM = 2.0**24


def _infer(t: Tensor, w: Tensor, b: Tensor, **_: object) -> TensorSpec:
    if (t.rank, w.rank, b.rank) != (2, 1, 1):
        raise AssertionError(
            f"layer_norm_distributed takes (rows, features), (features,) and (features,), not {t.shape}, "
            f"{w.shape} and {b.shape}."
        )
    if not t.shape[1:] == w.shape == b.shape:
        raise popart_exception(
            f"The weight {w.shape} and bias {b.shape} must cover this replica's {t.shape[1]} features."
        )
    return like_input(t)


def _row_mean(scope: Scope, group: ReplicaGrouping, x: jax.Array) -> jax.Array:
    total = scope.replicas.all_reduce(x.sum(axis=1, keepdims=True), group)
    return divide(total, jnp.asarray(x.shape[1] * group.group_size, total.dtype))


def _standardise(scope: Scope, op: Op, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rows with mean 0 and variance 1, and the reciprocal of each row's deviation."""
    group = op.attrs["group"]
    size = scope.replicas.all_reduce(jnp.abs(x).sum(axis=1, keepdims=True), group)
    scale = jnp.where(size < _LARGE, 1, _SHRINK).astype(x.dtype)
    # A constant factor keeps this sum from overflowing, and unlike `scale` takes no copy of `x`.
    near = x * scale - _row_mean(scope, group, x / _HEADROOM) * (_HEADROOM * scale)
    # What is left of the mean is its rounding error, which matters when the mean dwarfs the spread.
    error = _row_mean(scope, group, near)
    centred, variance = near - error, _row_mean(scope, group, near * near) - error * error
    # Shrinking would make epsilon underflow, and a constant row has nothing else to divide by.
    scale = jnp.where(variance > 0, scale, 1)
    reciprocal = lax.rsqrt(jnp.where(variance < 0, 0, variance) + op.attrs["epsilon"] * scale * scale)
    return centred * reciprocal, reciprocal * scale


def _forward(scope: Scope, op: Op, x: jax.Array, w: jax.Array, b: jax.Array) -> jax.Array:
    return _standardise(scope, op, x)[0] * w + b


def _backward(scope: Scope, op: Op, x: jax.Array, w: jax.Array, dy: jax.Array) -> list[jax.Array]:
    group = op.attrs["group"]
    standard, reciprocal = _standardise(scope, op, x)
    g = dy * w
    dx = reciprocal * (g - _row_mean(scope, group, g) - standard * _row_mean(scope, group, g * standard))
    return [dx, (dy * standard).sum(axis=0), dy.sum(axis=0)]


def _gradient(op: GradOp, dy: Tensor) -> list[Tensor]:
    x, w, _ = op.inputs
    return _LAYER_NORM_GRAD.apply(x, w, dy, **op.attrs).outputs


_LAYER_NORM = Primitive("LayerNormDistributed", _infer, _forward, grad=_gradient, widen=True, contextual=True)
_LAYER_NORM_GRAD = Primitive(
    "LayerNormDistributedGrad",
    lambda x, w, dy, **_: [x.spec, w.spec, w.spec],
    _backward,
    widen=True,
    contextual=True,
)


def layer_norm_distributed(
    t: Tensor, w: Tensor, b: Tensor, epsilon: float = 1e-5, group: ReplicaGrouping | None = None
) -> Tensor:
    """Normalise rows whose features are split across `group`; by default, across all the replicas.

    `t` is `(rows, features)` and `w` and `b` are `(features,)`, for this replica's features. The
    mean and biased variance cover those of the whole group. The result is like `t`.
    """
    return _LAYER_NORM(t, w, b, epsilon=epsilon, group=collective_group(group))
