"""RMSNorm."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abele_kernels import _native
from abele_kernels._products import Array
from abele_kernels._selection import cpu_kernel, dispatch


def rms_norm(x: Array, weight: Array, epsilon: float) -> jax.Array:
    """Scale the last axis of float32 `x` to a root mean square of one, and then by the vector `weight`.

    In native code a row's result does not depend on how many rows there are. It can be differentiated.
    """
    if x.dtype != np.float32 or weight.dtype != np.float32:
        raise TypeError(f"x and weight must be float32, not {x.dtype} and {weight.dtype}.")
    if weight.ndim != 1 or weight.shape != x.shape[-1:]:
        raise ValueError(f"weight must be a vector like the last axis of x {x.shape}, not {weight.shape}.")
    return _normalise(x, weight.reshape((1,) * (x.ndim - 1) + weight.shape), float(epsilon), cpu_kernel())


def _plain(x: jax.Array, weight: jax.Array, epsilon: float) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _normalise(x: Any, weight: Any, epsilon: float, kernel: str) -> jax.Array:
    plain = functools.partial(_plain, epsilon=epsilon)
    return dispatch((x, weight), plain, _native.RMS_NORM, kernel, epsilon=np.float32(epsilon))


@_normalise.defjvp
def _derivative(epsilon: float, _kernel: str, operands: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(_plain, epsilon=epsilon), operands, tangents)
