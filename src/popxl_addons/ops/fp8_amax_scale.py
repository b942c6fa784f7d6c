"""The float8 scale that just fits the largest magnitude."""

import jax
import jax.numpy as jnp

import popxl
from popxl.extend import Primitive
from popxl_addons.ops.fp8_utils import _formats

__all__ = ["fp8_amax_scale"]

_LIMIT = 31


def _infer(src: popxl.Tensor, dtype: popxl.dtype) -> popxl.TensorSpec:
    _formats(src.dtype, dtype)
    return popxl.TensorSpec((), popxl.int32)


def _lower(x: jax.Array, dtype: popxl.dtype) -> jax.Array:
    _, target = _formats(popxl.float32, dtype)
    headroom = target.max_value / jnp.abs(x).max(initial=0)
    # Unlike a logarithm, frexp is exact next to a power of two. fmax also replaces NaN.
    return jnp.frexp(jnp.fmin(jnp.fmax(headroom, 2.0**-_LIMIT), 2.0**_LIMIT))[1] - 1


_AMAX_SCALE = Primitive("Fp8AmaxScale", _infer, _lower, widen=True)


def fp8_amax_scale(src: popxl.Tensor, dtype: popxl.dtype = popxl.float8_143) -> popxl.Tensor:
    """The largest `log2_scale` from -31 to 31, an int32 scalar, that keeps all of `src` within `dtype`."""
    return _AMAX_SCALE(src, dtype=dtype)
