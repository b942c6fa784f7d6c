"""Seeds for the random ops, made on the host."""

import numpy as np

_WORD = 2**32
MAX_UINT64 = _WORD**2 - 1


def uint64_to_two_uint32(n: int) -> tuple[int, int]:
    """The high and the low 32 bits of `n`."""
    if not 0 <= n <= MAX_UINT64:
        raise ValueError(f"{n} is not an unsigned 64-bit number.")
    return divmod(int(n), _WORD)


def two_uint32_to_uint64(a: int, b: int) -> int:
    """The number whose high 32 bits are `a` and whose low 32 bits are `b`."""
    if not (0 <= a < _WORD and 0 <= b < _WORD):
        raise ValueError(f"{a} and {b} are not both unsigned 32-bit numbers.")
    return int(a) * _WORD + int(b)


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> np.ndarray:
    """Independent seeds that depend only on `seed + offset`, to be streamed to the random ops.

    The result is uint32, of shape `(batches_per_step, gradient_accumulation_factor, replicas, 2)`
    without the axes of extent 1.
    """
    shape = (batches_per_step, gradient_accumulation_factor, replicas)
    draws = np.random.default_rng(seed + offset).integers(0, MAX_UINT64, shape, np.uint64, endpoint=True)
    return np.stack(np.divmod(draws, np.uint64(_WORD)), axis=-1).astype(np.uint32).squeeze()
