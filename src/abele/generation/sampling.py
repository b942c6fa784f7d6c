"""Choosing the next token."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from abele.errors import AbeleError

_BLOCK = 256


class Sampler:
    """Draws from the softmax of `logits / temperature`, cut to the likeliest tokens that total `top_p`."""

    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not 0 <= temperature < math.inf:
            raise AbeleError(f"The temperature must be 0 or more, not {temperature}.")
        if not 0 < top_p <= 1:
            raise AbeleError(f"top-p must be above 0 and at most 1, not {top_p}.")
        if seed is not None and seed < 0:
            raise AbeleError(f"The seed must be 0 or more, not {seed}.")
        floats = np.finfo(np.float32)
        self.temperature = min(temperature, float(floats.max)) if temperature >= float(floats.tiny) else 0
        self._top_p = top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise AbeleError("The model's logits are NaN or infinite. Its weights may be damaged.")
        if not self.temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits[best]) / np.float32(self.temperature))
        if self._top_p == 1:
            return self._draw(weights)
        total = weights.sum()
        # The tokens below this weight total less than 1 - top_p, so they need no sorting.
        likely = np.flatnonzero(weights >= min(1, total * (1 - self._top_p) / len(weights)))
        likely = likely[np.argsort(-weights[likely], kind="stable")]
        kept = np.searchsorted(weights[likely].cumsum(dtype=np.float64), self._top_p * total) + 1
        return int(likely[self._draw(weights[likely[:kept]])])

    def uniforms(self, most: int) -> np.ndarray:
        """A row of `draw_on_device`'s numbers for each of up to `most` draws that it may make."""
        if not self.temperature:
            return np.zeros((most, 2))
        # Cutting to top-p takes a sort, which XLA is slow at.
        return self._random.random((most if self._top_p == 1 else 0, 2))

    def _draw(self, weights: np.ndarray) -> int:
        # A block and then a token within it: a running sum over the whole vocabulary is much slower.
        start = _BLOCK * self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return start + self._pick(weights[start : start + _BLOCK])

    def _pick(self, weights: np.ndarray) -> int:
        running = weights.cumsum(dtype=np.float64)
        return int(running.searchsorted(self._random.random() * running[-1], side="right"))


def draw_on_device(logits: jax.Array, temperature: jax.Array, uniforms: jax.Array) -> tuple[jax.Array, ...]:
    """The token that a `Sampler` would draw with these two random numbers, and whether it could draw one."""

    def pick(weights: jax.Array, uniform: jax.Array) -> jax.Array:
        running = jnp.cumsum(weights)
        # Rounding could otherwise choose an entry that weighs nothing, or one past the end.
        reached = (running > uniform * running[-1]) | (running == running.max())
        return jnp.argmax(reached & (weights > 0)).astype(jnp.int32)

    padding = 0, -len(logits) % _BLOCK
    blocks = jnp.pad(logits - logits.max(), padding, constant_values=-jnp.inf).reshape(-1, _BLOCK)
    weights = jnp.where(blocks == 0, 1, jnp.exp(blocks / temperature))
    totals = weights.sum(axis=1)
    block = pick(totals, uniforms[0])
    return _BLOCK * block + pick(weights[block], uniforms[1]), jnp.isfinite(totals).all()
