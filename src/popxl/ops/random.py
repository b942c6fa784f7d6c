"""Random ops. Each is a pure function of its seed, a uint32 tensor of shape `(2,)`, on every replica."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from popxl import dtypes
from popxl._compiler import random_bits
from popxl._ir.gradients import GradOp
from popxl._ir.locating import located
from popxl._ir.primitive import Primitive
from popxl._ir.spec import Shape, TensorSpec
from popxl._ir.tensor import Tensor
from popxl.errors import popart_exception
from popxl.ops._rules import broadcast_shape, like_input
from popxl.tensor import constant

__all__ = ["dropout", "random_normal", "random_uniform", "shaped_dropout", "split_random_seed"]


def _uniform(seed: jax.Array, shape: Shape) -> jax.Array:
    if seed.size != 2 or not jnp.issubdtype(seed.dtype, jnp.integer):
        raise popart_exception(f"A seed must be two uint32 words, not {seed.dtype} of shape {seed.shape}.")
    first, second = seed.reshape(2).astype(jnp.uint32)
    return random_bits.uniform(first, second, shape)


def _dropout(x: jax.Array, seed: jax.Array, p: float, shape: Shape | None = None) -> jax.Array:
    if p == 0:
        return x
    if p >= 1:
        return jnp.zeros_like(x)
    # In bfloat16 the factor itself would be off by up to 0.4%.
    x = x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x
    return jnp.where(_uniform(seed, x.shape if shape is None else shape) < p, 0, x * (1 / (1 - p)))


def _dropout_grad(op: GradOp, dy: Tensor) -> Tensor:
    return op.forward.primitive(dy, op.inputs[1], **op.attrs)


def _masked_spec(t: Tensor, seed: Tensor, p: float, shape: Shape) -> TensorSpec:
    if broadcast_shape(t.shape, shape) != t.shape:
        raise popart_exception(f"A mask of shape {shape} does not broadcast to {t.shape}.")
    return t.spec


def _drawn_spec(seed: Tensor, shape: Shape, dtype: dtypes.dtype, **_: float) -> TensorSpec:
    return TensorSpec(shape, dtype)


def _drawn(seed: jax.Array, shape: Shape, dtype: dtypes.dtype) -> jax.Array:
    if not jnp.issubdtype(dtype.on_device, jnp.floating):
        raise popart_exception(f"Random values are floats, not {dtype.name}. Use ops.cast.")
    return _uniform(seed, shape)


def _derived_seed_spec(seed: Tensor, modifier: Tensor) -> TensorSpec:
    if seed.shape != (2,) or seed.dtype is not dtypes.uint32:
        raise ValueError(f"A seed must have shape (2,) and dtype uint32, unlike {seed}.")
    if modifier.shape != () or modifier.dtype is not dtypes.uint32:
        raise popart_exception(f"The modifier of a seed must be a uint32 scalar, unlike {modifier}.")
    return seed.spec


def _derived_seed(seed: jax.Array, modifier: jax.Array) -> jax.Array:
    mix = random_bits.mix
    # One-to-one in the modifier, so siblings differ, and in the second word, so chains do not merge.
    return jnp.stack([seed[0], mix(mix(seed[1] ^ mix(seed[0])) + mix(modifier))])


DROPOUT = Primitive("Dropout", like_input, _dropout, grad=_dropout_grad, numeric=True)
SHAPED_DROPOUT = Primitive("ShapedDropout", _masked_spec, _dropout, grad=_dropout_grad, numeric=True)
RANDOM_UNIFORM = Primitive(
    "RandomUniform",
    _drawn_spec,
    lambda seed, shape, dtype, low, high: low + (high - low) * _drawn(seed, shape, dtype),
)
RANDOM_NORMAL = Primitive(
    "RandomNormal",
    _drawn_spec,
    lambda seed, shape, dtype, mean, std: mean + std * jax.scipy.special.ndtri(_drawn(seed, shape, dtype)),
)
MODIFY_RANDOM_SEED = Primitive("ModifyRandomSeed", _derived_seed_spec, _derived_seed)


@located
def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    """`t`, of any shape, with each element zeroed with probability `p` and the rest divided by `1 - p`.

    It is always active. The gradient draws the same mask again, so only the seed is saved.
    """
    return DROPOUT(t, seed_tensor, p=float(p))


@located
def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Iterable[int], ratio: float) -> Tensor:
    """`dropout` with probability `ratio` and one mask of `shape`, which is broadcast to that of `t`."""
    return SHAPED_DROPOUT(t, seed_tensor, p=float(ratio), shape=tuple(map(int, shape)))


@located
def random_uniform(
    seed_tensor: Tensor,
    shape: Iterable[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    """A tensor of `shape` that is drawn uniformly from between `low` and `high`."""
    extents = tuple(map(int, shape))
    return RANDOM_UNIFORM(seed_tensor, shape=extents, dtype=dtype, low=float(low), high=float(high))


@located
def random_normal(
    seed_tensor: Tensor,
    shape: Iterable[int],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    """A tensor of `shape` that is drawn from the normal distribution with `mean` and deviation `std`."""
    extents = tuple(map(int, shape))
    return RANDOM_NORMAL(seed_tensor, shape=extents, dtype=dtype, mean=float(mean), std=float(std))


def create_random_seed(seed: Tensor, modifier: Tensor) -> Tensor:
    """A new `(2,)` seed for each value of the uint32 scalar `modifier`. The first word is kept."""
    return MODIFY_RANDOM_SEED(seed, modifier)


@located
def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    """`n` unrelated seeds of shape `(2,)`. The one at an index does not depend on `n`."""
    return tuple(create_random_seed(seed, constant(i, dtypes.uint32, name="seed_modifier")) for i in range(n))
