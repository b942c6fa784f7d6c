"""Drawing the next token from logits."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abele_kernels import _native
from abele_kernels._products import Array
from abele_kernels._selection import cpu_kernel, dispatch

# What is drawn from logits with NaN or plus infinity, and from those whose bias rules out every token.
NOT_FINITE, NONE_ALLOWED = -1, -2


class SamplingOptions(NamedTuple):
    """A row of `sample_tokens`'s options. They apply in transformers' order, and cuts keep all ties.

    Attributes:
        temperature: What the logits are divided by: from 1e-30 to 1e30, or 0 for the likeliest token.
        top_k: Keep so many of the likeliest tokens; 0 for all.
        top_p: Of those, keep the fewest that hold this share of their probability.
        min_p: Keep the tokens that are at least this likely, relative to the likeliest.
        repetition_penalty: Divides a positive logit of a token of the prompt or the reply, or multiplies
            a negative one.
        presence_penalty: Is taken off the logit of a token of the reply.
        frequency_penalty: The same, for each time that the reply has it.
        is_adjusted: Whether the bias and the penalties apply. They come first.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    is_adjusted: bool = False


def sample_tokens(
    logits: Array, options: Array, seeds: Array, positions: Array, bias: Array, counts: Array, recent: Array
) -> jax.Array:
    """An int32 token for each of `R` rows, or `NOT_FINITE` or `NONE_ALLOWED`.

    Each token has exponential noise that depends only on the seed, the position and itself. The token whose
    noise is the least for its probability wins, which gives exactly that distribution. So a small change to
    the logits seldom changes the draw, and two similar models mostly draw the same token.

    Args:
        logits: float32 `(R, V)`.
        options: float32 `(R, 8)`: a `SamplingOptions` for each row.
        seeds: uint32 `(R, 2)`.
        positions: int32 `(R,)`. A negative one marks padding, which gives 0.
        bias: float32 `(R, V)`, which is added to the logits.
        counts: int32 `(R, V)`: how often the reply has each token, or -1 if only the prompt has it.
        recent: int32 `(R, N)`: tokens of the reply that `counts` lacks, and any number of -1s.
    """
    operands = logits, options, seeds, positions, bias, counts, recent
    rows = logits.shape[:1]
    shapes = logits.shape, (*rows, 8), (*rows, 2), rows, logits.shape, logits.shape, rows + recent.shape[-1:]
    if logits.ndim != 2 or tuple(x.shape for x in operands) != shapes:
        raise ValueError(f"The operands' shapes do not fit together: {[x.shape for x in operands]}.")
    if (types := " ".join(x.dtype.name for x in operands)) != _TYPES:
        raise TypeError(f"The operands must be {_TYPES}, not {types}.")
    return _sample(*operands, kernel=cpu_kernel())


_TYPES = "float32 float32 uint32 int32 float32 int32 int32"


@functools.partial(jax.jit, static_argnames="kernel", inline=True)
def _sample(*operands: jax.Array, kernel: str) -> jax.Array:
    return dispatch(operands, jax.vmap(_sample_by_sorting), _native.SAMPLE_TOKENS, kernel)


def _sample_by_sorting(*operands: jax.Array) -> jax.Array:
    raw, options, seed, position, bias, counts, recent = operands
    temperature, top_k, top_p, min_p, repetition, presence, frequency, is_adjusted = options
    added = jnp.zeros_like(counts).at[recent].add(1, mode="drop", wrap_negative_indices=False)
    counts = jnp.where(added > 0, jnp.maximum(counts, 0) + added, counts)
    logits = raw + bias
    logits = jnp.where(counts == 0, logits, jnp.where(logits > 0, logits / repetition, logits * repetition))
    logits = jnp.where(is_adjusted, logits - jnp.where(counts > 0, presence + frequency * counts, 0), raw)

    ordered = jnp.sort(logits, descending=True)
    peak, kept = ordered[0], jnp.where(top_k >= 1, jnp.minimum(top_k, len(raw)), len(raw)).astype(jnp.int32)
    in_top_k = ordered >= ordered[kept - 1]
    weights = jnp.where(in_top_k, jnp.exp((ordered - peak) / temperature), 0)
    in_top_p = (jnp.cumsum(weights) - weights < top_p * weights.sum()) | (top_p >= 1)
    floor = jnp.maximum(
        ordered.min(where=in_top_k & in_top_p, initial=peak), peak + temperature * jnp.log(min_p)
    )

    times = jnp.log(_noise(seed, position.astype(jnp.uint32), len(raw))) - (logits - peak) / temperature
    token = jnp.where(temperature > 0, jnp.where(logits >= floor, times, jnp.inf).argmin(), logits.argmax())
    is_finite = (raw < jnp.inf).all() & (raw > -jnp.inf).any() & (logits < jnp.inf).all()
    faults = [position < 0, ~is_finite, peak == -jnp.inf]
    return jnp.select(faults, [0, NOT_FINITE, NONE_ALLOWED], token).astype(jnp.int32)


def _noise(seed: jax.Array, position: jax.Array, vocabulary: int) -> jax.Array:
    """The same as in csrc/sampling."""
    first = _mixed(_mixed(_mixed(position) + seed[0]) + seed[1])
    second = _mixed(_mixed(first + seed[0]) + position)
    bits = _mixed(_mixed(jnp.arange(vocabulary, dtype=jnp.uint32) ^ first) + second)
    return -jnp.log1p(-((bits >> 1).astype(jnp.float32) + 0.5) * float.fromhex("0x1.fffffep-32"))


def _mixed(x: jax.Array) -> jax.Array:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)
