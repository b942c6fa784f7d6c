"""Choosing a float8 scale from a histogram of binary exponents."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import popxl
from popxl.extend import Op, Primitive, Scope
from popxl_addons.ops.fp8_utils import FpDef, _formats, ieee_fp16_denorms

__all__ = ["CandidateConfig", "fp8_mse_scale"]

_BIASES = np.arange(-31, 31)


@dataclass(frozen=True)
class CandidateConfig:
    """A cast whose scale is to be chosen: from the dtype `src_type` to `format`, with the layout of each."""

    format: popxl.dtype
    src_ftype: FpDef
    dest_ftype: FpDef
    src_type: popxl.dtype


def _exponents(source: FpDef) -> np.ndarray:
    lowest = source.min_exp - (source.num_mantissa_bits if source.include_denorm else 0)
    return np.arange(lowest, source.max_exp + 1)


def _costs(cast: CandidateConfig) -> np.ndarray:
    """The squared error of one element, as `(exponents, biases)`."""
    target, exponent = cast.dest_ftype, _exponents(cast.src_ftype)[:, None]
    lowest, highest = target.min_exp + _BIASES, target.max_exp + _BIASES
    lost_bits = ieee_fp16_denorms.num_mantissa_bits - target.num_mantissa_bits
    costs = np.select(
        [exponent < lowest, exponent > highest],
        [4.0**exponent, (2.0**exponent - 2.0**highest) ** 2],
        4.0 ** (exponent - lost_bits),
    )
    # Finite, so that an exponent that no element has costs nothing.
    return np.minimum(costs, np.finfo(np.float32).max).astype(np.float32)


def _shares(x: jax.Array, exponents: np.ndarray) -> jax.Array:
    """The fraction of the elements that have each exponent. Zeros, infinities and NaNs have none."""
    bins = jnp.frexp(x)[1] - 1 - exponents[0]
    counted = jnp.isfinite(x) & (jnp.abs(x) >= 2.0 ** exponents[0])
    counts = jnp.bincount(bins.ravel(), counted.ravel().astype(jnp.int32), length=len(exponents))
    return counts.astype(jnp.float32) / max(x.size, 1)


def _cast(source: popxl.dtype, target: popxl.dtype) -> CandidateConfig:
    return CandidateConfig(target, *_formats(source, target), source)


def _infer(src: popxl.Tensor, dtype: popxl.dtype) -> popxl.TensorSpec:
    _cast(src.dtype, dtype)
    return popxl.TensorSpec((), popxl.int32)


def _lower(scope: Scope, op: Op, x: jax.Array) -> jax.Array:
    cast = _cast(op.inputs[0].dtype, op.attrs["dtype"])
    terms = _shares(x, _exponents(cast.src_ftype))[:, None] * _costs(cast)
    # Which biases tie depends on the order of the additions, which a reduction would leave to XLA.
    totals, _ = lax.scan(lambda total, term: (total + term, None), jnp.zeros_like(terms[0]), terms)
    ties = (totals == totals.min()).sum()
    return -(_BIASES[0] + totals.argmin() + ties // 2)


_MSE_SCALE = Primitive("Fp8MseScale", _infer, _lower, widen=True, contextual=True)


def fp8_mse_scale(src: popxl.Tensor, dtype: popxl.dtype = popxl.float8_143) -> popxl.Tensor:
    """The `log2_scale`, an int32 scalar, with the least estimated squared error in casting `src` to `dtype`.

    Of several equally good scales, it is the middle one.
    """
    return _MSE_SCALE(src, dtype=dtype)
