"""Choosing the next token."""

import math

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
        self._temperature, self._top_p = temperature, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise AbeleError("The model's logits are NaN or infinite. Its weights may be damaged.")
        if self._temperature < np.finfo(np.float32).tiny:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits[best]) / np.float32(self._temperature))
        if self._top_p == 1:
            return self._draw(weights)
        total = weights.sum()
        # The tokens below this weight total less than 1 - top_p, so they need no sorting.
        likely = np.flatnonzero(weights >= min(1, total * (1 - self._top_p) / len(weights)))
        likely = likely[np.argsort(-weights[likely], kind="stable")]
        kept = np.searchsorted(weights[likely].cumsum(dtype=np.float64), self._top_p * total) + 1
        return int(likely[self._draw(weights[likely[:kept]])])

    def _draw(self, weights: np.ndarray) -> int:
        # A block and then a token within it: a running sum over the whole vocabulary is much slower.
        start = _BLOCK * self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return start + self._pick(weights[start : start + _BLOCK])

    def _pick(self, weights: np.ndarray) -> int:
        running = weights.cumsum(dtype=np.float64)
        return int(running.searchsorted(self._random.random() * running[-1], side="right"))
