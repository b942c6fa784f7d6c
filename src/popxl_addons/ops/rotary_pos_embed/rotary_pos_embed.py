"""Rotating pairs of features by angles that depend on the position."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

import popxl
from popart import popart_exception
from popxl import Tensor, TensorSpec
from popxl.extend import GradOp, Primitive, like_input

__all__ = ["rotary_pos_embed", "rotary_pos_embed_halves", "trig_table_constants", "trig_tables"]


def trig_tables(
    seq_len: int, rotary_dim: int, base: float = 10000, np_dtype: DTypeLike = "float32"
) -> tuple[np.ndarray, np.ndarray]:
    """The sines and the cosines, each `(seq_len, rotary_dim / 2)`, of `position / base^(2i / rotary_dim)`.

    Every step is rounded to `np_dtype`, so float16 tables of long sequences are coarse.
    """
    # A base that the dtype cannot hold would become infinite, and every frequency but the first 0.
    working = np.promote_types(np_dtype, np.min_scalar_type(float(base)))
    periods = working.type(base) ** (np.arange(0, rotary_dim, 2, dtype=working) / rotary_dim)
    angles = np.outer(np.arange(seq_len).astype(working), 1 / periods)
    return np.sin(angles).astype(np_dtype), np.cos(angles).astype(np_dtype)


def trig_table_constants(
    seq_len: int, rotary_dim: int, base: float = 10000, dtype: popxl.dtype = popxl.float32
) -> tuple[Tensor, Tensor]:
    """`trig_tables` in `dtype`, as constants of the current graph."""
    sin, cos = trig_tables(seq_len, rotary_dim, base, dtype.as_numpy())
    return popxl.constant(sin, dtype, name="sin_table"), popxl.constant(cos, dtype, name="cos_table")


def _infer(t: Tensor, sin: Tensor, cos: Tensor, rotary_dim: int | None, **layout: bool) -> TensorSpec:
    if t.rank != 4 or sin.rank not in (2, 3) or cos.rank not in (2, 3):
        raise AssertionError(
            "rotary_pos_embed takes (batch, sequence, heads, features) and tables of rank 2 or 3, not "
            f"{t.shape}, {sin.shape} and {cos.shape}."
        )
    batch, length, _, features = t.shape
    rotated = rotary_dim or features
    if rotated % 2 or not 0 <= rotated <= features:
        raise popart_exception(f"rotary_dim must be even and at most the {features} features, not {rotated}.")
    for table in (sin, cos):
        if table.shape[-2:] != (length, rotated // 2) or table.shape[:-2] not in ((), (1,), (batch,)):
            raise popart_exception(
                f"A table must be {(length, rotated // 2)}, after an optional axis of 1 or {batch}, "
                f"not {table.shape}."
            )
    return like_input(t)


def _rounded_product(a: jax.Array, b: jax.Array) -> jax.Array:
    product = a * b
    # XLA would fuse a bare product with the sum that follows it, and skip this rounding.
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def _lower(
    x: jax.Array, sin: jax.Array, cos: jax.Array, rotary_dim: int | None, halves: bool, inverse: bool
) -> jax.Array:
    rotated = rotary_dim or x.shape[-1]
    sin, cos = (-sin if inverse else sin)[..., None, :], cos[..., None, :]
    a, b = jnp.split(x[..., :rotated], 2, axis=-1) if halves else (x[..., 0:rotated:2], x[..., 1:rotated:2])
    first = _rounded_product(a, cos) - _rounded_product(b, sin)
    second = _rounded_product(b, cos) + _rounded_product(a, sin)
    pairs = jnp.stack([first, second], axis=-2 if halves else -1).reshape(*x.shape[:-1], rotated)
    return jnp.concatenate([pairs, x[..., rotated:]], axis=-1)


def _gradient(op: GradOp, dy: Tensor) -> Tensor:
    return _ROTARY(dy, *op.inputs[1:], **op.attrs | {"inverse": not op.attrs["inverse"]})


_ROTARY = Primitive("RotaryPosEmbed", _infer, _lower, grad=_gradient, widen=True)


def rotary_pos_embed(t: Tensor, sin: Tensor, cos: Tensor, rotary_dim: int | None = None) -> Tensor:
    """Rotate features 2i and 2i + 1 of `t`, `(batch, sequence, heads, features)`, by the i-th angle.

    Only the first `rotary_dim` features are rotated; by default, all. The tables are
    `(sequence, rotary_dim / 2)`, with an optional first axis of 1 or `batch`, and get no gradient.
    """
    return _ROTARY(t, sin, cos, rotary_dim=rotary_dim, halves=False, inverse=False)


def rotary_pos_embed_halves(t: Tensor, sin: Tensor, cos: Tensor, rotary_dim: int | None = None) -> Tensor:
    """As `rotary_pos_embed`, but feature i is paired with i + rotary_dim / 2, as in Llama and Dolly."""
    return _ROTARY(t, sin, cos, rotary_dim=rotary_dim, halves=True, inverse=False)
